rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 30s

tests:
  - name: each fault fires its own alert, on its own replica
    interval: 30s
    input_series:
      - { series: 'up{job="normd", instance="sound"}', values: 1x40 }
      - { series: 'normd_ready{job="normd", instance="sound"}', values: 1 1 0 0 1x36 }
      - { series: 'normd_requests_total{instance="sound", code="OK"}', values: 0+1000x40 }
      - { series: 'normd_requests_total{instance="sound", code="INVALID_ARGUMENT"}', values: 0+1000x40 }
      - { series: 'normd_requests_total{instance="sound", code="INTERNAL"}', values: 0+1x40 }
      - { series: 'normd_requests_total{instance="sound", code="RESOURCE_EXHAUSTED"}', values: 7x40 }
      - { series: 'normd_request_duration_seconds_bucket{instance="sound", le="0.25"}', values: 0+995x40 }
      - { series: 'normd_request_duration_seconds_bucket{instance="sound", le="0.5"}', values: 0+1000x40 }
      - { series: 'normd_request_duration_seconds_bucket{instance="sound", le="+Inf"}', values: 0+1000x40 }
      - { series: 'normd_restarts_total{instance="sound"}', values: 3x40 }
      - { series: 'normd_certificate_expiry_timestamp_seconds{instance="sound"}', values: 1300000x40 }

      - { series: 'up{job="normd", instance="gone"}', values: 1 0x39 }
      - { series: 'normd_ready{job="normd", instance="unready"}', values: 0x40 }
      - { series: 'normd_requests_total{instance="failing", code="OK"}', values: 0+1000x40 }
      - { series: 'normd_requests_total{instance="failing", code="INTERNAL"}', values: 0+20x40 }
      - { series: 'normd_requests_total{instance="busy", code="RESOURCE_EXHAUSTED"}', values: 0+1x40 }
      - { series: 'normd_request_duration_seconds_bucket{instance="slow", le="0.25"}', values: 0+950x40 }
      - { series: 'normd_request_duration_seconds_bucket{instance="slow", le="0.5"}', values: 0+1000x40 }
      - { series: 'normd_request_duration_seconds_bucket{instance="slow", le="+Inf"}', values: 0+1000x40 }
      - { series: 'normd_restarts_total{instance="crashed"}', values: 0x20 1x19 }
      - { series: 'normd_certificate_expiry_timestamp_seconds{instance="stale"}', values: 1200000x40 }
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - { labels: '{alertname="NormdDown", instance="gone"}', value: 1 }
          - { labels: '{alertname="NormdDown", instance="unready"}', value: 1 }
          - { labels: '{alertname="NormdErrors", instance="failing"}', value: 1 }
          - { labels: '{alertname="NormdShedding", instance="busy"}', value: 1 }
          - { labels: '{alertname="NormdSlow", instance="slow"}', value: 1 }
          - { labels: '{alertname="NormdRestarted", instance="crashed"}', value: 1 }
          - { labels: '{alertname="NormdCertificateExpiring", instance="stale"}', value: 1 }

  - name: no replica at all is down too
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - { labels: '{alertname="NormdDown"}', value: 1 }
