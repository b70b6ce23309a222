"""LSTM encoder-decoders: without attention (Sutskever et al. 2014), with Bahdanau's (2015), or with Luong's (2015)."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from polymt.devices import upload
from polymt.model.dropout import Dropout, dropped, masks
from polymt.model.lstm.cells import Decoder, EncoderLayer, State
from polymt.model.seams import Flow, Layer, ModelStepper, Pass, Room
from polymt.model.shape import Shape
from polymt.model.stacks import embedding_layer
from polymt.model.stepping import Memory, StatefulStepper
from polymt.ragged import Ragged, ranges, starts_of

if TYPE_CHECKING:
    from polymt.model.network import Model


class _ByTime:
    """Packed rows in the order of time: all first tokens, then all second ones, with the longest sentences first."""

    def __init__(self, lengths: np.ndarray, device: torch.device, backwards: bool = False) -> None:
        self.sentences = np.argsort(-lengths, kind="stable")
        self.counts = (lengths[:, None] > np.arange(lengths.max())).sum(0)  # of the sentences at each time
        times, owners = (
            np.arange(len(self.counts)).repeat(self.counts),
            self.sentences[ranges(0 * self.counts, self.counts)],
        )
        self._rows = upload(starts_of(lengths)[owners] + (lengths[owners] - 1 - times if backwards else times), device)

    def ordered(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._rows)

    def restored(self, x: Tensor, like: Tensor) -> Tensor:
        return torch.zeros_like(like).index_copy(0, self._rows, x)


def _encode(is_first: bool, layer: EncoderLayer, flow: Flow, run: Pass, dropout: Dropout | None) -> Flow:
    x, (mask,) = flow.hidden, masks(dropout, 1, flow.hidden)
    by_time = _ByTime(run.inputs.lengths["source"], x.device, backwards=not layer.bidirectional)
    states = layer(by_time.ordered(dropped(x, mask)), by_time.counts.tolist())
    return Flow(by_time.restored(states, x) + (0 if is_first else x))


def _decode(decoder: Decoder, flow: Flow, run: Pass, dropout: Dropout | None) -> Flow:
    x, (before, after) = flow.hidden, masks(dropout, 2, flow.hidden)
    by_time = _ByTime(run.inputs.lengths["target"], x.device)
    memory = None if flow.memory is None else Memory.of(flow.memory, run.inputs.lengths["source"], by_time.sentences)
    outputs = decoder(by_time.ordered(dropped(x, before)), by_time.counts.tolist(), memory)
    return Flow(dropped(by_time.restored(outputs, x), after), flow.memory)


class _Stepper(StatefulStepper):
    def __init__(self, model: "Model", room: Room, predict: Callable[[Tensor], Tensor]) -> None:
        super().__init__(model, room, predict, (2 * model.shape.decoder_layers + 1, model.shape.width))
        decoder = model.get_submodule("decoder_0")
        assert isinstance(decoder, Decoder)
        self._decoder = decoder

    def read(self, sources: Ragged, openings: Ragged) -> None:
        super().read(sources, openings)
        self._keys = self._decoder.keys_of(self.memory)

    def step(self, tokens: Tensor, positions: Tensor, sentences: Tensor) -> Tensor:
        *parts, output = self.states[: len(tokens)].unbind(1)
        state, weights = self._decoder.advance(
            self._decoder.from_token(self.embedded(tokens, positions, sentences)),
            State(parts[: len(parts) // 2], parts[len(parts) // 2 :], output),
            self.memory and self.memory.take(sentences),
            None if self._keys is None else self._keys[sentences],
        )
        self.states[: len(tokens)] = torch.stack([*state.queries, *state.cells, state.output], dim=1)
        if self.watcher is not None and weights is not None:
            self.watcher.append(weights)
        return state.output


class Lstm:
    def layers(self, shape: Shape) -> list[Layer]:
        """The decoder is one layer, since each step feeds its top into its bottom."""
        width, depth = shape.width, shape.decoder_layers
        recurrent = partial(Layer, drops_out=True, is_block=True)
        encoder = [
            recurrent(
                f"encoder_{number}",
                partial(EncoderLayer, shape),
                partial(_encode, number == 0),
                "encoder",
                cost=(8 if shape.attention == "none" else 6) * width**2,
                kept_floats=12 * width,
            )
            for number in range(shape.encoder_layers)
        ]
        cost = (8 * depth + (6 if encoder else 1)) * width**2
        decoder = recurrent(
            "decoder_0", partial(Decoder, shape), _decode, "decoder", cost=cost, kept_floats=(12 * depth + 8) * width
        )
        return [embedding_layer(shape, "encoder"), *encoder] * bool(encoder) + [
            embedding_layer(shape, "decoder"),
            decoder,
        ] * bool(depth)

    def start(self, model: "Model", room: Room, predict: Callable[[Tensor], Tensor]) -> ModelStepper:
        return _Stepper(model, room, predict)

    def cache_numbers(self, shape: Shape) -> int:
        return 2 * shape.width
