"""A narrow Transformer's search on a CPU, where calling torch's operators would take as long as their arithmetic.

`kernels/blocks.c` runs a whole stack in one call, on its own copy of the weights. `blocks.py` is the reference.
A language model uses only its matmul, which is several times faster than torch's on few rows.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from polymt.core.ragged import Ragged
from polymt.data.text.pieces import EOS
from polymt.models.config import ModelConfig
from polymt.models.io.tensors import in_bf16_if_exact
from polymt.models.kernels import cpu
from polymt.models.kernels.options import REFERENCE
from polymt.models.kernels.search import SlotMapping
from polymt.models.layers.norms import LayerNorm
from polymt.models.layers.parts import Embedding, Linear
from polymt.models.transformer.blocks import Block

_WIDEST = 512  # beyond, the calls cost little, and the copy much
_ACTIVATIONS, _AS_IT_IS = ["gelu", "gelu_new", "relu", "swish"], 4  # as C numbers them
_ENCODED_AT_ONCE = 1024  # tokens, so that they stay in the cache


def suits_fusing(config: ModelConfig) -> bool:
    is_usual = not (config.gated or config.scale_output) and config.heads * config.head_width == config.width
    is_usual &= config.norm_type == "layernorm" and config.bias
    return config.suits_compiling and is_usual and config.decoder_layers > 0 and config.width <= _WIDEST


def _addresses(tensors: Sequence[Tensor]) -> Tensor:
    return torch.from_numpy(np.array([tensor.data_ptr() for tensor in tensors], np.int64))


class FusedCache:
    """A table of keys and values for each block, and what each row sees of it."""

    def __init__(self, tables: Sequence[Tensor], seen: SlotMapping) -> None:
        self._kept = tables, seen, (addresses := _addresses(tables))
        self.fields = _addresses([addresses, *seen])


class FusedLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        library, (self._outputs, inputs) = cpu.library(), weight.shape
        assert library
        spare = -self._outputs % (panel := library.panel_width())
        self._panels = functional.pad(in_bf16_if_exact(weight), (0, 0, 0, spare)).view(-1, panel, inputs).mT
        if is_bf16 := self._panels.dtype == torch.bfloat16:
            self._panels = self._panels.unflatten(2, (-1, 2, library.lanes())).mT
        self._panels = self._panels.contiguous()
        self._bias = functional.pad(torch.zeros(self._outputs) if bias is None else bias, (0, spare))
        self.fields = torch.tensor([self._panels.data_ptr(), self._bias.data_ptr(), inputs, self._outputs, is_bf16])

    @property
    def weight(self) -> Tensor:
        panels = self._panels.mT.flatten(2) if self._panels.dtype == torch.bfloat16 else self._panels
        return panels.mT.flatten(0, 1)[: self._outputs].float()

    def __call__(self, x: Tensor) -> Tensor:
        self.into(out := x.new_empty(x.shape[0], self._outputs), None, x)
        return out

    def best(self, x: Tensor, penalties: Tensor, count: int, normalise: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's best ids and their scores, as from `best_tokens` less the log-sum-exp; and the score of `</s>`."""
        rows = x.shape[0]
        ids, scores, endings = (
            torch.from_numpy(np.empty(*size)) for size in (((rows, count), np.int64), ((rows, count), "f"), (rows, "f"))
        )
        cpu.call(
            "best_outputs", self.fields, x.contiguous(), rows, penalties, count, normalise, EOS, scores, ids, endings
        )
        return ids, scores, endings

    def into(self, out: Tensor, rows: Tensor | None, x: Tensor) -> None:
        cpu.call("linear", self.fields, x.contiguous(), x.shape[0], out, rows, _AS_IT_IS)


class PanelLinear(nn.Module):
    """For search, in place of a `Linear`. It has the only copy of the weight."""

    def __init__(self, linear: Linear) -> None:
        super().__init__()
        self._fused, self.bias, self.kernel_options = FusedLinear(linear.weight, linear.bias), linear.bias, REFERENCE

    @property
    def weight(self) -> Tensor:
        return self._fused.weight

    def forward(self, x: Tensor) -> Tensor:
        return self._fused(x) if self.kernel_options.kernels else functional.linear(x, self.weight, self.bias)


