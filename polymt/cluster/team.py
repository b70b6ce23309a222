"""A team of ranks, each a Ray actor."""

import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple
from datetime import timedelta
from functools import partial
from typing import Any

import ray
import torch
from torch import distributed

from polymt.cluster.actors import Slot, killed_afterwards, results
from polymt.cluster.cross_check import CrossChecked
from polymt.cluster.placement import Place, environments, in_rank_order
from polymt.cluster.producers import ray_feed, start_producers
from polymt.cluster.replicated import ReplicatedEngine
from polymt.config.schema import Cluster
from polymt.devices import faults_named, gpu_memory, pick_device
from polymt.kernels.tuning import Tuning
from polymt.planning.memory import producers_needed, split_for
from polymt.stream.batch import Split
from polymt.train.engine import Engine
from polymt.train.job import TrainJob
from polymt.train.rank import Rank
from polymt.train.self_check import wanted_tuning

_MIN_SECONDS_TO_START = 600

Rendezvous = str | tuple[str, int]  # a file, or a host and port


def _engine(job: TrainJob, cluster: Cluster, device: torch.device, tuning: Tuning) -> Engine:
    # If one rank's check has failed, all take its path, so that they add in the same order.
    passed = torch.tensor(astuple(tuning), dtype=torch.int32, device=device)
    distributed.all_reduce(passed, distributed.ReduceOp.MIN)
    tuning = Tuning(*map(bool, passed.tolist()))
    if cluster.zero == 0 and cluster.pipeline_stages == 1:
        return CrossChecked(ReplicatedEngine(job, cluster, device, tuning), job, cluster)
    from polymt.cluster.engines import deepspeed_engine  # DeepSpeed reads the environment as it is imported

    return CrossChecked(deepspeed_engine(job, cluster, device, tuning), job, cluster)


class RankActor:
    def place(self) -> Place:
        return Place(ray.util.get_node_ip_address(), next(map(str, ray.get_gpu_ids()), None))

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

    def join(self, job: TrainJob, cluster: Cluster, split: Split, rendezvous: Rendezvous, producers: list[Any]) -> None:
        rank, device = int(os.environ["RANK"]), self._device
        feed = ray_feed(producers, job.plan, rank % split.ranks, job.first_step)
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
            wanted = wanted_tuning(job, device, may_compile=cluster.zero < 3)
            self._rank = Rank(job, feed, split, device, wanted, partial(_engine, job, cluster, device), rank)

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        with faults_named(can_restart=True):
            return method(self._rank, *arguments)


class _Calls:
    def __init__(self, calls: Sequence[Any], timeout: float) -> None:
        self._calls, self._timeout = calls, timeout

    def wait(self) -> list[Any]:
        return results(self._calls, self._timeout)


class RayTeam:
    def __init__(self, ranks: Sequence[Any], timeout: float) -> None:
        self._ranks, self._timeout = ranks, timeout

    def start(self, method: Callable[..., Any], *arguments: Any) -> _Calls:
        return _Calls([rank.call.remote(method, *arguments) for rank in self._ranks], self._timeout)


@contextmanager
def launch_on_ray(job: TrainJob, cluster: Cluster, slot: Slot) -> Iterator[RayTeam]:
    patience = max(cluster.timeout, _MIN_SECONDS_TO_START)
    # Ranks are killed first, or they would report their producers' deaths.
    with (
        killed_afterwards([]) as producers,
        killed_afterwards([slot.start(RankActor) for _ in range(cluster.workers)]) as ranks,
    ):
        places = results([rank.place.remote() for rank in ranks], patience)
        order = in_rank_order(places)
        ranks, places = [ranks[index] for index in order], [places[index] for index in order]
        variables = environments(places, on_amd=bool(torch.version.hip))
        taking = [rank.take_device.remote(slot, own) for rank, own in zip(ranks, variables, strict=True)]
        least_memory = min(filter(None, results(taking, patience)), default=None)
        split = split_for(job.shape, job.stage, cluster, least_memory, job.halvings)
        count = cluster.producers or producers_needed(job.shape, cluster.workers, slot.device)
        producers += start_producers(count, job.plan, split, cluster.max_restarts)

        one_node = len({place.node for place in places}) == 1
        (rendezvous,), shared_job = results([ranks[0].host_rendezvous.remote(one_node)], patience), ray.put(job)
        results([rank.join.remote(shared_job, cluster, split, rendezvous, producers) for rank in ranks], patience)
        yield RayTeam(ranks, cluster.timeout)
