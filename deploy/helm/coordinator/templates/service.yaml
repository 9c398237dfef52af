{{- if not (regexMatch "^https://[A-Za-z0-9.-]+(:[0-9]+)?/?$" .Values.publicUrl) }}
{{- fail "Set publicUrl to the address that sites use, as https://HOST or https://HOST:PORT." }}
{{- end }}
{{- $address := (urlParse .Values.publicUrl).host | lower | splitList ":" }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "wardround.name" . }}
  labels: {{- include "wardround.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "wardround.labels" . | nindent 4 }}
  ports:
    - {name: https, port: {{ rest $address | first | default 443 }}, targetPort: https}
{{- if .Values.ingress.enabled }}
---
# It has no certificate: a site trusts only the authorities that its invitation names.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "wardround.name" . }}
  labels: {{- include "wardround.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.ingress.annotations }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ . | quote }}
  {{- end }}
  rules:
    - host: {{ first $address | quote }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "wardround.name" . }}
                port: {name: https}
{{- end }}
