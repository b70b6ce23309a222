"""The Transformer's block, and its residual branches. A branch takes only tensors and tuples, so it compiles whole."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.nn import functional

from polymt.models.base import LayerCost, StackName
from polymt.models.config import ModelConfig
from polymt.models.layers.attention import Attention, BlockInputs
from polymt.models.layers.dropout import Dropout, dropped, masks, one_mask_each
from polymt.models.layers.norms import norm_of
from polymt.models.layers.parts import Linear, RelativePositionBias

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_new": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "swish": functional.silu,
}


class _Branch(nn.Module):
    """Its result is added to the residual stream. The norm comes before it, or after that sum."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.norm, self.norm_comes_first = norm_of(config), config.norm == "pre"
        self.heads, self.head_width = config.heads, config.head_width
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
    def __init__(self, config: ModelConfig, causal: bool) -> None:
        super().__init__(config)
        self.query_key_value = Linear(config.width, 3 * self.inner, config.bias)
        self.out = Linear(self.inner, config.width, config.bias)
        self.position_bias = RelativePositionBias(config, causal) if config.has_position_bias else None

    def forward(self, x: Tensor, attention: Attention, dropout: Dropout | None) -> Tensor:
        projected = self.in_heads(self.query_key_value(self.input_from(x)))
        attended = attention.attend(
            projected, position_bias=None if self.position_bias is None else self.position_bias()
        )
        return self.added_to(x, self.out(attended), dropout)


class CrossAttention(_Branch):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.query = Linear(config.width, self.inner, config.bias)
        self.key_value = Linear(config.width, 2 * self.inner, config.bias)
        self.out = Linear(self.inner, config.width, config.bias)

    def keys_and_values(self, memory: Tensor) -> Tensor:
        return self.in_heads(self.key_value(memory))

    def forward(self, x: Tensor, memory: Tensor | None, cross: Attention, dropout: Dropout | None) -> Tensor:
        """In search there is no `memory`, because `cross` holds its keys and values."""
        queries = self.in_heads(self.query(self.input_from(x)))
        attended = cross.attend(queries, None if memory is None else self.keys_and_values(memory))
        return self.added_to(x, self.out(attended), dropout)


class FeedForward(_Branch):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.up_proj = Linear(config.width, config.feed_forward * (1 + config.gated), config.bias)
        self.down_proj = Linear(config.feed_forward, config.width, config.bias)
        self.activation, self.is_gated = _ACTIVATIONS[config.activation], config.gated

    def forward(self, x: Tensor, dropout: Dropout | None) -> Tensor:
        wide = self.up_proj(self.input_from(x))
        if self.is_gated:
            gate, values = wide.chunk(2, dim=1)
            return self.added_to(x, self.down_proj(self.activation(gate) * values), dropout)
        return self.added_to(x, self.down_proj(self.activation(wide)), dropout)


class Block(nn.Module):
    def __init__(self, config: ModelConfig, stack: StackName) -> None:
        super().__init__()
        self.self_attention = SelfAttention(config, causal=stack == "decoder")
        self.cross_attention = CrossAttention(config) if stack == "decoder" and config.encoder_layers else None
        self.feed_forward = FeedForward(config)
        attentions, width, hidden = 2 if self.cross_attention else 1, config.width, config.feed_forward
        self.cost = LayerCost(
            multiply_adds=width * (4 * attentions * self.self_attention.inner + (2 + config.gated) * hidden),
            kept_floats=(attentions + 1) * width,  # each branch's input
            # That input normed; attention's query, key, value, output and scratch; and both sides of the activation.
            kept_numbers=(attentions + 1) * width + 6 * attentions * width + 2 * (1 + config.gated) * hidden,
        )

    def forward(self, x: Tensor, inputs: BlockInputs, dropout: Dropout | None = None) -> Tensor:
        dropouts = iter(one_mask_each(dropout, 3 if self.cross_attention else 2))
        x = self.self_attention(x, inputs.self_attention, next(dropouts))
        if self.cross_attention:
            x = self.cross_attention(x, inputs.memory, inputs.cross_attention, next(dropouts))
        return self.feed_forward(x, next(dropouts))
