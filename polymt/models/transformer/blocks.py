"""The Transformer's block, and its residual branches. A branch takes only tensors and tuples, so it compiles whole."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from polymt.models.base import LayerCost, StackName
from polymt.models.config import SLIDING, ModelConfig
from polymt.models.layers.attention import Attention, BlockInputs
from polymt.models.layers.dropout import Dropout, dropped, masks, one_mask_each
from polymt.models.layers.norms import norm_of
from polymt.models.layers.parts import Linear, RelativePositionBias, RotaryPositions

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
        self.norm, self.norm_comes_first = norm_of(config), config.norm != "post"
        self.result_norm = norm_of(config) if config.norm == "sandwich" else None
        self.heads, self.head_width = config.heads, config.head_width
        self.inner = self.heads * self.head_width

    def input_from(self, x: Tensor) -> Tensor:
        return self.norm(x.float()) if self.norm_comes_first else x

    def added_to(self, x: Tensor, result: Tensor, dropout: Dropout | None) -> Tensor:
        if self.result_norm is not None:
            result = self.result_norm(result.float())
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


class RotaryAttention(_Branch):
    """A language model's self-attention: grouped-query, with rotary positions and perhaps QK-norm."""

    def __init__(self, config: ModelConfig, layer_type: str) -> None:
        super().__init__(config)
        self.kv_heads = config.kv_heads or config.heads
        outputs = self.inner + 2 * self.kv_heads * self.head_width
        self.query_key_value = Linear(config.width, outputs, config.bias or config.qkv_bias)
        self.out = Linear(self.inner, config.width, config.bias)
        self.query_norm = norm_of(config, self.head_width) if config.qk_norm else None
        self.key_norm = norm_of(config, self.head_width) if config.qk_norm else None
        self.rotary = RotaryPositions(**config.rotary[layer_type])

    def forward(self, x: Tensor, attention: Attention, positions: Tensor, dropout: Dropout | None) -> Tensor:
        projected = self.query_key_value(self.input_from(x)).unflatten(1, (-1, self.head_width))
        to_rotate, value = projected.split([self.heads + self.kv_heads, self.kv_heads], dim=1)
        if self.query_norm is not None and self.key_norm is not None:
            query, key = to_rotate.float().split([self.heads, self.kv_heads], dim=1)
            to_rotate = torch.cat([self.query_norm(query), self.key_norm(key)], dim=1).to(value.dtype)
        query, key = self.rotary(to_rotate, positions).split([self.heads, self.kv_heads], dim=1)
        attended = attention.attend(query[:, None], torch.stack([key, value], dim=1))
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


class LanguageModelBlock(nn.Module):
    """Llama's, Qwen's or Gemma's."""

    def __init__(self, config: ModelConfig, layer_type: str) -> None:
        super().__init__()
        self.self_attention, self.feed_forward = RotaryAttention(config, layer_type), FeedForward(config)
        self.is_sliding = layer_type == SLIDING
        width, inner, hidden = config.width, self.self_attention.inner, config.feed_forward
        self.cost = LayerCost(
            multiply_adds=width * (self.self_attention.query_key_value.outputs + inner + 3 * hidden),
            kept_floats=4 * width,
            kept_numbers=2 * width + 8 * inner + 4 * hidden,
        )

    def forward(self, x: Tensor, inputs: BlockInputs, dropout: Dropout | None = None) -> Tensor:
        first, second = one_mask_each(dropout, 2)
        attention = inputs.self_attention if self.is_sliding else inputs.full_attention
        return self.feed_forward(self.self_attention(x, attention, inputs.positions, first), second)
