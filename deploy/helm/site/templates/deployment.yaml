{{ include "wardround.deployment" . }}
      containers:
        - name: site
          {{- include "wardround.container" . | nindent 10 }}
          env:
            # Not the volume's root, which a group may read.
            - {name: WARDROUND_SITE_STATE, value: /state/site}
            - name: WARDROUND_INVITATION
              valueFrom:
                secretKeyRef:
                  name: {{ required "Set invitationSecret to the Secret with the invitation." .Values.invitationSecret | quote }}
                  key: invitation
                  # It works once, so the Secret may be deleted afterwards.
                  optional: true
            {{- if .Values.proxyCaConfigMap }}
            - {name: WARDROUND_PROXY_CA_FILE, value: /proxy/ca.pem}
            {{- end }}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          # No liveness probe: a restart would not bring the coordinator back, and would interrupt a training.
          readinessProbe:
            exec: {command: [wardround, site, status, --check]}
            periodSeconds: 30
            timeoutSeconds: 20
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: tmp, mountPath: /tmp}
            - {name: data, mountPath: /data, readOnly: true}
            {{- if .Values.proxyCaConfigMap }}
            - {name: proxy, mountPath: /proxy, readOnly: true}
            {{- end }}
      volumes:
        {{- include "wardround.volumes" . | nindent 8 }}
        - name: data
          persistentVolumeClaim:
            claimName: {{ required "Set data.claim to the claim with the labelled folders." .Values.data.claim | quote }}
            # Otherwise Kubernetes would give the files to fsGroup.
            readOnly: true
        {{- with .Values.proxyCaConfigMap }}
        - name: proxy
          configMap: {name: {{ . | quote }}}
        {{- end }}
