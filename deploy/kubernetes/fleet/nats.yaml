# The fleet's broker: three NATS servers with JetStream. docs/deployment.md says how to apply this folder.
apiVersion: v1
kind: ConfigMap
metadata:
  name: nats
data:
  nats.conf: |
    server_name: $POD_NAME
    port: 4222
    http_port: 8222
    lame_duck_duration: "30s"
    authorization { user: batchd, password: $QUOTED_PASSWORD }

    # Twice max_result_bytes, which is 16 GiB.
    jetstream { store_dir: "/data", max_file_store: 32GB }

    cluster {
      name: batchd
      port: 6222
      # Nodes know the servers by name, and a pod's address does not last.
      no_advertise: true
      authorization { user: route, password: $QUOTED_ROUTE_PASSWORD }
      routes: $ROUTES
    }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: nats
spec:
  replicas: 3
  serviceName: nats
  # None is ready until two have met.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: nats
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nats
    spec:
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      affinity:
        # Two copies on one machine would be lost together.
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: nats
      containers:
        - name: nats
          # The series that batchd's tests run on.
          image: nats:2.9-alpine
          command: [nats-server, --config, /etc/nats/nats.conf]
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: PASSWORD
              valueFrom:
                secretKeyRef: {name: batchd, key: nats-password}
            - name: ROUTE_PASSWORD
              valueFrom:
                secretKeyRef: {name: batchd, key: nats-route-password}
            # NATS parses a variable's value, and would read a password that starts with a digit as a number.
            - {name: QUOTED_PASSWORD, value: '"$(PASSWORD)"'}
            - {name: QUOTED_ROUTE_PASSWORD, value: '"$(ROUTE_PASSWORD)"'}
            - name: ROUTES
              value: >-
                ["nats://route:$(ROUTE_PASSWORD)@nats-0.nats:6222",
                "nats://route:$(ROUTE_PASSWORD)@nats-1.nats:6222",
                "nats://route:$(ROUTE_PASSWORD)@nats-2.nats:6222"]
            # Go's collector does not see the container's limit.
            - {name: GOMEMLIMIT, value: 3GiB}
          ports:
            - {name: client, containerPort: 4222}
            - {name: cluster, containerPort: 6222}
            - {name: monitor, containerPort: 8222}
          resources:
            requests: {cpu: "1"}
            limits: {memory: 4Gi}
          # This waits until its streams have caught up, so an update stops no second server before then.
          startupProbe:
            httpGet: {path: /healthz, port: monitor}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 180
          livenessProbe:
            httpGet: {path: "/healthz?js-enabled-only=true", port: monitor}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Lame duck mode hands its streams' leadership to the others first.
            preStop:
              exec:
                command: [nats-server, --signal, ldm=1]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: config, mountPath: /etc/nats, readOnly: true}
            - {name: data, mountPath: /data}
      volumes:
        - name: config
          configMap: {name: nats}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            # max_file_store, and room for the cluster's own logs.
            storage: 40Gi
---
apiVersion: v1
kind: Service
metadata:
  name: nats
spec:
  clusterIP: None
  # The servers must find each other to become ready.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: nats
  ports:
    - {name: client, port: 4222}
    - {name: cluster, port: 6222}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: nats
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: nats
---
# The monitoring port has no password, so no pod may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: nats
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: nats
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: batchd
      ports:
        - port: 4222
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: nats
      ports:
        - port: 6222
