"""Triton Inference Server as a peer: `pip install --no-deps nvidia-pytriton` has the real server.

Its Python back end is built for Python 3.13 at most, so it has an environment of its own, with torch and NumPy.
"""

import contextlib
import os
import queue
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

import grpc
import numpy as np

from normd.server.settings import usable_cores
from tests.benchmarks.serving_peers import UNLIMITED, WIDTH, weight_and_bias
from tests.programs import free_port
from tests.servers import eventually

_DESCRIBE = """
import importlib.util, sysconfig
print(importlib.util.find_spec("pytriton").origin)
print(sysconfig.get_python_version())
print(sysconfig.get_config_var("LIBDIR"))
"""
_CONFIGURATION = """
backend: "python"
max_batch_size: 4096
input {{ name: "x" data_type: TYPE_FP32 dims: {width} }}
output {{ name: "y" data_type: TYPE_FP32 dims: {width} }}
dynamic_batching {{}}
instance_group {{ kind: KIND_CPU count: {instances} }}
"""


@contextlib.contextmanager
def triton_server(python, device):
    """Yields its address. `python` is the interpreter of its environment."""
    from tritonclient.grpc import InferenceServerClient, InferenceServerException

    package, version, library_folder = subprocess.check_output([python, "-c", _DESCRIBE], text=True).splitlines()
    home, port = Path(package).with_name("tritonserver"), free_port()
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "models/layer_norm")
        (model / "1").mkdir(parents=True)
        (model / "config.pbtxt").write_text(_CONFIGURATION.format(width=WIDTH, instances=max(usable_cores() // 4, 2)))
        shutil.copy(Path(__file__).with_name("triton_model.py"), model / "1/model.py")
        backend = shutil.copytree(home / "backends/python", Path(folder, "backends/python"))
        stub = home / "python_backend_stubs" / version / "triton_python_backend_stub"
        Path(shutil.copy(stub, backend)).chmod(0o755)
        np.save(f"{folder}/weights.npy", weight_and_bias())
        libraries = [library_folder, home.parents[1] / "nvidia_pytriton.libs"]
        environment = os.environ | {
            "PATH": f"{python.absolute().parent}:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": ":".join(map(str, [*libraries, os.environ.get("LD_LIBRARY_PATH", "")])),
            "WEIGHTS": f"{folder}/weights.npy",
            "DEVICE": device,
        }
        command = [
            home / "bin/tritonserver",
            f"--model-repository={folder}/models",
            f"--backend-directory={folder}/backends",
            "--grpc-address=127.0.0.1",
            f"--grpc-port={port}",
            *("--allow-http=false", "--allow-metrics=false", "--log-info=false"),
        ]

        def is_ready():
            assert process.poll() is None, "Triton has exited"
            with contextlib.suppress(InferenceServerException), InferenceServerClient(f"127.0.0.1:{port}") as client:
                return client.is_model_ready("layer_norm")

        with subprocess.Popen(command, env=environment) as process:
            try:
                eventually(is_ready, 60)
                yield f"127.0.0.1:{port}"
            finally:
                process.terminate()


class Triton:
    """One call at a time on a stream. The request is built from Triton's messages, which is quicker than its client."""

    CALLS = 1

    def __init__(self, address):
        self._address, self._thread, self._feeds = address, threading.local(), []

    def __del__(self):
        for feed in self._feeds:
            feed.put(None)  # Triton does not stop cleanly while a stream is open

    def __call__(self, x):
        from tritonclient.grpc import service_pb2 as messages

        if not hasattr(mine := self._thread, "feed"):
            mine.channel = grpc.insecure_channel(self._address, [*UNLIMITED, ("grpc.use_local_subchannel_pool", 1)])
            method = mine.channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
            mine.feed = queue.SimpleQueue()
            self._feeds.append(mine.feed)
            mine.replies = method(iter(mine.feed.get, None))
        inputs = [{"name": "x", "datatype": "FP32", "shape": x.shape}]
        for _ in range(self.CALLS):
            request = messages.ModelInferRequest(
                model_name="layer_norm", inputs=inputs, raw_input_contents=[x.tobytes()]
            )
            mine.feed.put(request.SerializeToString())
        for _ in range(self.CALLS):
            reply = messages.ModelStreamInferResponse.FromString(next(mine.replies))
            y = np.frombuffer(reply.infer_response.raw_output_contents[0], np.float32).reshape(x.shape)
        return y


class PipelinedTriton(Triton):
    """Many calls in flight, as normd's load test has them."""

    CALLS = 128
