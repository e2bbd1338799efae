# Scrapes /metrics with the API key. It needs the Prometheus Operator.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: batchd
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: batchd
  podMetricsEndpoints:
    - port: http
      interval: 15s
      authorization:
        credentials: {name: batchd, key: api-key}
