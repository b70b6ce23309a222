"""LSTM encoder-decoders: without attention (Sutskever et al. 2014), with Bahdanau's (2015), or with Luong's (2015)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from polymt.core.devices import upload
from polymt.core.ragged import Ragged, ranges, starts_of
from polymt.models.base import CacheCapacity, LayerCost, ModelDecoder, StackName
from polymt.models.config import ModelConfig
from polymt.models.kernels.matmul import linear
from polymt.models.layers.attention import BlockInputs
from polymt.models.layers.dropout import Dropout, dropped, masks
from polymt.models.layers.parts import Linear, normal
from polymt.models.model import Architecture, Model
from polymt.models.stateful import PaddedMemory, StatefulDecoder


class _ByTime:
    """Packed rows in the order of time: all first tokens, then all second ones, with the longest sentences first."""

    def __init__(self, lengths: np.ndarray, device: torch.device, backwards: bool = False) -> None:
        self.sentences = np.argsort(-lengths, kind="stable")
        self.counts = (lengths[:, None] > np.arange(lengths.max())).sum(0)  # of the sentences at each time
        times = np.arange(len(self.counts)).repeat(self.counts)
        sequence_ids = self.sentences[ranges(0 * self.counts, self.counts)]
        self._rows = upload(
            starts_of(lengths)[sequence_ids] + (lengths[sequence_ids] - 1 - times if backwards else times), device
        )

    def ordered(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._rows)

    def restored(self, x: Tensor, like: Tensor) -> Tensor:
        return torch.zeros_like(like).index_copy(0, self._rows, x)


class EncoderLayer(nn.LSTM):
    """With attention it reads both ways, with half the width for each."""

    def __init__(self, config: ModelConfig, has_residual: bool) -> None:
        both_ways = config.attention != "none"
        super().__init__(config.width, config.width // (1 + both_ways), bidirectional=both_ways)
        self.has_residual = has_residual
        self.cost = LayerCost((6 if both_ways else 8) * config.width**2, kept_floats=12 * config.width)

    def initial(self, name: str, size: torch.Size, seed: int) -> Tensor:
        if name.startswith("weight"):
            return normal(size, size[1] ** -0.5, seed)
        is_forget_gate = torch.arange(size[0]) // self.hidden_size == 1
        return 0.5 * is_forget_gate  # there are two biases

    def forward(self, x: Tensor, inputs: BlockInputs, dropout: Dropout | None) -> Tensor:  # type: ignore[override]
        assert inputs.batch
        by_time = _ByTime(inputs.batch.source_lengths, x.device, backwards=not self.bidirectional)
        ordered = by_time.ordered(dropped(x, *masks(dropout, 1, x)))
        states = by_time.restored(super().forward(PackedSequence(ordered, torch.tensor(by_time.counts)))[0].data, x)
        return states + x if self.has_residual else states


def cell_step(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """The LSTM's output, and its new cell. The 1 makes it remember at first."""
    take_in, keep, candidate, give_out = gates.float().chunk(4, dim=1)
    cell = torch.sigmoid(keep + 1) * cell + torch.sigmoid(take_in) * torch.tanh(candidate)
    return torch.sigmoid(give_out) * torch.tanh(cell), cell


class LstmState(NamedTuple):
    """Each is [sentences, width]."""

    queries: list[Tensor]  # q: each layer's output
    cells: list[Tensor]
    output: Tensor  # h, from which the logits are made

    def first(self, count: int) -> "LstmState":
        return LstmState([q[:count] for q in self.queries], [cell[:count] for cell in self.cells], self.output[:count])


