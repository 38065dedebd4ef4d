apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: torchless
spec:
  annotations:
    prometheus.kserve.io/port: "8080"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    - {name: torchless, autoSelect: true}  # .pt2, .pte, .ptl or .onnx, told apart by their bytes
  protocolVersions: [v2, grpc-v2]
  containers:
    - name: kserve-container
      image: torchless:0.1.0
      args: [serve, /mnt/models, --port=8080, --grpc-port=8081]
      env:
        - {name: TORCHLESS_STATE_DIR, value: ""}  # KServe decides what is loaded
        - {name: TORCHLESS_DRAIN_DELAY, value: "5"}
        - {name: TORCHLESS_DRAIN_TIMEOUT, value: "20"}
        - {name: TORCHLESS_LOG_FORMAT, value: json}
      ports:
        - {containerPort: 8080, protocol: TCP}
      livenessProbe:
        httpGet: {path: /v2/health/live, port: 8080}
        initialDelaySeconds: 10
        timeoutSeconds: 10
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 2
        timeoutSeconds: 5
      resources:
        requests: {cpu: "2", memory: 4Gi}
        # These also set the number of threads, the memory budget (80%), and how far the compiler may grow.
        limits: {cpu: "2", memory: 4Gi}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        seccompProfile: {type: RuntimeDefault}
        capabilities:
          drop: [ALL]
      volumeMounts:
        - {name: cache, mountPath: /var/cache/torchless}
        - {name: tmp, mountPath: /tmp}
  volumes:
    - {name: cache, emptyDir: {}}
    - {name: tmp, emptyDir: {}}
