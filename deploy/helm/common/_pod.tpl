{{- define "wardround.name" -}}
{{ printf "%s-%s" .Release.Name (trimPrefix "wardround-" .Chart.Name) | trunc 57 | trimSuffix "-" }}
{{- end }}

{{- define "wardround.labels" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* A Deployment, down to the settings of its pod. */}}
{{- define "wardround.deployment" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "wardround.name" . }}
  labels: {{- include "wardround.labels" . | nindent 4 }}
spec:
  # Two pods must never hold one state at once.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "wardround.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "wardround.labels" . | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      # A Service named wardround would otherwise set WARDROUND_PORT.
      enableServiceLinks: false
      # The pod's first process then reaps children that have lost their parent.
      shareProcessNamespace: true
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      {{- with .Values.gpu.runtimeClass }}
      runtimeClassName: {{ . | quote }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        # Otherwise every start would make the keys readable by that group.
        fsGroupChangePolicy: OnRootMismatch
        supplementalGroups: {{ toJson (dig "data" "groups" list .Values.AsMap) }}
        seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "wardround.container" -}}
image: {{ required "Set image to the one that you built and pushed." .Values.image | quote }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- $resources := deepCopy .Values.resources }}
{{- if .Values.gpu.enabled }}
{{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" 1)) }}
{{- end }}
resources: {{ toJson $resources }}
{{- end }}

{{- define "wardround.volumes" -}}
- name: state
  persistentVolumeClaim:
    claimName: {{ .Values.state.existingClaim | default (printf "%s-state" (include "wardround.name" .)) | quote }}
- {name: tmp, emptyDir: {}}
{{- end }}
