"""Where a server listens."""

DEFAULT_ADDRESS = "127.0.0.1:7411"


def socket_path(target: str) -> str:
    return target.removeprefix("unix:").removeprefix("//")


def sharing_path(target: str) -> str:
    """Where a server on a `unix:` target takes regions of shared memory."""
    return socket_path(target) + ".shm"
