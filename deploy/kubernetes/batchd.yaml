# One batchd with a lasting store. docs/deployment.md says how to apply it, and how to run several.
apiVersion: v1
kind: ConfigMap
metadata:
  name: batchd
data:
  batchd.toml: |
    log_format = "json"

    [models.minilm]
    source = "sentence-transformers/all-MiniLM-L6-v2"
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: batchd
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      # max_result_bytes is 16 GiB, and the store's pages may be a quarter empty. The rest is for models.
      storage: 32Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: batchd
spec:
  # A store belongs to one daemon at a time.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: batchd
  template:
    metadata:
      labels:
        app.kubernetes.io/name: batchd
    spec:
      # The delay before draining, shutdown_grace, and 10 s more.
      terminationGracePeriodSeconds: 45
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: batchd
          image: batchd:0.1.0
          args: [serve, --config, /etc/batchd/batchd.toml]
          env:
            - name: BATCHD_API_KEY
              valueFrom:
                secretKeyRef: {name: batchd, key: api-key}
          ports:
            - {name: http, containerPort: 8080}
          resources:
            # batchd takes its number of threads from the CPU limit. For a GPU, add `nvidia.com/gpu: 1`.
            limits: {cpu: "4", memory: 4Gi}
          # This one passes during a download, so a slow start is not killed.
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 3
          lifecycle:
            # SIGTERM closes the port at once, and load balancers take a moment to stop sending.
            preStop:
              exec:
                command: [sleep, "10"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: config, mountPath: /etc/batchd, readOnly: true}
            - {name: data, mountPath: /var/lib/batchd, subPath: state}
            - {name: data, mountPath: /var/cache/batchd, subPath: cache}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: batchd}
        - name: data
          persistentVolumeClaim: {claimName: batchd}
        - name: scratch
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: batchd
spec:
  selector:
    app.kubernetes.io/name: batchd
  ports:
    - {name: http, port: 8080, targetPort: http}
