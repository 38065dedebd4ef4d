apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: torchless
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow  # a pod whose program cannot load must not block a node's drain
  selector:
    matchLabels:
      app.kubernetes.io/name: torchless
