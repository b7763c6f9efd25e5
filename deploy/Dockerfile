# From the repository's root:
#   docker build -f deploy/Dockerfile -t normd:cpu .
#   docker build -f deploy/Dockerfile -t normd:cuda13 --build-arg EXTRA=cuda13 .
# The CUDA variants need no CUDA base: NVRTC is a wheel, and the container runtime brings the driver.
ARG BASE=docker.io/library/python:3.15-slim

FROM ${BASE} AS build
ARG EXTRA=server
COPY . /source
RUN python3 -m venv /opt/normd \
 && /opt/normd/bin/pip install --no-cache-dir --constraint "/source/deploy/pins/${EXTRA}.txt" "/source[${EXTRA}]"

FROM ${BASE}
COPY --from=build /opt/normd /opt/normd
# The server refuses this address until it is given TLS and a way to authenticate callers, or NORMD_INSECURE=1.
# CuPy cannot be imported without a home that it may write to.
ENV PATH=/opt/normd/bin:$PATH \
    HOME=/var/cache/normd \
    NORMD_LISTEN=0.0.0.0:7411 \
    NORMD_METRICS=0.0.0.0:9411 \
    NORMD_CACHE_DIR=/var/cache/normd \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN useradd --uid 10001 --no-create-home --home-dir /var/cache/normd normd && install -d -o normd /var/cache/normd
USER 10001
VOLUME /var/cache/normd
EXPOSE 7411 9411
HEALTHCHECK --interval=10s --timeout=5s --start-period=120s \
  CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 9411); c.request('GET', '/readyz'); assert c.getresponse().status == 200"]
ENTRYPOINT ["normd"]
CMD ["serve"]
