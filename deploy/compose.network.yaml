# Opens normd, and nothing else, to the network. NORMD_SECRETS is a folder with tls.crt, tls.key and tokens, which
# user 10001 can read. The folder is mounted whole, so that renewed files are seen.
x-secrets: &secrets
  type: bind
  source: ${NORMD_SECRETS:?set it to a folder with tls.crt, tls.key and tokens}
  target: /run/normd
  read_only: true

services:
  normd:
    environment:
      NORMD_INSECURE: "0"
      NORMD_TLS_CERT: /run/normd/tls.crt
      NORMD_TLS_KEY: /run/normd/tls.key
      NORMD_TOKEN_FILE: /run/normd/tokens
    ports: !override ["7411:7411"]
    volumes: [*secrets]

  # It also needs the authority as ca.crt in that folder, and the certificate's name as NORMD_NAME.
  loadtest:
    entrypoint:
      - normd
      - loadtest
      - --server=normd:7411
      - --token-file=/run/normd/tokens
      - --tls-ca=/run/normd/ca.crt
      - --tls-server-name=${NORMD_NAME:-normd}
    volumes: [*secrets]
