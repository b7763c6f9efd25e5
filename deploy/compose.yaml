# normd on the CPU, with Prometheus and Grafana. docs/deployment.md has the overlays.
name: normd

x-confined: &confined
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  normd:
    <<: *confined
    image: normd:cpu
    pull_policy: build
    build: &build
      context: ..
      dockerfile: deploy/Dockerfile
    environment:
      NORMD_INSECURE: "1" # it is published on loopback only
    ports: ["127.0.0.1:7411:7411"]
    volumes: ["kernels:/var/cache/normd"]
    stop_grace_period: 35s
    restart: unless-stopped

  prometheus:
    <<: *confined
    image: docker.io/prom/prometheus:v3.15.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", "metrics:/prometheus"]
    restart: unless-stopped

  grafana:
    <<: *confined
    image: docker.io/grafana/grafana:13.2.3
    # There is no account, and so no password. Whoever reaches the port can look.
    environment:
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      # Updating the bundled Prometheus plugin fails on a read-only root, and leaves it unloaded.
      GF_PLUGINS_PREINSTALL_AUTO_UPDATE: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/normd.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped

  loadtest:
    <<: *confined
    profiles: [loadtest]
    build: *build
    entrypoint: [normd, loadtest, --server, "normd:7411"]
    command: [--concurrency, "1,16,256", --duration, "20"]
    healthcheck: { disable: true }
    depends_on:
      normd: { condition: service_healthy }

volumes:
  kernels:
  metrics:
  grafana:
