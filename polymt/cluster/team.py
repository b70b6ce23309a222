"""A team of ranks, each a Ray actor."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import ray
import torch
from torch import distributed

from polymt.cluster.actors import Slot, killed_afterwards, results
from polymt.cluster.planning import producers_needed, split_for
from polymt.cluster.producers import ray_feed, start_producers
from polymt.config.schema import Cluster
from polymt.errors import WorkersLost
from polymt.model.devices import pick_device
from polymt.train.job import TrainJob
from polymt.train.rank import Rank, Team

_MIN_SECONDS_TO_START = 600


class RankActor:
    def node(self) -> str:
        return ray.util.get_node_ip_address()

    def host_rendezvous(self, one_node: bool) -> str | tuple[str, int]:
        """torch's TCP store listens on every interface, so ranks on one node meet in a file instead."""
        if one_node:
            folder = ray._private.worker.global_worker.node.get_session_dir_path()
            return f"{folder}/rendezvous-{os.getpid()}"
        self._store = distributed.TCPStore(self.node(), 0, is_master=True, wait_for_workers=False)
        return self.node(), self._store.port

    def join(
        self,
        job: TrainJob,
        cluster: Cluster,
        slot: Slot,
        rank: int,
        rendezvous: str | tuple[str, int],
        producers: list[Any],
    ) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the loop decides when to stop, after a checkpoint
        torch.set_num_threads(slot.threads)
        device, split = pick_device(slot.device), split_for(job.stage, cluster)
        feed = ray_feed(producers, job.plan, rank % split.ranks, job.first_step)

        # Ray shows each actor its own GPU alone, so every local rank is 0.
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(cluster.workers), LOCAL_RANK="0", DS_ACCELERATOR=device.type)
        store: distributed.Store
        if isinstance(rendezvous, str):
            os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
            store = distributed.FileStore(rendezvous, cluster.workers)
        else:
            store = distributed.TCPStore(*rendezvous)
        timeout = timedelta(seconds=max(cluster.timeout, _MIN_SECONDS_TO_START))
        backend = "nccl" if slot.gpus else "gloo"
        distributed.init_process_group(backend, store=store, rank=rank, world_size=cluster.workers, timeout=timeout)

        from polymt.cluster.engines import deepspeed_engine  # DeepSpeed reads the environment as it is imported

        self._rank = Rank(job, deepspeed_engine(job, cluster, device), feed, split, rank)

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return method(self._rank, *arguments)
        except RuntimeError as error:
            if isinstance(error, distributed.DistError) or "gloo" in str(error):  # how a peer's death is noticed
                raise WorkersLost(f"the ranks lost contact: {str(error).splitlines()[0]}") from None
            raise


@contextmanager
def launch_on_ray(job: TrainJob, cluster: Cluster, slot: Slot) -> Iterator[Team]:
    count = cluster.producers or producers_needed(job.shape, cluster.workers, slot.device)
    producers = start_producers(count, job.plan, split_for(job.stage, cluster), cluster.max_restarts)
    # Ranks go first, or they would report their producers' deaths.
    with (
        killed_afterwards(producers),
        killed_afterwards([slot.start(RankActor) for _ in range(cluster.workers)]) as ranks,
    ):
        patience = max(cluster.timeout, _MIN_SECONDS_TO_START)
        nodes = results([rank.node.remote() for rank in ranks], patience)
        ranks = [ranks[index] for index in sorted(range(len(ranks)), key=nodes.__getitem__)]  # neighbours share a node
        (rendezvous,) = results([ranks[0].host_rendezvous.remote(len(set(nodes)) == 1)], patience)
        shared_job = ray.put(job)
        joins = [rank.join.remote(shared_job, cluster, slot, n, rendezvous, producers) for n, rank in enumerate(ranks)]
        results(joins, patience)

        def team(method: Callable[..., Any], *arguments: Any) -> Callable[[], list[Any]]:
            calls = [rank.call.remote(method, *arguments) for rank in ranks]
            return lambda: results(calls, cluster.timeout)

        yield team
