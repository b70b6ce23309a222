"""The Transformer's blocks. Their branches take only tensors and tuples of them, so that each compiles whole."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.nn import functional

from polymt.model.dropout import Dropout, dropped, masks, one_mask_each
from polymt.model.inputs import Attention
from polymt.model.parts import Linear, norm_of
from polymt.model.positions import Distances
from polymt.model.shape import Shape

STORED_NAMES = {
    "self_attention.norm": "self_norm",
    "self_attention.query_key_value": "self_qkv",
    "self_attention.out": "self_out",
    "cross_attention.norm": "cross_norm",
    "cross_attention.query": "cross_q",
    "cross_attention.key_value": "cross_kv",
    "cross_attention.out": "cross_out",
    "self_attention.distances": "distances",
    "feed_forward.norm": "feed_norm",
    "feed_forward.widen": "feed_in",
    "feed_forward.narrow": "feed_out",
}
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_new": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "swish": functional.silu,
}


def _linear(shape: Shape, inputs: int, outputs: int) -> Linear:
    return Linear(inputs, outputs, bias=not shape.is_t5, lora=(shape.lora_rank, shape.lora_scale))


class _Branch(nn.Module):
    """Its result is added to the residual stream. The norm comes before it, or after that sum."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.norm, self.norm_comes_first = norm_of(shape), shape.norm == "pre"
        self.heads, self.head_width = shape.heads, shape.head_width
        self.inner = self.heads * self.head_width

    def input_from(self, x: Tensor) -> Tensor:
        return self.norm(x.float()) if self.norm_comes_first else x

    def added_to(self, x: Tensor, result: Tensor, dropout: Dropout | None) -> Tensor:
        total = x + dropped(result, *masks(dropout, 1, x))
        return (total if self.norm_comes_first else self.norm(total.float())).to(x.dtype)

    def in_heads(self, x: Tensor) -> Tensor:
        """[rows, parts * width] to [rows, parts, heads, head width]."""
        return x.view(x.shape[0], -1, self.heads, self.head_width)


class SelfAttention(_Branch):
    def __init__(self, shape: Shape, causal: bool) -> None:
        super().__init__(shape)
        self.query_key_value = _linear(shape, shape.width, 3 * self.inner)
        self.out = _linear(shape, self.inner, shape.width)
        self.distances = Distances(shape, causal) if shape.positions == "relative" else None

    def forward(self, x: Tensor, own: Attention, dropout: Dropout | None) -> Tensor:
        projected = self.in_heads(self.query_key_value(self.input_from(x)))
        attended = own.attend(projected, by_distance=None if self.distances is None else self.distances())
        return self.added_to(x, self.out(attended), dropout)


class CrossAttention(_Branch):
    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.query = _linear(shape, shape.width, self.inner)
        self.key_value = _linear(shape, shape.width, 2 * self.inner)
        self.out = _linear(shape, self.inner, shape.width)

    def keys_and_values(self, memory: Tensor) -> Tensor:
        return self.in_heads(self.key_value(memory))

    def forward(self, x: Tensor, memory: Tensor | None, cross: Attention, dropout: Dropout | None) -> Tensor:
        """In search there is no `memory`, because `cross` holds its keys and values."""
        queries = self.in_heads(self.query(self.input_from(x)))
        attended = cross.attend(queries, None if memory is None else self.keys_and_values(memory))
        return self.added_to(x, self.out(attended), dropout)


class FeedForward(_Branch):
    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.widen = _linear(shape, shape.width, shape.feed_forward * (1 + shape.gated))
        self.narrow = _linear(shape, shape.feed_forward, shape.width)
        self.activation, self.is_gated = _ACTIVATIONS[shape.activation], shape.gated

    def forward(self, x: Tensor, dropout: Dropout | None) -> Tensor:
        wide = self.widen(self.input_from(x))
        if self.is_gated:
            gate, values = wide.chunk(2, dim=1)
            return self.added_to(x, self.narrow(self.activation(gate) * values), dropout)
        return self.added_to(x, self.narrow(self.activation(wide)), dropout)


class EncoderBlock(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.self_attention = SelfAttention(shape, causal=False)
        self.feed_forward = FeedForward(shape)

    def forward(self, x: Tensor, own: Attention, dropout: Dropout | None = None) -> Tensor:
        first, second = one_mask_each(dropout, 2)
        x = self.self_attention(x, own, first)
        return self.feed_forward(x, second)


class DecoderBlock(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.self_attention = SelfAttention(shape, causal=True)
        self.cross_attention = CrossAttention(shape) if shape.encoder_layers else None
        self.feed_forward = FeedForward(shape)

    def forward(
        self, x: Tensor, own: Attention, memory: Tensor | None, cross: Attention | None, dropout: Dropout | None = None
    ) -> Tensor:
        first, second, third = one_mask_each(dropout, 3)
        x = self.self_attention(x, own, first)
        if self.cross_attention is None:
            return self.feed_forward(x, second)
        x = self.cross_attention(x, memory, cross, second)
        return self.feed_forward(x, third)
