{{- if .Values.signOn.settings }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "wardround.name" . }}
  labels: {{- include "wardround.labels" . | nindent 4 }}
data:
  sign-on.toml: {{ toJson .Values.signOn.settings }}
{{- end }}
