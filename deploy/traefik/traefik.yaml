# In this folder: NORMD_REPLICAS=127.0.0.1:7421,127.0.0.1:7422 traefik --configFile traefik.yaml
global:
  checkNewVersion: false
  sendAnonymousUsage: false

entryPoints:
  normd:
    address: 127.0.0.1:7411
    transport:
      respondingTimeouts:
        readTimeout: 0 # the default would end every stream after 60 s

providers:
  file:
    filename: replicas.yaml
