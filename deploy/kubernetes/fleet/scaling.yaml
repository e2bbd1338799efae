# Scales the workers on the fleet's backlog. It needs KEDA, and a Prometheus that has ../pod-monitor.yaml.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: batchd-worker
spec:
  scaleTargetRef:
    name: batchd-worker
  # 0 suits a fleet with no waiting callers, once a worker has joined it.
  minReplicaCount: 1
  maxReplicaCount: 10
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          # A new worker must download its models, so one is kept through a lull.
          stabilizationWindowSeconds: 300
  triggers:
    - type: prometheus
      # Workers = the query's value / threshold, rounded up.
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        threshold: "60"
        # With no gateway to ask, the number of workers stays as it is.
        ignoreNullValues: "false"
        # The seconds that one worker would need for these workers' models, by the gateways that have the broker.
        # Items of a model whose speed was never measured count as one second, which starts a worker.
        query: |
          sum(max by (model) (
            (
              batchd_fleet_work_seconds{model=~"minilm"}
              or clamp_max(batchd_fleet_items{model=~"minilm"}, 1)
            )
            and on (namespace, pod) batchd_store_writable{namespace="batchd-fleet", container="gateway"} == 1
          ))
