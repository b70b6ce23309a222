"""Attention over packed tokens: the choice among implementations, the reference one, and a sliding window."""

from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from polymt.core.devices import upload
from polymt.core.ragged import starts_of
from polymt.models.batch import ROW_MULTIPLE, PackedBatch, SharedPrefixes, Tokens
from polymt.models.config import ModelConfig
from polymt.models.kernels.attention import LONG_ON_GPU, LONGEST_ON_CPU, PackedAttention, Sequences
from polymt.models.kernels.options import KernelOptions
from polymt.models.kernels.search import at_distances, dot_product_attention

_GROUP_GROWTH = 1.3  # a length group's longest sequence over its shortest
_MIN_GROUP_LENGTH = 16  # one vector register: softmax is several times slower on shorter rows
_MIN_GROUP_TOKENS = 256  # below this, one more kernel call costs more than the padding it saves

_SMALLEST_BLOCK = 16


class Attention(Protocol):
    """It knows which keys each query sees: packed tokens in training, and the KV cache in search."""

    def attend(
        self, queries: Tensor, keys_and_values: Tensor | None = None, position_bias: Tensor | None = None
    ) -> Tensor:
        """Both are [rows, parts, heads, head width], and the result is [rows, width].

        In self-attention `queries` has three parts: the query, the key and the value. A language model gives the last
        two apart, since they may have fewer heads. `position_bias` is added to the scores. The kernels cannot do that.
        """


class BlockInputs(NamedTuple):
    """What a block needs beside its tokens' hidden states."""

    self_attention: Attention
    cross_attention: Attention | None = None
    memory: Tensor | None = None  # the encoder's output. In search, `cross_attention` holds its keys and values
    batch: PackedBatch | None = None  # in training, for blocks that find a token's neighbours themselves
    positions: Tensor | None = None  # of each row, if they are rotary
    full_attention: Attention | None = None  # for the blocks that `self_attention`'s window is not for


def _group_bounds(sizes: np.ndarray) -> list[int]:
    bounds, shortest, tokens = [0], int(sizes[0]), 0
    for index, size in enumerate(sizes.tolist()):
        if not shortest <= size <= max(shortest * _GROUP_GROWTH, _MIN_GROUP_LENGTH) and tokens >= _MIN_GROUP_TOKENS:
            bounds.append(index)
            shortest, tokens = size, 0
        tokens += size
    return [*bounds, len(sizes)]


class LengthGroups:
    """Runs of sequences of similar `sizes`, each run padded to its longest.

    A slot is one head's vector at one position. Slots lie by group, sequence, head and position, so that one gather
    gives every group's operands without a further copy. Padding slots copy a padding row, and padding rows come back
    from one spare slot at the end.
    """

    def __init__(self, lengths: np.ndarray, sizes: np.ndarray, rows: int, heads: int, device: torch.device) -> None:
        self._rows, self._heads, self._device = rows, heads, device
        starts, runs = starts_of(lengths), []
        self.key_masks: list[Tensor] = []  # bool [sequences, 1, 1, length] for each group
        for a, b in pairwise(_group_bounds(sizes)):
            places = np.arange(lengths[a:b].max(initial=_MIN_GROUP_LENGTH))
            filled = places < lengths[a:b, None]
            own_rows = np.where(filled, starts[a:b, None] + places, rows - 1)
            runs.append((own_rows[:, None] * heads + np.arange(heads)[:, None]).ravel())
            self.key_masks.append(upload(filled[:, None, None], device))
        self._vector_of_slot = np.concatenate([*runs, [rows * heads - 1]])
        self._slot_of_vector = np.empty(rows * heads, np.int64)
        self._slot_of_vector[self._vector_of_slot] = np.arange(len(self._vector_of_slot))
        self._slot_of_vector[lengths.sum() * heads :] = len(self._vector_of_slot) - 1
        self._indices: dict[int, tuple[Tensor, Tensor]] = {}

    def indices(self, parts: int) -> tuple[Tensor, Tensor]:
        """The gather from [rows, parts, heads] to [parts, slots], and the one back."""
        if parts not in self._indices:
            part, (row, head) = np.arange(parts)[:, None], np.divmod(self._vector_of_slot, self._heads)
            there = (row * parts + part) * self._heads + head
            back = self._slot_of_vector.reshape(self._rows, 1, -1) + part * len(row)
            self._indices[parts] = upload(there.ravel(), self._device), upload(back.ravel(), self._device)
        return self._indices[parts]

    def rectangles(self, slots: Tensor) -> list[Tensor]:
        """[slots, head width] to a view of [sequences, heads, length, head width] for each group."""
        *runs, _spare = slots.split([*(mask.numel() * self._heads for mask in self.key_masks), 1])
        return [run.unflatten(0, (len(mask), self._heads, -1)) for run, mask in zip(runs, self.key_masks, strict=True)]


