# Two copies of the whole model, which both take every update.
source:
  url: s3://example/models
  secret: model-store
models: {dlrm: latest}
replicas: 2
server:
  disk: {storageClass: local-nvme, size: 500Gi}
state: {enabled: true, storageClass: local-nvme}
tokens: {secret: coldrow-tokens}
