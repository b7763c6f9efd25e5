apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: normd
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: normd }
---
# The front ends' cores fill up long before the card does.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: normd
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: normd }
  minReplicas: 2
  maxReplicas: 16
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: 70 }
