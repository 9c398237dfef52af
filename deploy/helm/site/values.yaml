# Required: the image, and a Secret whose key `invitation` is from the coordinator.
image: ""
invitationSecret: ""

data:
  # Required: the claim that holds the labelled folders. It is mounted read-only as /data.
  claim: ""
  # The ids of groups that may read them.
  groups: []

# A ConfigMap whose key `ca.pem` is the authority of a proxy that inspects TLS.
proxyCaConfigMap: ""

# Keys, the log of all that left, and copies of pixels. Protect it like the images.
state:
  size: 50Gi
  storageClass: ""
  existingClaim: ""

# More variables, as in a pod: [{name: HTTPS_PROXY, value: "http://proxy.example.org:3128"}]
env: []

gpu:
  # It needs an image built with TORCH=cu130, and NVIDIA's device plugin.
  enabled: false
  runtimeClass: ""

resources:
  requests: {cpu: "2", memory: 4Gi}
imagePullSecrets: []
nodeSelector: {}
tolerations: []
