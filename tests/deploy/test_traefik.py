"""Replicas behind a real Traefik with our configuration."""

import os
import shutil

from normd.client import Client, NormdError
from tests.programs import DEPLOY, free_port, running
from tests.servers import eventually, load_with_kill, metric, replicas


def test_the_loss_of_a_replica_loses_no_call(tmp_path):
    folder, address = shutil.copytree(DEPLOY / "traefik", tmp_path / "traefik"), f"127.0.0.1:{free_port()}"
    configuration = folder / "traefik.yaml"
    configuration.write_text(configuration.read_text().replace("127.0.0.1:7411", address))

    def answers():
        try:
            return Client(address).info()
        except NormdError:
            return False

    with replicas(3) as servers:
        environment = os.environ | {"NORMD_REPLICAS": ",".join(server.address for server in servers)}
        with running("traefik", "--configFile", "traefik.yaml", cwd=folder, env=environment):
            eventually(answers)
            load_with_kill(address, servers)
        survivors = [server for server in servers if server.process.poll() is None]
        assert [metric(server, "normd_batch_requests_sum") > 0 for server in survivors] == [True, True]
