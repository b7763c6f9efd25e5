"""Runs a server of one's own on free ports."""

import os
import re
import subprocess
import sys
from typing import Self

from normd.wire.errors import UnavailableError


class ServerProcess:
    """`normd serve` with `arguments`. Starting it waits until it is ready."""

    def __init__(self, *arguments: str, listen: str = "127.0.0.1:0") -> None:
        command = [
            sys.executable,
            "-m",
            "normd.cli",
            "serve",
            "--listen",
            listen,
            "--metrics",
            "127.0.0.1:0",
            *arguments,
        ]
        self.process = subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, env=os.environ | {"NORMD_QUIET": "1"}
        )
        assert self.process.stdout
        try:
            with self.process.stdout as announcements:
                line = announcements.readline()
            ready = re.match(r"normd is ready on (.*), with metrics on (\S+), using (.*)", line)
            if not ready:
                raise UnavailableError(f"the server did not start; it exited with status {self.process.wait()}")
        except BaseException:
            self.stop()
            raise
        self.addresses, self.metrics_url, self.device = ready[1].split(), ready[2], ready[3]
        self.address = self.addresses[0]

    def stop(self) -> int:
        self.process.terminate()
        return self.process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
