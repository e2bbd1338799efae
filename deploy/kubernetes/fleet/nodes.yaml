# The fleet's gateways and workers, which hold no state. ../batchd.yaml explains the probes and the delays.
apiVersion: v1
kind: ConfigMap
metadata:
  name: batchd
data:
  # A gateway ignores the models.
  batchd.toml: |
    log_format = "json"

    [fleet]
    nats = ["nats://nats-0.nats:4222", "nats://nats-1.nats:4222", "nats://nats-2.nats:4222"]
    user = "batchd"
    password_file = "/etc/batchd-nats/password"

    [models.minilm]
    source = "sentence-transformers/all-MiniLM-L6-v2"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: batchd-gateway
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: batchd
      app.kubernetes.io/component: gateway
  template:
    metadata:
      labels:
        app.kubernetes.io/name: batchd
        app.kubernetes.io/component: gateway
    spec:
      terminationGracePeriodSeconds: 45
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: gateway
          image: batchd:0.1.0
          args: [serve, --config, /etc/batchd/batchd.toml, --gateway]
          env:
            - name: BATCHD_API_KEY
              valueFrom:
                secretKeyRef: {name: batchd, key: api-key}
          ports:
            - {name: http, containerPort: 8080}
          resources:
            # Every node takes about 0.5 GB for a million stored requests.
            limits: {cpu: "2", memory: 2Gi}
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
            - {name: password, mountPath: /etc/batchd-nats, readOnly: true}
            - {name: scratch, mountPath: /tmp, subPath: tmp}
      volumes:
        - name: config
          configMap: {name: batchd}
        - name: password
          secret:
            secretName: batchd
            items:
              - {key: nats-password, path: password}
        - name: scratch
          emptyDir: {}
---
# For /v1/requests, /v1/results and the dashboard.
apiVersion: v1
kind: Service
metadata:
  name: batchd-gateway
spec:
  selector:
    app.kubernetes.io/name: batchd
    app.kubernetes.io/component: gateway
  ports:
    - {name: http, port: 8080, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: batchd-worker
spec:
  # It has no `replicas`, so that applying it again does not undo the scaling.
  selector:
    matchLabels:
      app.kubernetes.io/name: batchd
      app.kubernetes.io/component: worker
  template:
    metadata:
      labels:
        app.kubernetes.io/name: batchd
        app.kubernetes.io/component: worker
    spec:
      terminationGracePeriodSeconds: 45
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: worker
          image: batchd:0.1.0
          args: [serve, --config, /etc/batchd/batchd.toml]
          env:
            - name: BATCHD_API_KEY
              valueFrom:
                secretKeyRef: {name: batchd, key: api-key}
          ports:
            - {name: http, containerPort: 8080}
          resources:
            # For a GPU, add `nvidia.com/gpu: 1`.
            limits: {cpu: "4", memory: 4Gi}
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
            - {name: password, mountPath: /etc/batchd-nats, readOnly: true}
            - {name: scratch, mountPath: /var/cache/batchd, subPath: cache}
            - {name: scratch, mountPath: /tmp, subPath: tmp}
      volumes:
        - name: config
          configMap: {name: batchd}
        - name: password
          secret:
            secretName: batchd
            items:
              - {key: nats-password, path: password}
        - name: scratch
          emptyDir: {}
---
# For callers that wait, as on /v1/embeddings and /v1/infer.
apiVersion: v1
kind: Service
metadata:
  name: batchd-worker
spec:
  selector:
    app.kubernetes.io/name: batchd
    app.kubernetes.io/component: worker
  ports:
    - {name: http, port: 8080, targetPort: http}
