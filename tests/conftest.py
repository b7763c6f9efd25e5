import tempfile

import hypothesis
import pytest

from normd.cli.processes import ServerProcess
from normd.client import Client
from tests.servers import devices

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=60)
hypothesis.settings.register_profile("thorough", deadline=None, database=None, max_examples=3000)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session", params=devices())
def device(request):
    return request.param


@pytest.fixture(scope="session")
def server(device):
    """Its addresses are a TCP port and then a Unix socket."""
    with (
        tempfile.TemporaryDirectory() as folder,
        ServerProcess("--device", device, "--workers", "2", "--listen", f"unix:{folder}/normd") as started,
    ):
        yield started


@pytest.fixture(scope="session")
def remote(server):
    with Client(server.address) as connected:
        yield connected


@pytest.fixture(scope="session", params=["local", "tcp", "unix"])
def client(request, device):
    """The same suite runs in process, over TCP, and through shared memory."""
    if request.param == "local":
        yield Client.local(device)
    else:
        with Client(request.getfixturevalue("server").addresses[request.param == "unix"]) as connected:
            yield connected
