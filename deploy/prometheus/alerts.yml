groups:
  - name: normd
    rules:
      - alert: NormdDown
        expr: up{job="normd"} == 0 or normd_ready == 0 or absent(up{job="normd"})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: normd does not answer, or is not ready.

      # A wrong call or a cancelled one is the caller's doing, and shedding has its own alert.
      - alert: NormdErrors
        expr: |
          sum by (instance) (rate(normd_requests_total{code=~"INTERNAL|UNAVAILABLE|DEADLINE_EXCEEDED"}[5m]))
            / sum by (instance) (rate(normd_requests_total[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: More than 1% of calls fail.

      - alert: NormdSlow
        expr: |
          histogram_quantile(0.99, sum by (instance, le) (rate(normd_request_duration_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: One call in a hundred takes the server more than 250 ms.

      - alert: NormdShedding
        expr: sum by (instance) (rate(normd_requests_total{code="RESOURCE_EXHAUSTED"}[2m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The server is overloaded, and sheds calls. Add a replica.

      - alert: NormdRestarted
        expr: increase(normd_restarts_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: The engine or a front end failed, and was replaced. The log says why.

      - alert: NormdCertificateExpiring
        expr: normd_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        labels: { severity: warning }
        annotations:
          summary: The server's certificate expires within 14 days.
