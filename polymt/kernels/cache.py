"""Where compiled code is kept, so that a machine builds each kernel once."""

import atexit
import os
import shutil
import stat
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path


@cache
def cache_folder() -> Path:
    """In the temporary folder: a cluster's nodes share the home folder, and would trip over each other there."""
    folder = Path(tempfile.gettempdir()) / f"polymt-kernels-{os.getuid()}"
    with suppress(OSError):
        folder.mkdir(0o700, exist_ok=True)
        found = folder.lstat()
        if found.st_uid == os.getuid() and found.st_mode == stat.S_IFDIR | 0o700:  # or others could plant code there
            return folder
    folder = Path(tempfile.mkdtemp(prefix="polymt-kernels-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def direct_compilers_to_cache() -> None:
    os.environ.setdefault("TRITON_CACHE_DIR", str(cache_folder() / "triton"))
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "inductor"))
