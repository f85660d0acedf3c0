# Copies of the whole model that follow a Kafka topic. This is the recommended way to update more than one server.
source:
  url: s3://example/models
  secret: model-store
models: {dlrm: latest}
replicas: 3
server:
  disk: {storageClass: local-nvme, size: 500Gi}
state: {enabled: true, storageClass: local-nvme}
updateLog:
  url: kafka://kafka-bootstrap.kafka:9093/coldrow-updates
  secret: coldrow-kafka  # Its key `config` has the client's lines for TLS and SASL.
tokens: {secret: coldrow-tokens}
