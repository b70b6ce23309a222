"""The check at start-up of the arithmetic across ranks, on the first real step.

Each rank notes a few entries of each of its own gradients. The optimizer must have been given their mean over the
ranks, and every rank must then have the weights that it made.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, distributed

from polymt.core.config.schema import Cluster
from polymt.core.errors import PolymtError
from polymt.core.registry import OPTIMIZERS
from polymt.models.batch import PackedBatch
from polymt.models.io.tensors import Slice
from polymt.models.layers.parts import EMBEDDING, Embedding
from polymt.training.engines.plain import CLIP_EPSILON, Engine, StateDictShard, StepResult
from polymt.training.job import TrainJob

_ENTRIES = 64  # of each weight
_TOLERANCE = {"fp32": 1e-3, "bf16": 0.05}  # by the precision in which ranks communicate


def _places(size: torch.Size) -> Tensor:
    """Half lie mostly near the start, where an embedding has the tokens that every batch uses."""
    spread = [space(1, size.numel(), _ENTRIES // 2) for space in (np.linspace, np.geomspace)]
    return torch.from_numpy(np.concatenate(spread).astype(np.int64) - 1)


class CrossChecked:
    """An engine whose first update is checked."""

    def __init__(self, engine: Engine, job: TrainJob, cluster: Cluster) -> None:
        self._engine, self._stage, self._cluster, self._is_checked = engine, job.stage, cluster, False
        self.train_module, self.evaluate, self.local_shards = engine.train_module, engine.evaluate, engine.local_shards
        sizes, kind = job.trained_sizes, OPTIMIZERS[job.stage.optimizer]()
        self._places = {name: _places(size).to(self.train_module.device) for name, size in sizes.items()}
        group_of = {name: group for group in kind.groups(sizes) for name in group.weights}
        self._averages = [f"{name}/{group_of[name].state[0]}" for name in sizes]
        decays = [kind.momentum(group_of[name], job.stage) for name in sizes]
        self._decays = torch.tensor(decays, dtype=torch.float64, device=self.train_module.device)[:, None]

    def _zeros(self) -> Tensor:
        return torch.zeros(len(self._places), _ENTRIES, dtype=torch.float64, device=self.train_module.device)

    def _entries_of(self, shard: StateDictShard, names: Sequence[str]) -> Tensor:
        """[weights, entries], each from the one rank whose share has it."""
        found = self._zeros()
        for row, name, places in zip(found, names, self._places.values(), strict=True):
            if (part := shard.get(name)) is not None:
                values, start = (part.values, part.start) if isinstance(part, Slice) else (part.detach().flatten(), 0)
                inside = (places - start).clamp(0, len(values) - 1)
                row.copy_(values[inside].where(inside == places - start, 0))
        distributed.all_reduce(found)
        return found

    def _noting_gradients(self, sums: Tensor, step: Callable[[], StepResult]) -> StepResult:
        rows = dict(zip(self._places, sums, strict=True))

        def note(name: str, gradient: Tensor) -> None:
            rows[name] += gradient.flatten()[self._places[name]]

        def note_rows(tokens: Tensor, gradient: Tensor) -> None:
            name = f"{EMBEDDING}.weight"
            ids, columns = self._places[name] // gradient.shape[1], self._places[name] % gradient.shape[1]
            rows[name] += (gradient[:, columns] * (tokens[:, None] == ids)).sum(0) / self.train_module.loss_scale

        def watch_lookup(embedding: Embedding, *_: object) -> None:
            if embedding.lookups:
                tokens, looked_up = embedding.lookups[-1]
                looked_up.register_hook(partial(note_rows, tokens))

        hooks = [weight.register_hook(partial(note, name)) for name, weight in self.train_module.trained.items()]
        embeddings = [module for module in self.train_module.modules() if isinstance(module, Embedding)]
        hooks += [embedding.register_forward_hook(watch_lookup) for embedding in embeddings]
        try:
            return step()
        finally:
            for hook in hooks:
                hook.remove()

    def _require(self, is_wrong: Tensor, what: str) -> None:
        """All ranks raise, so that none waits for another."""
        distributed.all_reduce(is_wrong := is_wrong.int(), distributed.ReduceOp.MAX)
        if is_wrong.any():
            fault = what.format(list(self._places)[int(is_wrong.argmax())])
            advice = "Try another layout, such as cluster.zero=0, and test the GPUs and their network"
            raise PolymtError(f"the workers' arithmetic is wrong: {fault}. That step was not saved. {advice}.")

    def train(self, batches: Sequence[PackedBatch], lr: float) -> StepResult:
        if self._is_checked:
            return self._engine.train(batches, lr)
        before, sums = self._entries_of(self.local_shards()[1], self._averages), self._zeros()
        result = self._noting_gradients(sums, partial(self._engine.train, batches, lr))
        if not math.isfinite(result.grad_norm):
            return result
        self._is_checked, (weights, state) = True, self.local_shards()

        clipping = min((self._stage.clip_norm or math.inf) / (result.grad_norm + CLIP_EPSILON), 1)
        distributed.all_reduce(with_sizes := torch.stack([sums, sums.abs()]) * (clipping / self._cluster.data_ranks))
        expected, size = with_sizes
        given = (self._entries_of(state, self._averages) - self._decays * before) / (1 - self._decays)
        # The floor is for gradients that are only rounding errors, such as that of a key's bias.
        allowed = _TOLERANCE[self._cluster.communication] * (size + before.abs()).norm(dim=1) + 1e-6 * size.norm()
        self._require(~((given - expected).norm(dim=1) <= allowed), "the gradient of {} is not the mean of theirs")

        made, held = self._entries_of(weights, list(self._places)), self._zeros()
        for row, made_row, (name, places) in zip(held, made, self._places.items(), strict=True):
            weight = self.train_module.trained.get(name)  # a pipeline's stage lacks some, and ZeRO-3 keeps none whole
            if self._cluster.pipeline_stages > 1 and name.startswith(EMBEDDING):
                weight = None  # each part sums its copy's gradient in an order of its own
            row.copy_(made_row if weight is None or not weight.numel() else weight.detach().flatten()[places])
        is_same = (held == made) | (held == made.bfloat16())
        self._require(~is_same.all(1), "they have different values of {} after an update")
        return result
