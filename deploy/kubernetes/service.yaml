apiVersion: v1
kind: Service
metadata:
  name: torchless
  labels:
    app.kubernetes.io/name: torchless
spec:
  selector:
    app.kubernetes.io/name: torchless
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}
