"""Memory that processes share: a memfd, sealed at its size. It needs no room in /dev/shm, and ends with its last user.

The C library is called directly, since portable builds of Python lack `os.memfd_create` and the seals' constants.
"""

import ctypes
import os
import sys
lazy import fcntl

CAN_SHARE = sys.platform == "linux"
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS, _F_SEAL_SHRINK, _F_SEAL_GROW = 1033, 1034, 2, 4


def create_memory(name: str, size: int) -> int:
    """Returns its descriptor."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        os.ftruncate(descriptor, size)
        fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def can_shrink(descriptor: int) -> bool:
    return not fcntl.fcntl(descriptor, _F_GET_SEALS) & _F_SEAL_SHRINK
