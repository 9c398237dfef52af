{{ include "wardround.deployment" . }}
      containers:
        - name: coordinator
          {{- include "wardround.container" . | nindent 10 }}
          ports: [{name: https, containerPort: 8443}]
          env:
            # Not the volume's root, which may hold lost+found: a restore needs an empty folder.
            - {name: WARDROUND_STATE, value: /state/coordinator}
            - {name: WARDROUND_PUBLIC_URL, value: {{ .Values.publicUrl | quote }}}
            {{- with .Values.databaseSecret }}
            - name: WARDROUND_DATABASE_URL
              valueFrom: {secretKeyRef: {name: {{ . | quote }}, key: url}}
            {{- end }}
            {{- if .Values.tls.secret }}
            - {name: WARDROUND_TLS_CERT, value: /tls/tls.crt}
            - {name: WARDROUND_TLS_KEY, value: /tls/tls.key}
            {{- if .Values.tls.privateAuthority }}
            - {name: WARDROUND_TLS_CA, value: /tls/ca.crt}
            {{- end }}
            {{- end }}
            {{- with .Values.signOn.settings }}
            - {name: WARDROUND_SIGN_ON, value: /sign-on/sign-on.toml}
            # The file is read at a start, so a change of it must change the pod.
            - {name: SIGN_ON_SHA256, value: {{ sha256sum . | quote }}}
            {{- end }}
            {{- with .Values.signOn.secret }}
            - name: WARDROUND_SIGN_ON_SECRET
              valueFrom: {secretKeyRef: {name: {{ . | quote }}, key: client-secret}}
            {{- end }}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            timeoutSeconds: 10
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.tls.secret }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
            {{- if .Values.signOn.settings }}
            - {name: sign-on, mountPath: /sign-on, readOnly: true}
            {{- end }}
      volumes:
        {{- include "wardround.volumes" . | nindent 8 }}
        {{- with .Values.tls.secret }}
        - name: tls
          secret: {secretName: {{ . | quote }}, defaultMode: 0440}
        {{- end }}
        {{- if .Values.signOn.settings }}
        - name: sign-on
          configMap: {name: {{ include "wardround.name" . }}}
        {{- end }}
