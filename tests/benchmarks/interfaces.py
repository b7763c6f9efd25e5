"""The ways in which users call an op.

Each takes an op's name and its arguments, and prepares a function that makes the call, or None if it has no such call.
"""

import asyncio
import contextlib
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from normd.cli.processes import ServerProcess
from normd.client import AsyncClient, Client
from normd.server.unary import ANSWER_BYTES
from normd.wire.dtypes import TensorType
from normd.wire.plans import plan_call

NAMES = ["Client", "AsyncClient", "unix", "local", "own core", "torch", "inference", "command"]


@contextlib.contextmanager
def interfaces(device):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(ServerProcess("--device", device, "--listen", f"unix:{folder}/normd"))
        tcp, unix = server.addresses
        clients = {"Client": Client(tcp), "unix": Client(unix), "local": Client.local(device)}
        clients["own core"] = Client.local("cpu", threads=1)
        yield {name: partial(_method, stack.enter_context(client)) for name, client in clients.items()} | {
            "AsyncClient": partial(_awaited, stack.enter_context(asyncio.Runner()).get_loop(), AsyncClient(tcp)),
            "torch": partial(_module, clients["Client"]),
            "inference": partial(_inference, stack, tcp),
            "command": partial(_command, tcp, folder),
        }


def _method(client, op, arguments):
    return partial(getattr(client, op), **arguments)


def _awaited(loop, client, op, arguments):
    return lambda: loop.run_until_complete(getattr(client, op)(**arguments))


def _module(client, op, arguments):
    import torch

    from normd.client.torch import LayerNorm, RMSNorm

    if not (kind := {"layer_norm": LayerNorm, "rms_norm": RMSNorm}.get(op)):
        return None
    x = arguments["x"]
    x = torch.from_numpy(x.view(f"i{x.itemsize}")).view(getattr(torch, x.dtype.name))
    return partial(kind(x.shape[-1], dtype=x.dtype, client=client), x)


def _inference(stack, address, op, arguments):
    import tritonclient.grpc as triton
    from tritonclient.utils import np_to_triton_dtype

    arrays, parameters = _apart(arguments)
    plan = plan_call(
        op, {name: TensorType(array.shape, array.dtype.name) for name, array in arrays.items()}, parameters
    )
    if any(sum(tensor.nbytes for tensor in side.values()) > ANSWER_BYTES for side in (plan.inputs, plan.outputs)):
        return None
    client = stack.enter_context(triton.InferenceServerClient(address))

    def call():
        inputs = [
            triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
            for name, array in arrays.items()
        ]
        client.infer(op, inputs, parameters=parameters)

    return call


def _command(address, folder, op, arguments):
    arrays, options = _apart(arguments)
    if op == "batch_norm":
        options["stats"] = folder / "stats.json"
        options["stats"].write_text(json.dumps({name: arrays.pop(name).tolist() for name in ("mean", "var")}))
    for name, array in arrays.items():
        if name not in ("mean", "rstd"):
            np.save(options.setdefault(name, folder / f"{name}.npy"), array)
    words = ["stats"] if op == "channel_stats" else ["run", op, "--output", folder / "output.safetensors"]
    words += [options.pop("x"), *(f"--{name.replace('_', '-')}={value}" for name, value in options.items())]
    command = [sys.executable, "-m", "normd.cli", *words, "--server", address]
    return partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)


def _apart(arguments):
    arrays = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}
    return arrays, {name: value for name, value in arguments.items() if name not in arrays and value is not None}
