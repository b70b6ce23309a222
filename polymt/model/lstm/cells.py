"""The LSTM's encoder layers, and one step of its decoder."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from polymt.kernels.matmul import linear
from polymt.model.parts import Linear, normal
from polymt.model.shape import Shape
from polymt.model.stepping import Memory


class EncoderLayer(nn.LSTM):
    """With attention it reads both ways, with half the width for each."""

    def __init__(self, shape: Shape) -> None:
        both_ways = shape.attention != "none"
        super().__init__(shape.width, shape.width // (1 + both_ways), bidirectional=both_ways)

    def initial(self, name: str, size: torch.Size, seed: int) -> Tensor:
        if name.startswith("weight"):
            return normal(size, size[1] ** -0.5, seed)
        is_forget_gate = torch.arange(size[0]) // self.hidden_size == 1
        return 0.5 * is_forget_gate  # there are two biases

    def forward(self, x: Tensor, counts: list[int]) -> Tensor:  # type: ignore[override]
        """`x` is in the order of time, and `counts` has the number of sentences at each."""
        return super().forward(PackedSequence(x, torch.tensor(counts)))[0].data


def cell_step(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """The LSTM's output, and its new cell. The 1 makes it remember at first."""
    take_in, keep, candidate, give_out = gates.float().chunk(4, dim=1)
    cell = torch.sigmoid(keep + 1) * cell + torch.sigmoid(take_in) * torch.tanh(candidate)
    return torch.sigmoid(give_out) * torch.tanh(cell), cell


class State(NamedTuple):
    """Each is [sentences, width]."""

    queries: list[Tensor]  # q: each layer's output
    cells: list[Tensor]
    output: Tensor  # h, from which the logits are made

    def first(self, count: int) -> "State":
        return State([q[:count] for q in self.queries], [cell[:count] for cell in self.cells], self.output[:count])


class Decoder(nn.Module):
    """With y the last token, and z what is seen of the source, every kind ends with h(t) = tanh(W[z; q(t)]).

    luong:    q(t) = LSTM(q(t-1), [E(y); h(t-1)]), and then z = Attention(q(t)), by dot products
    bahdanau: z = Attention(q(t-1)), by a small network, and then q(t) = LSTM(q(t-1), [E(y); z])
    none:     as bahdanau, but z is always the encoder's last state

    The weights that every step uses are its own, and not submodules'. ZeRO-3 gathers a module's weights at each call,
    and ranks take different numbers of steps.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width, has_source = shape.width, bool(shape.encoder_layers)
        self.kind = shape.attention if has_source else "language model"
        self.from_token = Linear(width, 4 * width)  # apart from the rest, so that training does all tokens at once
        self.depth, first_inputs = shape.decoder_layers, (1 + has_source) * width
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

    def keys_of(self, memory: Memory | None) -> Tensor | None:
        """They are the same at every step."""
        if memory is None or self.kind != "bahdanau":
            return None
        return self.key(memory.states.flatten(0, 1)).view_as(memory.states).float()

    def _recur(self, from_token: Tensor, fed: list[Tensor], state: State) -> tuple[list[Tensor], list[Tensor], Tensor]:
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
        self, from_token: Tensor, state: State, memory: Memory | None, keys: Tensor | None
    ) -> tuple[State, Tensor | None]:
        """The next state, and the weights on the source."""
        if memory is None:
            queries, cells, query = self._recur(from_token, [], state)
            return State(queries, cells, torch.tanh(linear(query, self.combine))), None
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
        return State(queries, cells, output), weights.expand(len(output), -1)

    def forward(self, x: Tensor, counts: list[int], memory: Memory | None) -> Tensor:
        """In training. `x` is in the order of time, and `counts` has the number of sentences at each."""
        keys, zeros, outputs = self.keys_of(memory), x.new_zeros(counts[0], x.shape[1]), []
        state = State([zeros] * self.depth, [zeros] * self.depth, zeros)
        for from_token in self.from_token(x).split(counts):
            if (count := len(from_token)) < len(state.output):  # some sentences have ended
                state, memory = state.first(count), memory and memory.take(slice(count))
                keys = None if keys is None else keys[:count]
            state, _ = self.advance(from_token, state, memory, keys)
            outputs.append(state.output)
        return torch.cat(outputs)
