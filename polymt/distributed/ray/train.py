"""A group of train workers, each a Ray actor: which rank each gets, and which GPUs it sees."""

import os
import signal
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import ray
import torch
from torch import distributed

from polymt.core.config.schema import Cluster
from polymt.core.devices import faults_named, gpu_memory, pick_device
from polymt.data.batch import BatchPartitioner
from polymt.distributed.ray.actors import Slot, killed_afterwards, ray_feed, results, start_producers
from polymt.models.kernels.options import KernelOptions
from polymt.training.engines.cross_check import CrossChecked
from polymt.training.engines.ddp import ReplicatedEngine
from polymt.training.engines.plain import Engine
from polymt.training.job import TrainJob
from polymt.training.planning import partitioner_for, producers_needed
from polymt.training.self_check import wanted_kernel_options
from polymt.training.worker import TrainWorker

_MIN_SECONDS_TO_START = 600

Rendezvous = str | tuple[str, int]  # a file, or a host and port


class Placement(NamedTuple):
    node: str
    gpu: str | None  # as Ray names it


def _gpu_order(gpu: str | None) -> tuple[int, str]:
    return len(gpu or ""), gpu or ""  # 10 comes after 9, and UUIDs have an order too


def in_rank_order(places: Sequence[Placement]) -> list[int]:
    """Neighbours share a node. Within it they follow their GPUs, or NCCL may permute what it gathers."""
    return sorted(range(len(places)), key=lambda index: (places[index].node, _gpu_order(places[index].gpu)))


def environments(places: Sequence[Placement], on_amd: bool = False) -> list[dict[str, str]]:
    """For ranks at these places. Each sees all the group's GPUs on its node, or NCCL may hang looking for its peers."""
    sharing, result = Counter(places), []
    for rank, place in enumerate(places):
        variables = {"RANK": str(rank), "WORLD_SIZE": str(len(places)), "LOCAL_RANK": "0"}
        if place.gpu is not None:
            visible = sorted((str(other.gpu) for other in sharing if other.node == place.node), key=_gpu_order)
            variables |= {"CUDA_VISIBLE_DEVICES": ",".join(visible), "LOCAL_RANK": str(visible.index(place.gpu))}
            if on_amd:  # ROCm obeys this one before CUDA's, and Ray has set it to one GPU
                variables["HIP_VISIBLE_DEVICES"] = variables["CUDA_VISIBLE_DEVICES"]
            if sharing[place] > 1:  # NCCL allows that only to ranks that seem to be on different machines
                variables["NCCL_HOSTID"] = f"rank-{rank}"
        result.append(variables)
    return result


def _engine(job: TrainJob, cluster: Cluster, device: torch.device, kernel_options: KernelOptions) -> Engine:
    # If one rank's check has failed, all take its path, so that they add in the same order.
    passed = torch.tensor(astuple(kernel_options), dtype=torch.int32, device=device)
    distributed.all_reduce(passed, distributed.ReduceOp.MIN)
    kernel_options = KernelOptions(*map(bool, passed.tolist()))
    if cluster.zero == 0 and cluster.pipeline_stages == 1:
        return CrossChecked(ReplicatedEngine(job, cluster, device, kernel_options), job, cluster)
    from polymt.training.engines.deepspeed import deepspeed_engine  # DeepSpeed reads the environment as it is imported

    return CrossChecked(deepspeed_engine(job, cluster, device, kernel_options), job, cluster)


