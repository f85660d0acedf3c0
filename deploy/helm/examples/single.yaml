# One server that follows the newest version in a volume.
source:
  volume: {persistentVolumeClaim: {claimName: models}}
models: {dlrm: latest}
server:
  disk: {storageClass: local-nvme, size: 500Gi}
