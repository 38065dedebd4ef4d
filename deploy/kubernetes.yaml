# Push the image to your registry and name it below. It serves the demo; mount your own programs at /models.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: torchless
spec:
  replicas: 1  # a handle made over HTTP exists only on the pod that made it
  selector:
    matchLabels:
      app: torchless
  template:
    metadata:
      labels:
        app: torchless
    spec:
      enableServiceLinks: false  # they would set TORCHLESS_PORT to a URL
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
      containers:
        - name: torchless
          image: torchless:0.1.0
          args: [serve, /models, --demo]
          ports:
            - name: http
              containerPort: 8000
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            initialDelaySeconds: 5
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 10
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {cpu: "2", memory: 4Gi}  # the CPU limit also sets the number of threads
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: cache, mountPath: /var/cache/torchless}
      volumes:
        - name: cache
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: torchless
spec:
  selector:
    app: torchless
  ports:
    - name: http
      port: 8000
      targetPort: http
