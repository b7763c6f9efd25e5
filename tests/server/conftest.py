import grpc
import pytest

from normd.v1.normd_pb2_grpc import NormServiceStub


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.address) as opened:
        yield opened


@pytest.fixture
def stub(channel):
    return NormServiceStub(channel)
