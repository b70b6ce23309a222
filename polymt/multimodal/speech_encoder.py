"""A ConvNet or Whisper's encoder, and then Conformer layers (Gulati et al. 2020)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from polymt.core.config.languages import SPEECH
from polymt.data.batch import Attachment
from polymt.models.base import LayerCost
from polymt.models.batch import rounded_up
from polymt.models.config import ModelConfig
from polymt.models.layers.attention import Attention, BlockInputs
from polymt.models.layers.dropout import Dropout, dropped, masks, one_mask_each
from polymt.models.layers.norms import LayerNorm
from polymt.models.layers.parts import Linear, normal, sinusoids
from polymt.models.transformer.blocks import Block, FeedForward, SelfAttention
from polymt.multimodal.speech import BANDS, FRAMES_PER_ROW, FRAMES_PER_SECOND, MOST_SECONDS, as_whisper_scales
from polymt.multimodal.speech_heads import ContrastiveLoss, masked_positions
from polymt.multimodal.timeline import Timeline

_KERNEL, _DEPTHWISE_KERNEL = 3, 15
_MOST_FRAMES = MOST_SECONDS * FRAMES_PER_SECOND
_SILENCE = Attachment(SPEECH, np.zeros((FRAMES_PER_ROW, BANDS), np.uint8), 1)


@dataclass(frozen=True)
class SpeechConfig:
    """`model.json` stores these names."""

    layers: int  # Conformer's
    # Of Whisper's encoder, where that takes the place of the ConvNet.
    whisper_layers: int = 0
    whisper_width: int = 0
    whisper_heads: int = 0


def _of_blocks(width: int, heads: int, feed_forward: int) -> ModelConfig:
    return ModelConfig(0, 1, 0, width, feed_forward, heads, "pre", 0)


def _standardized(levels: np.ndarray) -> np.ndarray:
    """So that neither the loudness nor the microphone counts."""
    centred = levels - levels.mean(axis=0, dtype=np.float32)
    return centred / (centred.std() + 1)


class ConvNet(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = Linear(_KERNEL * BANDS, width), Linear(_KERNEL * width, width)

    def forward(self, recordings: list[np.ndarray], rows: Timeline) -> Tensor:
        frames = rows.finer(FRAMES_PER_ROW)
        x = frames.padded(np.concatenate(list(map(_standardized, recordings))))
        x = functional.gelu(self.first(frames.neighbours(x, _KERNEL, stride=2)))
        return functional.gelu(self.second(rows.finer(2).neighbours(x, _KERNEL, stride=2)))


class WhisperEncoder(nn.Module):
    """It hears only the recording, which is not filled up to 30 seconds. Two of its vectors make a row."""

    def __init__(self, speech: SpeechConfig) -> None:
        super().__init__()
        width, self.heads = speech.whisper_width, speech.whisper_heads
        self.first, self.second = Linear(_KERNEL * BANDS, width), Linear(_KERNEL * width, width)
        self.table = nn.Parameter(torch.empty(_MOST_FRAMES // 2, width))
        config = _of_blocks(width, self.heads, 4 * width)
        self.blocks = nn.ModuleList(Block(config, "encoder") for _ in range(speech.whisper_layers))
        self.norm = LayerNorm(width)

    def initial(self, name: str, size: torch.Size, seed: int) -> Tensor:
        return sinusoids(*size)

    def forward(self, recordings: list[np.ndarray], rows: Timeline) -> Tensor:
        frames, halves = rows.finer(FRAMES_PER_ROW), rows.finer(2)
        x = frames.padded(as_whisper_scales(np.concatenate(recordings)))
        x = functional.gelu(self.first(frames.neighbours(x, _KERNEL)))
        x = functional.gelu(self.second(frames.neighbours(x, _KERNEL, stride=2)))
        x, attention = x + functional.embedding(halves.positions, self.table), halves.attention(self.heads)
        for block in self.blocks:
            x = block(x, BlockInputs(attention))
        return self.norm(x).view(rows.rows, -1)


class _ConvolutionModule(nn.Module):
    """A layer norm stands for the paper's batch norm, so that a recording's result does not depend on its batch."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.gated = LayerNorm(width), Linear(width, 2 * width)
        self.depthwise = nn.Parameter(torch.empty(width, 1, _DEPTHWISE_KERNEL))
        self.inner_norm, self.out = LayerNorm(width), Linear(width, width)

    def initial(self, name: str, size: torch.Size, seed: int) -> Tensor:
        return normal(size, _DEPTHWISE_KERNEL**-0.5, seed)

    def forward(self, x: Tensor, rows: Timeline, mask: Tensor | None) -> Tensor:
        spaced, places = rows.spaced(functional.glu(self.gated(self.norm(x))).float(), _DEPTHWISE_KERNEL // 2)
        mixed = functional.conv1d(spaced.T[None], self.depthwise, padding="same", groups=x.shape[1])[0].T
        return x + dropped(self.out(functional.silu(self.inner_norm(mixed.index_select(0, places)))), mask)


class ConformerBlock(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.before, self.after = FeedForward(config), FeedForward(config)
        self.self_attention, self.convolution = SelfAttention(config, causal=False), _ConvolutionModule(config.width)
        self.norm = LayerNorm(config.width)

    def forward(self, x: Tensor, rows: Timeline, attention: Attention, dropout: Dropout | None) -> Tensor:
        first, second, third, fourth = one_mask_each(dropout, 4)
        x = (x + self.before(x, first)) / 2  # a branch adds to `x`, so this is half a step
        x = self.self_attention(x, attention, second)
        x = self.convolution(x, rows, *masks(third, 1, x))
        return self.norm((x + self.after(x, fourth)) / 2)


class SpeechEncoder(nn.Module):
    table: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        speech, width, self.heads = SpeechConfig(**config.modalities[SPEECH]), config.width, config.heads
        whisper_rows = 2 * speech.whisper_layers  # it runs at twice the rate
        self.cost = LayerCost(
            multiply_adds=(6 + 15 * speech.layers) * width**2 + 12 * whisper_rows * speech.whisper_width**2,
            kept_numbers=(12 + 40 * speech.layers) * width + 20 * whisper_rows * speech.whisper_width,
        )
        self.pretrained = WhisperEncoder(speech) if speech.whisper_layers else None
        self.convnet = None if self.pretrained else ConvNet(width)
        self.bridge, self.bridge_norm = Linear(2 * speech.whisper_width or width, width), LayerNorm(width)
        self.register_buffer("table", sinusoids(_MOST_FRAMES // FRAMES_PER_ROW, width), persistent=False)
        of_blocks = replace(_of_blocks(width, self.heads, config.feed_forward), activation="swish")
        self.blocks = nn.ModuleList(ConformerBlock(of_blocks) for _ in range(speech.layers))
        self.contrast = ContrastiveLoss(width) if "codes" in config.task_heads else None
        self.norm = LayerNorm(width)

    def forward(
        self, speech: Sequence[Attachment], device: torch.device, dropout: Dropout | None
    ) -> tuple[Tensor, Tensor | None]:
        """The positions' vectors, with padding; and for w2v-BERT, what the masked ones carry to its second loss."""
        speech = speech or [_SILENCE]
        recordings = [recording.values for recording in speech]
        lengths = np.array([recording.length for recording in speech])
        is_masked = np.concatenate([masked_positions(recording) for recording in speech])
        rows, first = Timeline(lengths, rounded_up(int(lengths.sum())), device), self.pretrained or self.convnet
        assert first
        heard = self.bridge_norm(self.bridge(first(recordings, rows)).float())
        x = heard * ~rows.padded(is_masked)[:, None] + self.table[rows.positions]
        x, attention = dropped(x, *masks(dropout, 1, x)), rows.attention(self.heads)
        for number, block in enumerate(self.blocks, 1):
            x = block(x, rows, attention, dropout and dropout.of_part(number))
        return self.norm(x), self.contrast(heard, x, rows, is_masked) if self.contrast else None
