apiVersion: apps/v1
kind: Deployment
metadata:
  name: normd
spec:
  strategy:
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 } # so that an update needs no spare card
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9411"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # they would set NORMD_* variables
      terminationGracePeriodSeconds: 45 # the sleep below, and the server's 25 s for calls in flight
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: normd
          image: normd
          env:
            - { name: NORMD_DEVICE, value: cuda }
            - { name: NORMD_WORKERS, value: "6" }
            - { name: NORMD_TLS_CERT, value: /run/normd/tls.crt }
            - { name: NORMD_TLS_KEY, value: /run/normd/tls.key }
            - { name: NORMD_TOKEN_FILE, value: /run/normd/tokens }
          ports:
            - { name: grpc, containerPort: 7411 }
            - { name: http, containerPort: 9411 }
          resources:
            requests: { cpu: "8", memory: 8Gi }
            limits: { memory: 8Gi, nvidia.com/gpu: 1 }
          startupProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            failureThreshold: 90
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
          livenessProbe:
            httpGet: { path: /livez, port: http }
            timeoutSeconds: 5
          lifecycle:
            preStop:
              sleep: { seconds: 10 } # for clients to see the name change
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: secrets, mountPath: /run/normd, readOnly: true }
            - { name: kernels, mountPath: /var/cache/normd }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: secrets
          secret: { secretName: normd, defaultMode: 0440 }
        - { name: kernels, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
