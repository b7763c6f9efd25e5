# Headless, so that a client of dns:///normd:7411 sees every ready replica.
apiVersion: v1
kind: Service
metadata:
  name: normd
spec:
  clusterIP: None
  ports:
    - { name: grpc, port: 7411, targetPort: grpc }
    - { name: http, port: 9411, targetPort: http }
