import hypothesis
import pytest

from normd.client import Client
from tests.servers import devices

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=60)
hypothesis.settings.register_profile("thorough", deadline=None, database=None, max_examples=3000)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session", params=devices())
def device(request):
    return request.param


@pytest.fixture(scope="session")
def client(device):
    return Client.local(device)
