# A site only calls out.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "wardround.name" . }}
  labels: {{- include "wardround.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "wardround.labels" . | nindent 6 }}
  policyTypes: [Ingress]
