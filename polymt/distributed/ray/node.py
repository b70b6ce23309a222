"""Starting Ray so that it contacts nothing, and shares nothing with the user's other Ray jobs."""

import logging
import os
import resource
import secrets
import shutil
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import filelock
import psutil

from polymt.core.errors import PolymtError
from polymt.core.stopping import handlers_kept

_LONGEST_TEMP_ROOT = 25  # Ray adds about 80 bytes to make a socket's path, and those end at 107
_TEMP_PREFIX, _IN_USE = "pmt", "polymt-is-running"
_OPEN_FILES = 65536
_OBJECT_STORE_BYTES = 2 << 30  # it holds only batches and chunks in flight; Ray's default takes 30% of the memory


def use_private_cluster(token: str | None = None) -> None:
    """Call this before importing Ray, which reads these once."""
    os.environ.update(RAY_AUTH_MODE="token", RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_UV_RUN_RUNTIME_ENV="0")
    os.environ.setdefault("RAY_worker_niceness", "0")  # at Ray's 15, any other busy process starves the ranks
    os.environ["RAY_AUTH_TOKEN"] = token or os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)


def _remove_abandoned(root: Path) -> None:
    """A folder whose lock is free was left by a polymt that was killed."""
    for lock in root.glob(f"{_TEMP_PREFIX}*/{_IN_USE}"):
        with suppress(OSError):  # it is in use, or someone else's
            if lock.parent.lstat().st_uid == os.getuid():
                with filelock.FileLock(lock, blocking=False):
                    shutil.rmtree(lock.parent, ignore_errors=True)


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """Short, and on this node."""
    root = Path(tempfile.gettempdir() if len(tempfile.gettempdir()) <= _LONGEST_TEMP_ROOT else "/tmp")
    _remove_abandoned(root)
    folder = Path(tempfile.mkdtemp(prefix=_TEMP_PREFIX, dir=root))
    try:
        with filelock.FileLock(folder / "starting"):
            (folder / "starting").rename(folder / _IN_USE)  # so that no one ever finds it free
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def allow_many_open_files() -> None:
    """Ray's head takes two for each actor, and only `ray.init` would raise the usual soft limit of 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def object_store_bytes() -> int:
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
def ray_node(address: str, cpus: int, head: str | None) -> Iterator[Any]:
    """One node of a job's cluster, on ports that the system picks. Without a `head` to join, it is the head."""
    import torch
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    allow_many_open_files()
    with temporary_folder() as folder:
        options = RayParams(
            gcs_address=head,
            node_ip_address=address,
            num_cpus=cpus,
            num_gpus=torch.cuda.device_count(),  # those that SLURM made visible
            object_store_memory=object_store_bytes(),
            temp_dir=str(folder),
            include_dashboard=False,
            no_monitor=True,
            gcs_server_port=0,
            dashboard_agent_listen_port=0,
            min_worker_port=0,
            max_worker_port=0,
        )
        try:
            # Pre-emption sends TERM to every process at once. Ray's inherit this mask, and so outlast the checkpoint.
            before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGUSR1})
            try:
                with without_api_server():
                    node = Node(options, head=head is None, shutdown_at_exit=False, spawn_reaper=False)
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, before)
            yield node
        finally:
            descendants = psutil.Process().children(recursive=True)
            for process in descendants:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(descendants, timeout=5)


@contextmanager
def joined_cluster(address: str) -> Iterator[None]:
    import ray

    try:
        with handlers_kept():
            ray.init(address=address, logging_level=logging.ERROR)
    except Exception as error:  # Ray has no one type for a bad address, a refusal and a wrong token
        raise PolymtError(f"cannot join the Ray cluster at {address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()
