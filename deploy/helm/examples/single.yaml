# One server that follows the newest version in a volume.
source:
  volume: {persistentVolumeClaim: {claimName: models, readOnly: true}}
models: {dlrm: latest}
server:
  disk: {storageClass: local-nvme, size: 500Gi}
