http:
  routers:
    normd:
      rule: PathPrefix(`/`)
      service: normd
  serversTransports:
    normd:
      forwardingTimeouts: # a replica that falls silent is given up within 15 s
        dialTimeout: 3s
        readIdleTimeout: 5s
        pingTimeout: 10s
  services:
    normd:
      loadBalancer:
        strategy: p2c # of two replicas, the one with fewer streams
        serversTransport: normd
        healthCheck:
          mode: grpc
          interval: 1s
          timeout: 900ms
        servers:
          # {{ range splitList "," (env "NORMD_REPLICAS") }}
          - url: h2c://{{ . }}
          # {{ end }}
