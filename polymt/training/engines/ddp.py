"""ZeRO-0: every rank has the whole model and optimizer.

torch's DistributedDataParallel averages the gradients, because DeepSpeed would begin only after the backward pass.
"""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, distributed
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn.parallel import DistributedDataParallel

from polymt.core.config.schema import Cluster
from polymt.data.batch import NOTHING_TO_LEARN
from polymt.models.batch import PackedBatch, pack
from polymt.models.kernels.options import KernelOptions
from polymt.training.engines.lookups import LookupGradient
from polymt.training.engines.plain import PlainEngine, StateDictShard, even_shard
from polymt.training.job import TrainJob
from polymt.training.planning import bucket_elements


def _average_in_bf16(group: None, bucket: distributed.GradBucket) -> torch.futures.Future[Tensor]:
    """torch refuses its own hook on CPUs by its name, though gloo can sum bf16."""
    return bf16_compress_hook(group, bucket)  # type: ignore[arg-type]


class ReplicatedEngine(PlainEngine):
    def __init__(self, job: TrainJob, cluster: Cluster, device: torch.device, kernel_options: KernelOptions) -> None:
        super().__init__(job, device, kernel_options)
        self._communication = cluster.communication
        self._keeps_gradients = True  # they lie in the buckets, which saves a copy of them all
        bucket_bytes = 4 * bucket_elements(sum(parameter.numel() for parameter in self.train_module.trained.values()))
        self._replica = DistributedDataParallel(
            self.train_module, init_sync=False, bucket_cap_mb=-(-bucket_bytes >> 20), gradient_as_bucket_view=True
        )
        if cluster.communication == "bf16":
            self._replica.register_comm_hook(None, _average_in_bf16)
        # The buckets are laid out anew after the first pass, which changes the order of sums. A resumed run must not.
        with self.train_module.uncompiled():
            self.gradients_of([pack(NOTHING_TO_LEARN)])

    def _add_gradients(self, batches: Sequence[PackedBatch]) -> None:
        lookups = None if self._embedding is None else LookupGradient(self.train_module, batches)
        for number, batch in enumerate(batches, 1):
            with nullcontext() if number == len(batches) else self._replica.no_sync():
                self._replica(self.train_module.model.to_device(batch), self._loss_sums).backward()
            if lookups:
                lookups.collect()
        if lookups:
            assert self._embedding is not None and self._embedding.grad is not None
            lookups.average(self._communication)
            lookups.add_to(self._embedding.grad.view(-1), 0)

    def local_shards(self) -> tuple[StateDictShard, StateDictShard]:
        rank, ranks = distributed.get_rank(), distributed.get_world_size()
        return even_shard(self.train_module.model.weights(), rank, ranks), even_shard(self._state, rank, ranks)
