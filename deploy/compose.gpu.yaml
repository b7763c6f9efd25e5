# normd on one card. NORMD_CUDA=cuda12 is for a driver older than 580.
services:
  normd:
    image: normd:${NORMD_CUDA:-cuda13}
    build:
      args:
        EXTRA: ${NORMD_CUDA:-cuda13}
    environment:
      NORMD_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, device_ids: ["${NORMD_CARD:-0}"], capabilities: [gpu] }
