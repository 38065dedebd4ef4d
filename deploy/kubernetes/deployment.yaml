apiVersion: apps/v1
kind: Deployment
metadata:
  name: torchless
spec:  # the autoscaler sets the number of replicas
  selector:
    matchLabels:
      app.kubernetes.io/name: torchless
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: torchless
    spec:
      enableServiceLinks: false  # they would set TORCHLESS_PORT to a URL
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40  # longer than the drain's delay and timeout together
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: torchless
      containers:
        - name: torchless
          image: torchless:0.1.0
          args: [serve, /models]
          env:
            - name: TORCHLESS_API_KEY
              valueFrom:
                secretKeyRef: {name: torchless, key: api-key}
            - name: TORCHLESS_ADMIN_KEY  # without it, loading and unloading over HTTP are off
              valueFrom:
                secretKeyRef: {name: torchless, key: admin-key, optional: true}
            - {name: TORCHLESS_GRPC_PORT, value: "8001"}
            - {name: TORCHLESS_DRAIN_DELAY, value: "5"}  # calls still arrive until every node has dropped the pod
            - {name: TORCHLESS_DRAIN_TIMEOUT, value: "25"}
            - {name: TORCHLESS_CACHE_GB, value: "10"}
            - {name: TORCHLESS_LOG_FORMAT, value: json}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
          startupProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          resources:
            requests: {cpu: "2", memory: 4Gi, ephemeral-storage: 2Gi}
            # These also set the number of threads, the memory budget (80%), and how far the compiler may grow.
            limits: {cpu: "2", memory: 4Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: state, mountPath: /var/lib/torchless}
            - {name: cache, mountPath: /var/cache/torchless}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: torchless-models, readOnly: true}
        - name: state
          persistentVolumeClaim: {claimName: torchless-state}
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
