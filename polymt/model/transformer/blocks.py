"""The Transformer's blocks. They take only tensors and tuples of them, so that each compiles whole."""

from torch import Tensor, nn
from torch.nn import functional

from polymt.model.dropout import Dropout, dropped, masks
from polymt.model.inputs import Attention
from polymt.model.parts import Linear, Norm
from polymt.model.shape import Shape

STORED_NAMES = {
    "self_attention.norm": "self_norm",
    "self_attention.query_key_value": "self_qkv",
    "self_attention.out": "self_out",
    "cross_attention.norm": "cross_norm",
    "cross_attention.query": "cross_q",
    "cross_attention.key_value": "cross_kv",
    "cross_attention.out": "cross_out",
    "feed_forward.norm": "feed_norm",
    "feed_forward.widen": "feed_in",
    "feed_forward.narrow": "feed_out",
}


class _Branch(nn.Module):
    """Its result is added to the residual stream. The norm comes before it, or after that sum."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.norm, self.norm_comes_first = Norm(shape.width), shape.norm == "pre"
        self.heads, self.head_width = shape.heads, shape.width // shape.heads

    def input_from(self, x: Tensor) -> Tensor:
        return self.norm(x) if self.norm_comes_first else x

    def added_to(self, x: Tensor, result: Tensor, mask: Tensor | None) -> Tensor:
        x = x + dropped(result, mask)
        return x if self.norm_comes_first else self.norm(x)

    def in_heads(self, x: Tensor) -> Tensor:
        """[rows, parts * width] to [rows, parts, heads, head width]."""
        return x.view(x.shape[0], -1, self.heads, self.head_width)


class SelfAttention(_Branch):
    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.query_key_value = Linear(shape.width, 3 * shape.width)
        self.out = Linear(shape.width, shape.width)

    def forward(self, x: Tensor, own: Attention, mask: Tensor | None) -> Tensor:
        projected = self.in_heads(self.query_key_value(self.input_from(x)))
        return self.added_to(x, self.out(own.attend(projected)), mask)


class CrossAttention(_Branch):
    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.query = Linear(shape.width, shape.width)
        self.key_value = Linear(shape.width, 2 * shape.width)
        self.out = Linear(shape.width, shape.width)

    def keys_and_values(self, memory: Tensor) -> Tensor:
        return self.in_heads(self.key_value(memory))

    def forward(self, x: Tensor, memory: Tensor | None, cross: Attention, mask: Tensor | None) -> Tensor:
        """In search there is no `memory`, because `cross` holds its keys and values."""
        queries = self.in_heads(self.query(self.input_from(x)))
        attended = cross.attend(queries, None if memory is None else self.keys_and_values(memory))
        return self.added_to(x, self.out(attended), mask)


class FeedForward(_Branch):
    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.widen = Linear(shape.width, shape.feed_forward)
        self.narrow = Linear(shape.feed_forward, shape.width)
        self.activation = functional.gelu if shape.activation == "gelu" else functional.relu

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return self.added_to(x, self.narrow(self.activation(self.widen(self.input_from(x)))), mask)


class EncoderBlock(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.self_attention = SelfAttention(shape)
        self.feed_forward = FeedForward(shape)

    def forward(self, x: Tensor, own: Attention, dropout: Dropout | None = None) -> Tensor:
        first, second = masks(dropout, 2, x)
        x = self.self_attention(x, own, first)
        return self.feed_forward(x, second)


class DecoderBlock(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.self_attention = SelfAttention(shape)
        self.cross_attention = CrossAttention(shape) if shape.encoder_layers else None
        self.feed_forward = FeedForward(shape)

    def forward(
        self, x: Tensor, own: Attention, memory: Tensor | None, cross: Attention | None, dropout: Dropout | None = None
    ) -> Tensor:
        first, second, third = masks(dropout, 3, x)
        x = self.self_attention(x, own, first)
        if self.cross_attention is None:
            return self.feed_forward(x, second)
        x = self.cross_attention(x, memory, cross, second)
        return self.feed_forward(x, third)


class FinalNorm(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.norm = Norm(shape.width) if shape.norm == "pre" else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x)