def _fields_of_norm(norm: nn.Module) -> Tensor:
    return _addresses(list(norm.parameters())) if isinstance(norm, LayerNorm) else torch.zeros(2, dtype=torch.int64)


class FusedStack:
    def __init__(self, embedding: Embedding, stack: Any, config: ModelConfig) -> None:
        positions, blocks, final = stack.positions, stack.blocks, stack.final
        self._config, self._count = config, len(blocks)
        activation = _ACTIVATIONS.index(config.activation)
        self._settings = embedding.scale, config.heads, config.norm == "pre", config.norm_epsilon, activation
        self.keys_and_values: list[FusedLinear] = []  # of each block's cross-attention
        self._linears: list[FusedLinear] = []  # C has only their addresses
        ends = _addresses([embedding.weight, positions.table]), *map(_fields_of_norm, (positions.norm, final.norm))
        self._fields = torch.cat([*ends, *map(self._fields_of_block, blocks)])

    def _fields_of_block(self, block: Block) -> Tensor:
        attention, feed, cross = block.self_attention, block.feed_forward, block.cross_attention
        query, key_value = zip(
            *(operand.tensor_split([attention.inner]) for operand in attention.query_key_value.operands), strict=True
        )
        branches: list[Any] = [
            (attention.norm, query, attention.out.operands, key_value),
            (feed.norm, feed.up_proj.operands, feed.down_proj.operands),
        ]
        if cross:
            branches.append((cross.norm, cross.query.operands, cross.out.operands, cross.key_value.operands))
        fields = torch.zeros(3, 17, dtype=torch.int64)  # three branches, each a norm and up to three linear layers
        for branch, (norm, *layers) in zip(fields, branches, strict=False):
            linears = [FusedLinear(*operands) for operands in layers]
            self._linears += linears
            found = torch.cat([_fields_of_norm(norm), *(linear.fields for linear in linears)])
            branch[: len(found)] = found
        if cross:
            self.keys_and_values.append(self._linears[-1])
        return fields.flatten()

    def __call__(
        self, tokens: Tensor, positions: Tensor, past: FusedCache, new_slots: Tensor, source: FusedCache | None
    ) -> Tensor:
        """Those tokens' last vectors. All three indices are contiguous int64."""
        config, rows = self._config, tokens.shape[0]
        x = torch.from_numpy(np.empty((rows, config.width), np.float32))  # unlike torch, NumPy keeps Python's lock
        scratch = torch.from_numpy(
            np.empty((rows, 2 * config.width + max(config.width, config.feed_forward)), np.float32)
        )
        caches = past.fields, new_slots, source.fields if source else None
        cpu.call("run_stack", self._fields, self._count, tokens, positions, rows, *caches, *self._settings, x, scratch)
        return x

    def encode(self, sources: Ragged) -> Tensor:
        """Each token sees all of its own sentence."""
        firsts, parts = np.flatnonzero(np.diff(sources.starts // _ENCODED_AT_ONCE, prepend=-1)), []
        for first, stop in pairwise([*firsts.tolist(), len(sources)]):
            part = sources.slice(first, stop)
            part = Ragged(part.tokens, part.lengths.astype(np.int64))  # as C reads them
            slots = np.arange(len(part.tokens))
            seen = slots.astype(np.int32), part.starts.repeat(part.lengths), part.lengths.repeat(part.lengths)
            self_cache = FusedCache(
                [torch.empty(len(slots), 2 * self._config.width)] * self._count,
                SlotMapping(*map(torch.from_numpy, seen)),
            )
            tokens, positions, new_slots = map(torch.from_numpy, (part.tokens.astype(np.int64), part.positions, slots))
            parts.append(self(tokens, positions, self_cache, new_slots, None))
        return torch.cat(parts)
