"""Starts the real server for tests and benchmarks."""

import functools

from normd.kernels import open_device


@functools.cache
def devices():
    return ["cpu"] if open_device("auto")[0].name == "cpu" else ["cpu", "cuda"]
