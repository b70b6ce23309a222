"""Starting Ray so that it contacts nothing, and shares nothing with the user's other Ray jobs."""

import logging
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from polymt.stopping import handlers_kept

_LONGEST_TEMP_ROOT = 25  # Ray adds about 80 bytes to make a socket's path, and those end at 107
_OBJECT_STORE_BYTES = 2 << 30  # it holds only batches and chunks in flight; Ray's default takes 30% of the memory


def use_private_cluster(token: str | None = None) -> None:
    """Call this before importing Ray, which reads these once."""
    os.environ.update(RAY_AUTH_MODE="token", RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_UV_RUN_RUNTIME_ENV="0")
    os.environ["RAY_AUTH_TOKEN"] = token or os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """Short, and on this node."""
    short_enough = len(tempfile.gettempdir()) <= _LONGEST_TEMP_ROOT
    folder = Path(tempfile.mkdtemp(prefix="pmt", dir=None if short_enough else "/tmp"))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def object_store_bytes() -> int:
    import psutil

    return min(_OBJECT_STORE_BYTES, psutil.virtual_memory().available // 8)


@contextmanager
def without_api_server() -> Iterator[None]:
    """Even with the dashboard and usage statistics off, that server asks cloud metadata addresses where it runs."""
    from ray._private.node import Node

    with mock.patch.object(Node, "start_api_server"):
        yield


@contextmanager
def local_cluster(cpus: int, gpus: int) -> Iterator[None]:
    """A cluster of this machine alone, which listens on loopback only."""
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    use_private_cluster()
    import ray

    with temporary_folder() as folder:
        try:
            with without_api_server(), handlers_kept():
                ray.init(
                    address="local",
                    num_cpus=cpus,
                    num_gpus=gpus,
                    object_store_memory=object_store_bytes(),
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    _node_ip_address="127.0.0.1",
                    _temp_dir=str(folder),
                )
            yield
        finally:
            ray.shutdown()


@contextmanager
def joined_cluster(address: str) -> Iterator[None]:
    import ray

    from polymt.errors import PolymtError

    try:
        with handlers_kept():
            ray.init(address=address, logging_level=logging.ERROR)
    except Exception as error:  # Ray has no one type for a bad address, a refusal and a wrong token
        raise PolymtError(f"cannot join the Ray cluster at {address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()