class _Rearrange(torch.autograd.Function):
    """A gather whose backward pass is a gather too, not a slow scatter.

    That is exact because only padding rows and padding slots are repeated or left out, and their gradient is zero.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, ctx.inverse), None, None


def _rectangles(x: Tensor, groups: LengthGroups) -> list[list[Tensor]]:
    """[rows, parts, heads, head width] to each part's rectangles."""
    slots = _Rearrange.apply(x.flatten(0, 2), *groups.indices(x.shape[1])).unflatten(0, (x.shape[1], -1))
    return [groups.rectangles(part) for part in slots.unbind()]


class GroupedAttention(NamedTuple):
    """By torch's own kernel, which needs rectangles. It is the reference for `kernels/attention.py`."""

    queries: LengthGroups
    keys: LengthGroups
    causal: bool = False
    cap: float = 0.0  # of causal self-attention's scores

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, position_bias: Tensor | None) -> Tensor:
        if self.cap:
            return dot_product_attention(query, key, value, mask.new_ones([mask.shape[-1]] * 2).tril(), self.cap)
        masking = self._masking(mask, position_bias, query.dtype)
        return functional.scaled_dot_product_attention(query, key, value, **masking)

    def _masking(self, mask: Tensor, position_bias: Tensor | None, dtype: torch.dtype) -> dict[str, Any]:
        if position_bias is None:
            return {"is_causal": True} if self.causal else {"attn_mask": mask}
        places = torch.arange(mask.shape[-1], device=mask.device)
        distances = places - places[:, None]  # [queries, keys]
        terms = at_distances(position_bias, distances).permute(2, 0, 1)[None].to(dtype)
        return {
            "attn_mask": terms.masked_fill(distances > 0, -torch.inf) if self.causal else terms.where(mask, -torch.inf)
        }

    def attend(
        self, queries: Tensor, keys_and_values: Tensor | None = None, position_bias: Tensor | None = None
    ) -> Tensor:
        dtype = torch.float32 if queries.is_cpu else queries.dtype  # half precision is several times slower there
        parts = _rectangles(queries.to(dtype), self.queries)
        if keys_and_values is not None:
            parts += _rectangles(keys_and_values.to(dtype), self.keys)
        outputs = [
            self._attend(query, key, value, mask, position_bias)
            for query, key, value, mask in zip(*parts, self.keys.key_masks, strict=True)
        ]
        slots = [output.flatten(0, 2) for output in outputs]
        there, back = self.queries.indices(1)
        with_spare = torch.cat([*slots, torch.zeros_like(slots[0][:1])])
        return _Rearrange.apply(with_spare, back, there).view(len(queries), -1)


class WindowedAttention(NamedTuple):
    """Sliding-window self-attention, whose cost grows linearly with the length of a text.

    The packed rows are cut into blocks as long as the window. A block's queries need only it and its neighbours.
    """

    sequence_ids: Tensor  # [rows], each one's sequence
    window: int
    causal: bool
    cap: float = 0.0

    def attend(
        self, queries: Tensor, keys_and_values: Tensor | None = None, position_bias: Tensor | None = None
    ) -> Tensor:
        assert keys_and_values is None and position_bias is None
        rows, block = len(queries), max(self.window, _SMALLEST_BLOCK)
        spare, after = -rows % block, 0 if self.causal else block

        def in_blocks(x: Tensor, before: int, after: int, padding: int = 0) -> Tensor:
            """[rows, ...] to [blocks, ..., a block's rows, with so many before and after them]."""
            padded = functional.pad(x, (*[0, 0] * (x.dim() - 1), before, spare + after), value=padding)
            return padded.unfold(0, before + block + after, block)

        query, key, value = (queries.float() if queries.is_cpu else queries).unbind(1)
        places = torch.arange(-block, block + after, device=queries.device)
        distances = places[block : 2 * block, None] - places  # [queries, keys]
        is_near = (distances <= self.window) & (distances >= (0 if self.causal else -self.window))
        is_own = (
            in_blocks(self.sequence_ids, 0, 0, -1)[:, :, None]
            == in_blocks(self.sequence_ids, block, after, -1)[:, None]
        )
        attended = dot_product_attention(
            in_blocks(query, 0, 0).mT,
            in_blocks(key, block, after).mT,
            in_blocks(value, block, after).mT,
            (is_near & is_own)[:, None],
            self.cap,
        )
        return attended.transpose(1, 2).flatten(0, 1).flatten(1)[:rows]


