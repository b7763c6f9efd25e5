"""The kernels, behind one interface. Nothing here knows of gRPC or protobuf."""

from normd.kernels.backend import JOB, Backend
from normd.kernels.devices import open_device

__all__ = ["JOB", "Backend", "open_device"]
