# Every replica mounts both, so they need a storage class that several nodes can share.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: torchless-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 20Gi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: torchless-state
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 20Gi}
