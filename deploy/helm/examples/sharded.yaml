# Two shards of two replicas behind fronts, on a pinned version, with TLS, tokens and monitoring.
source:
  url: s3://example/models
  secret: model-store
models: {dlrm: 1}
shards: 2
replicas: 2
server:
  resources:
    requests: {cpu: "8"}
    limits: {memory: 64Gi}
  disk: {storageClass: local-nvme, size: 3Ti}
front:
  autoscaling: {enabled: true}
state: {enabled: true, storageClass: local-nvme, size: 500Gi}
tls: {secret: coldrow-tls, clientCertificates: true}
tokens: {secret: coldrow-tokens, readKey: read}
networkPolicy: {enabled: true}
monitoring:
  serviceMonitor: {enabled: true}
  rules: {enabled: true}
  dashboard: {enabled: true}
