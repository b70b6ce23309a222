"""Where a run's work is done: in this process, or on Ray."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

import psutil

from polymt.core.config.schema import Cluster
from polymt.core.errors import PolymtError
from polymt.core.parallel import ParallelMap
from polymt.distributed.ray.node import joined_cluster, local_cluster

if TYPE_CHECKING:  # torch and Ray are imported only once there is work for them
    from polymt.distributed.ray.actors import Slot
    from polymt.training.job import TrainJob
    from polymt.training.worker import WorkerGroup

_BYTES_PER_PROCESS = 256 << 20  # what Python, Ray and torch take before any work


class Workers(Protocol):
    @property
    def device(self) -> str: ...

    def for_data(self) -> AbstractContextManager[ParallelMap]:
        """One worker for each free core of every node."""

    def for_model(self) -> AbstractContextManager[ParallelMap]:
        """`cluster.workers` workers, each with its threads and its GPU."""

    def launch(self, job: "TrainJob") -> AbstractContextManager["WorkerGroup"]: ...


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _gpus_here() -> int:
    import torch

    return torch.cuda.device_count()


class ThisProcess:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    @cached_property
    def device(self) -> str:
        import torch

        from polymt.core.devices import pick_device

        if self._cluster.threads:
            torch.set_num_threads(self._cluster.threads)
        return pick_device(self._cluster.device).type

    def for_data(self) -> AbstractContextManager[ParallelMap]:
        return nullcontext(map)

    @contextmanager
    def for_model(self) -> Iterator[ParallelMap]:
        from polymt.inference.search.searcher import release_shared_searcher

        try:
            yield map
        finally:
            release_shared_searcher()

    def launch(self, job: "TrainJob") -> AbstractContextManager["WorkerGroup"]:
        from polymt.training.worker import launch_here

        return launch_here(job, self.device)


class OnRay:
    def __init__(self, cluster: Cluster, cleanup: ExitStack) -> None:
        self._cluster, self._cleanup = cluster, cleanup

    @cached_property
    def _resources(self) -> dict[str, float]:
        """Starts or joins Ray when first asked, so that a run with nothing left to do never does."""
        cluster = self._cluster
        if cluster.address:
            self._cleanup.enter_context(joined_cluster(cluster.address))
        else:
            if cluster.workers > (most := psutil.virtual_memory().total // _BYTES_PER_PROCESS):
                raise PolymtError(f"this machine has memory for at most {most} workers, and not {cluster.workers:,}")
            cpus = cluster.workers * (cluster.threads or max(usable_cores() // cluster.workers, 1))
            self._cleanup.enter_context(local_cluster(cpus, 0 if cluster.device == "cpu" else _gpus_here()))
        import ray

        return ray.cluster_resources()

    @cached_property
    def _slot(self) -> "Slot":
        cluster, cpus, gpus = self._cluster, int(self._resources.get("CPU", 0)), int(self._resources.get("GPU", 0))
        import ray

        from polymt.distributed.ray.actors import Slot

        on_gpus = cluster.device == "cuda" or (cluster.device == "auto" and gpus > 0)
        if on_gpus and gpus < cluster.workers:
            raise PolymtError(f"{cluster.workers} workers need a GPU each, and there are {gpus}")
        node_cpus = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
        # A worker's threads must all be on one node. With GPUs, every GPU's worker must fit beside it.
        wanted = gpus if on_gpus else cluster.workers
        for threads in [cluster.threads] if cluster.threads else range(max(node_cpus), 0, -1):
            if sum(count // threads for count in node_cpus) >= (
                wanted if threads > 1 and not cluster.threads else cluster.workers
            ):
                return Slot(threads, int(on_gpus))
        raise PolymtError(f"{cluster.workers} workers of {cluster.threads or 1} threads do not fit on {cpus} CPUs")

    @property
    def device(self) -> str:
        return self._slot.device

    def for_data(self) -> AbstractContextManager[ParallelMap]:
        cores = self._cluster.workers * self._slot.threads
        import ray

        from polymt.distributed.ray.actors import Slot, ray_parallel_map

        cores = max(cores, int(ray.available_resources().get("CPU", 0)))
        return ray_parallel_map(cores, Slot(threads=1), self._cluster.max_restarts)

    def for_model(self) -> AbstractContextManager[ParallelMap]:
        slot = self._slot
        from polymt.distributed.ray.actors import ray_parallel_map

        return ray_parallel_map(self._cluster.workers, slot, self._cluster.max_restarts)

    def launch(self, job: "TrainJob") -> AbstractContextManager["WorkerGroup"]:
        slot = self._slot
        from polymt.distributed.ray.train import launch_on_ray

        return launch_on_ray(job, self._cluster, slot)


@contextmanager
def workers_for(cluster: Cluster) -> Iterator[Workers]:
    with ExitStack() as cleanup:
        yield OnRay(cluster, cleanup) if cluster.workers > 1 or cluster.address else ThisProcess(cluster)