class DecoderBlock(nn.Module):
    """With y the last token, and z what is seen of the source, every kind ends with h(t) = tanh(W[z; q(t)]).

    luong:    q(t) = LSTM(q(t-1), [E(y); h(t-1)]), and then z = Attention(q(t)), by dot products
    bahdanau: z = Attention(q(t-1)), by a small network, and then q(t) = LSTM(q(t-1), [E(y); z])
    none:     as bahdanau, but z is always the encoder's last state

    The weights that every step uses are its own, and not submodules'. ZeRO-3 gathers a module's weights at each call,
    and ranks take different numbers of steps.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, has_source = config.width, bool(config.encoder_layers)
        self.kind = config.attention if has_source else "language model"
        self.from_token = Linear(width, 4 * width)  # apart from the rest, so that training does all tokens at once
        self.depth, first_inputs = config.decoder_layers, (1 + has_source) * width
        self.cost = LayerCost((8 * self.depth + (6 if has_source else 1)) * width**2, (12 * self.depth + 8) * width)
        self.gates_0 = nn.Parameter(torch.empty(4 * width, first_inputs))
        for number in range(1, self.depth):
            self.register_parameter(f"gates_{number}", nn.Parameter(torch.empty(4 * width, 2 * width)))
            self.register_parameter(f"bias_{number}", nn.Parameter(torch.empty(4 * width)))
        self.combine = nn.Parameter(torch.empty(width, first_inputs))
        if self.kind == "bahdanau":
            self.key, self.query = Linear(width, width), nn.Parameter(torch.empty(width, width))
            self.importance = nn.Parameter(torch.empty(width))

    def initial(self, name: str, size: torch.Size, seed: int) -> Tensor:
        if name.startswith("bias"):
            return torch.zeros(size)
        return normal(size, (2 if name == "importance" else 0.5) * size[-1] ** -0.5, seed)

    def keys_of(self, memory: PaddedMemory | None) -> Tensor | None:
        """They are the same at every step."""
        if memory is None or self.kind != "bahdanau":
            return None
        return self.key(memory.states.flatten(0, 1)).view_as(memory.states).float()

    def _recur(
        self, from_token: Tensor, fed: list[Tensor], state: LstmState
    ) -> tuple[list[Tensor], list[Tensor], Tensor]:
        """Each layer's output and cell, and the sum of those outputs, which keeps a deep stack trainable."""
        queries, cells, below = [], [], None
        for number, (query, cell) in enumerate(zip(state.queries, state.cells, strict=True)):
            if below is None:
                gates = from_token + linear(torch.cat([*fed, query], dim=1), self.gates_0)
            else:
                weight, bias = (getattr(self, f"{name}_{number}") for name in ("gates", "bias"))
                gates = linear(torch.cat([below, query], dim=1), weight, bias)
            query, cell = cell_step(gates, cell)
            below = query if below is None else below + query
            queries.append(query)
            cells.append(cell)
        assert below is not None
        return queries, cells, below

    def advance(
        self, from_token: Tensor, state: LstmState, memory: PaddedMemory | None, keys: Tensor | None
    ) -> tuple[LstmState, Tensor | None]:
        """The next state, and the weights on the source."""
        if memory is None:
            queries, cells, query = self._recur(from_token, [], state)
            return LstmState(queries, cells, torch.tanh(linear(query, self.combine))), None
        if self.kind == "luong":
            queries, cells, query = self._recur(from_token, [state.output], state)
            seen, weights = memory.attend(memory.dot_products(query))
        else:
            if keys is None:  # the source was read from right to left, so the last state is at its first token
                seen, weights = memory.states[:, 0], torch.eye(1, memory.states.shape[1], device=from_token.device)
            else:
                seen, weights = memory.attend(
                    torch.tanh(keys + linear(torch.stack(state.queries).sum(0), self.query)[:, None]) @ self.importance
                )
            queries, cells, query = self._recur(from_token, [seen], state)
        output = torch.tanh(linear(torch.cat([seen, query], dim=1), self.combine))
        return LstmState(queries, cells, output), weights.expand(len(output), -1)

    def forward(self, x: Tensor, inputs: BlockInputs, dropout: Dropout | None) -> Tensor:
        assert inputs.batch
        (before, after), by_time = masks(dropout, 2, x), _ByTime(inputs.batch.target_lengths, x.device)
        memory = None
        if inputs.memory is not None:
            memory = PaddedMemory.of(inputs.memory, inputs.batch.source_lengths, by_time.sentences)
        outputs = self._unroll(by_time.ordered(dropped(x, before)), by_time.counts.tolist(), memory)
        return dropped(by_time.restored(outputs, x), after)

    def _unroll(self, x: Tensor, counts: list[int], memory: PaddedMemory | None) -> Tensor:
        """`x` is in the order of time, and `counts` has the number of sentences at each."""
        keys, zeros, outputs = self.keys_of(memory), x.new_zeros(counts[0], x.shape[1]), []
        state = LstmState([zeros] * self.depth, [zeros] * self.depth, zeros)
        for from_token in self.from_token(x).split(counts):
            if (count := len(from_token)) < len(state.output):  # some sentences have ended
                state, memory = state.first(count), memory and memory.take(slice(count))
                keys = None if keys is None else keys[:count]
            state, _ = self.advance(from_token, state, memory, keys)
            outputs.append(state.output)
        return torch.cat(outputs)


class _LstmDecoder(StatefulDecoder):
    def __init__(self, model: Model, capacity: CacheCapacity, predict: Callable[[Tensor], Tensor]) -> None:
        super().__init__(model, capacity, predict, (2 * model.config.decoder_layers + 1, model.config.width))
        decoder = model.decoder.blocks[0]
        assert isinstance(decoder, DecoderBlock)
        self._decoder = decoder

    def read(self, sources: Ragged, prefixes: Ragged) -> None:
        super().read(sources, prefixes)
        self._keys = self._decoder.keys_of(self.memory)

    def step(self, tokens: Tensor, positions: Tensor, sentences: Tensor) -> Tensor:
        *parts, output = self.states[: len(tokens)].unbind(1)
        state, weights = self._decoder.advance(
            self._decoder.from_token(self.embedded(tokens, positions, sentences)),
            LstmState(parts[: len(parts) // 2], parts[len(parts) // 2 :], output),
            self.memory and self.memory.take(sentences),
            None if self._keys is None else self._keys[sentences],
        )
        self.states[: len(tokens)] = torch.stack([*state.queries, *state.cells, state.output], dim=1)
        if self.watcher is not None and weights is not None:
            self.watcher.append(weights)
        return state.output


class Lstm(Architecture):
    has_positions_and_final_norm = False

    def blocks(self, stack: StackName) -> list[nn.Module]:
        """The decoder is one block, since each step feeds its top into its bottom."""
        if stack == "encoder":
            return [EncoderLayer(self.config, has_residual=number > 0) for number in range(self.depth(stack))]
        return [DecoderBlock(self.config)] if self.depth(stack) else []

    def incremental_decoder(
        self, model: Model, capacity: CacheCapacity, predict: Callable[[Tensor], Tensor]
    ) -> ModelDecoder:
        return _LstmDecoder(model, capacity, predict)