class WorkerActor:
    def place(self) -> Placement:
        return Placement(ray.util.get_node_ip_address(), next(map(str, ray.get_gpu_ids()), None))

    def take_device(self, slot: Slot, environment: dict[str, str]) -> int | None:
        """Returns its part of its GPU's memory. Nothing may have used CUDA before, which fixes what it can see."""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the loop decides when to stop, after a checkpoint
        os.environ.update(environment, DS_ACCELERATOR=slot.device)
        torch.set_num_threads(slot.threads)
        with faults_named(can_restart=True):
            self._device = pick_device(slot.device)
            if slot.gpus:
                self._device = torch.device("cuda", int(environment["LOCAL_RANK"]))
                torch.cuda.set_device(self._device)
            return (memory := gpu_memory(self._device)) and int(memory * slot.gpus)

    def host_rendezvous(self, one_node: bool) -> Rendezvous:
        """torch's TCP store listens on every interface, so ranks on one node meet in a file instead."""
        if one_node:
            folder = ray._private.worker.global_worker.node.get_session_dir_path()
            return f"{folder}/rendezvous-{os.getpid()}"
        self._store = distributed.TCPStore(self.place().node, 0, is_master=True, wait_for_workers=False)
        return self.place().node, self._store.port

    def join(
        self,
        job: TrainJob,
        cluster: Cluster,
        partitioner: BatchPartitioner,
        rendezvous: Rendezvous,
        producers: list[Any],
    ) -> None:
        rank, device = int(os.environ["RANK"]), self._device
        feed = ray_feed(producers, job.plan, rank % partitioner.ranks, job.first_step)
        store: distributed.Store
        if isinstance(rendezvous, str):
            os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
            store = distributed.FileStore(rendezvous, cluster.workers)
        else:
            store = distributed.TCPStore(*rendezvous)
        timeout = timedelta(seconds=max(cluster.timeout, _MIN_SECONDS_TO_START))
        # DeepSpeed makes groups of its own, and gives them no timeout.
        distributed.distributed_c10d.default_pg_timeout = distributed.distributed_c10d.default_pg_nccl_timeout = timeout
        with faults_named(can_restart=True):
            backend = "nccl" if device.type == "cuda" else "gloo"
            distributed.init_process_group(backend, store=store, rank=rank, world_size=cluster.workers, timeout=timeout)
            wanted = wanted_kernel_options(job, device, may_compile=cluster.zero < 3)
            self._rank = TrainWorker(
                job, feed, partitioner, device, wanted, partial(_engine, job, cluster, device), rank
            )

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        with faults_named(can_restart=True):
            return method(self._rank, *arguments)


class _Calls:
    def __init__(self, calls: Sequence[Any], timeout: float) -> None:
        self._calls, self._timeout = calls, timeout

    def wait(self) -> list[Any]:
        return results(self._calls, self._timeout)


class RayWorkerGroup:
    def __init__(self, ranks: Sequence[Any], timeout: float) -> None:
        self._ranks, self._timeout = ranks, timeout

    def start(self, method: Callable[..., Any], *arguments: Any) -> _Calls:
        return _Calls([rank.call.remote(method, *arguments) for rank in self._ranks], self._timeout)


@contextmanager
def launch_on_ray(job: TrainJob, cluster: Cluster, slot: Slot) -> Iterator[RayWorkerGroup]:
    patience = max(cluster.timeout, _MIN_SECONDS_TO_START)
    # Ranks are killed first, or they would report their producers' deaths.
    with (
        killed_afterwards([]) as producers,
        killed_afterwards([slot.start(WorkerActor) for _ in range(cluster.workers)]) as ranks,
    ):
        places = results([rank.place.remote() for rank in ranks], patience)
        order = in_rank_order(places)
        ranks, places = [ranks[index] for index in order], [places[index] for index in order]
        variables = environments(places, on_amd=bool(torch.version.hip))
        taking = [
            rank.take_device.remote(slot, environment) for rank, environment in zip(ranks, variables, strict=True)
        ]
        least_memory = min(filter(None, results(taking, patience)), default=None)
        partitioner = partitioner_for(job.model_config, job.stage, cluster, least_memory, job.halvings)
        count = cluster.producers or producers_needed(job.model_config, cluster.workers, slot.device)
        producers += start_producers(count, job.plan, partitioner, cluster.max_restarts)

        one_node = len({place.node for place in places}) == 1
        (rendezvous,), shared_job = results([ranks[0].host_rendezvous.remote(one_node)], patience), ray.put(job)
        results([rank.join.remote(shared_job, cluster, partitioner, rendezvous, producers) for rank in ranks], patience)
        yield RayWorkerGroup(ranks, cluster.timeout)
