apiVersion: 1
providers:
  - name: normd
    type: file
    options: { path: /etc/grafana/dashboards }
