# Two copies of the whole model, which pass every update to each other. With a broker, prefer shared-log.yaml.
source:
  url: s3://example/models
  secret: model-store
models: {dlrm: latest}
replicas: 2
server:
  disk: {storageClass: local-nvme, size: 500Gi}
state: {enabled: true, storageClass: local-nvme}
tokens: {secret: coldrow-tokens}
