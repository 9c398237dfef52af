# Required: the image, and the address that sites and people use. Sites keep the address that they joined with.
image: ""
publicUrl: ""

# A Secret whose key `url` is postgresql://USER:PASSWORD@HOST/NAME. With none, the database is SQLite, in the state.
databaseSecret: ""

# TLS always ends in the pod. By default the coordinator is its own authority.
tls:
  # A Secret with `tls.crt` and `tls.key`, as cert-manager makes them.
  secret: ""
  # Whether its `ca.crt` is a private authority that sites must trust.
  privateAuthority: false

# Single sign-on: the text of its TOML file, and a Secret with the key `client-secret`.
signOn:
  settings: ""
  secret: ""

service:
  # Or LoadBalancer, which listens on the public URL's port.
  type: ClusterIP
  annotations: {}

ingress:
  enabled: false
  className: ""
  # Whatever makes your controller pass TLS through.
  annotations:
    nginx.ingress.kubernetes.io/ssl-passthrough: "true"
    haproxy.org/ssl-passthrough: "true"

# Keys and models. It needs working flock.
state:
  size: 20Gi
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
