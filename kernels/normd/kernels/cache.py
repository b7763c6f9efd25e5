"""Where compiled kernels are kept between runs."""

import os
from pathlib import Path


def cache_directory() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return Path(os.environ.get("NORMD_CACHE_DIR") or base / "normd")