class PromptAttention(NamedTuple):
    """A language model's self-attention. `inner` needs whole sequences, and a key and a value for each head."""

    inner: Attention
    shared: SharedPrefixes[Tensor] | None

    def attend(
        self, queries: Tensor, keys_and_values: Tensor | None = None, position_bias: Tensor | None = None
    ) -> Tensor:
        assert keys_and_values is not None
        group = queries.shape[2] // keys_and_values.shape[2]
        for_each_head = keys_and_values[:, :, :, None].expand(-1, -1, -1, group, -1).flatten(2, 3)
        parts = torch.cat([queries, for_each_head], dim=1)
        if self.shared is None:
            return self.inner.attend(parts)
        # Unlike that of indexing, an embedding's gradient is summed in the same order every time.
        whole = functional.embedding(self.shared.rows, parts.flatten(1)).unflatten(1, parts.shape[1:])
        return functional.embedding(self.shared.tokens, self.inner.attend(whole))


class AttentionPlan:
    """One batch's three kinds of attention, each by the implementation that suits the batch and the device."""

    def __init__(self, batch: PackedBatch, config: ModelConfig, options: KernelOptions) -> None:
        self._batch, self._config, self._device = batch, config, batch.source.ids.device
        self._lengths = {"source": batch.source_lengths, "target": batch.target_lengths}
        self._sizes = np.maximum(batch.source_lengths, batch.target_lengths)
        self._groups: dict[str, LengthGroups] = {}
        is_long_on_cpu = self._device.type == "cpu" and self._sizes.max() > LONGEST_ON_CPU
        self._uses_kernel = options.kernels and (not is_long_on_cpu or options.compiled or options.graphs)
        # A graph would keep the first batch's lengths, which flash attention takes from the host.
        self._uses_varlen = options.varlen and not options.graphs and (not options.kernels or self._are_long())

    def _are_long(self) -> bool:
        """Whether the average token lies in a long sequence."""
        return bool(np.average(self._sizes, weights=self._sizes) > LONG_ON_GPU)

    def _tokens(self, side: str) -> Tokens[Tensor]:
        return self._batch.source if side == "source" else self._batch.target

    def _length_groups(self, side: str) -> LengthGroups:
        if side not in self._groups:
            rows = len(self._tokens(side).ids)
            self._groups[side] = LengthGroups(self._lengths[side], self._sizes, rows, self._config.heads, self._device)
        return self._groups[side]

    def _sequences(self, side: str) -> Sequences:
        sequences = Sequences(self._tokens(side).cu_seqlens, self._tokens(side).sequence_ids)
        return sequences.for_varlen(len(self._sizes)) if self._uses_varlen else sequences

    def _attention(self, queries: str, keys: str, causal: bool = False, has_window: bool = True) -> Attention:
        window, cap, is_self = has_window and self._config.window, self._config.attention_cap, queries == keys
        if window and is_self and window < self._lengths[queries].max() - 1:
            return WindowedAttention(self._tokens(queries).sequence_ids, window, causal, cap)
        if not (self._uses_kernel or self._uses_varlen) or (self._config.has_position_bias and is_self) or cap:
            return GroupedAttention(self._length_groups(queries), self._length_groups(keys), causal, cap)
        longest = torch.zeros(2, dtype=torch.int64, device="cpu")
        if self._uses_varlen:  # the padding, which is one more sequence, has at most ROW_MULTIPLE rows
            lengths = [self._lengths[side].max(initial=ROW_MULTIPLE) for side in (queries, keys)]
            longest = torch.tensor(lengths, device="cpu")
        of_queries = self._sequences(queries)
        of_keys = of_queries if is_self else self._sequences(keys)
        return PackedAttention(of_queries, of_keys, causal, longest)

    @cached_property
    def for_encoder(self) -> BlockInputs:
        return BlockInputs(self._attention("source", "source"), batch=self._batch)

    @cached_property
    def for_decoder(self) -> BlockInputs:
        if self._config.is_prompted:
            sliding, full = (
                PromptAttention(self._attention("target", "target", True, has_window), self._batch.shared)
                for has_window in (True, False)
            )
            positions = self._batch.decoder_rows.positions
            return BlockInputs(sliding, batch=self._batch, positions=positions, full_attention=full)
        cross = self._attention("target", "source") if self._config.encoder_layers else None
        return BlockInputs(self._attention("target", "target", causal=True), cross, batch=self._batch)
