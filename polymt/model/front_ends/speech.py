"""A ConvNet or Whisper's encoder, and then Conformer layers (Gulati et al. 2020)."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from polymt.media.speech import BANDS, FRAMES_PER_ROW, FRAMES_PER_SECOND, MOST_SECONDS, as_whisper_scales
from polymt.model.dropout import Dropout, dropped, masks, one_mask_each
from polymt.model.front_ends.timeline import Timeline
from polymt.model.front_ends.w2v import Contrast
from polymt.model.inputs import Attention
from polymt.model.parts import Linear, Norm, normal, sinusoids
from polymt.model.shape import Shape, SpeechShape
from polymt.model.transformer.blocks import EncoderBlock, FeedForward, SelfAttention
from polymt.stream.media_rows import MediumRows
from polymt.stream.packing import rounded_up

_KERNEL, _DEPTHWISE_KERNEL = 3, 15
_MOST_FRAMES = MOST_SECONDS * FRAMES_PER_SECOND
_NOTHING = [np.zeros((FRAMES_PER_ROW, BANDS), np.uint8)]


def _of_blocks(width: int, heads: int, feed_forward: int) -> Shape:
    return Shape(0, 1, 0, width, feed_forward, heads, "pre", 0)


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

    def __init__(self, speech: SpeechShape) -> None:
        super().__init__()
        width, self.heads = speech.whisper_width, speech.whisper_heads
        self.first, self.second = Linear(_KERNEL * BANDS, width), Linear(_KERNEL * width, width)
        self.table = nn.Parameter(torch.empty(_MOST_FRAMES // 2, width))
        shape = _of_blocks(width, self.heads, 4 * width)
        self.blocks = nn.ModuleList(EncoderBlock(shape) for _ in range(speech.whisper_layers))
        self.norm = Norm(width)

    def initial(self, name: str, size: torch.Size, seed: int) -> Tensor:
        return sinusoids(*size)

    def forward(self, recordings: list[np.ndarray], rows: Timeline) -> Tensor:
        frames, own = rows.finer(FRAMES_PER_ROW), rows.finer(2)
        x = frames.padded(as_whisper_scales(np.concatenate(recordings)))
        x = functional.gelu(self.first(frames.neighbours(x, _KERNEL)))
        x = functional.gelu(self.second(frames.neighbours(x, _KERNEL, stride=2)))
        x, attention = x + functional.embedding(own.positions, self.table), own.attention(self.heads)
        for block in self.blocks:
            x = block(x, attention)
        return self.norm(x).view(rows.rows, -1)


class _Convolution(nn.Module):
    """A layer norm stands for the paper's batch norm, so that a recording's result does not depend on its batch."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.gated = Norm(width), Linear(width, 2 * width)
        self.depthwise = nn.Parameter(torch.empty(width, 1, _DEPTHWISE_KERNEL))
        self.inner_norm, self.out = Norm(width), Linear(width, width)

    def initial(self, name: str, size: torch.Size, seed: int) -> Tensor:
        return normal(size, _DEPTHWISE_KERNEL**-0.5, seed)

    def forward(self, x: Tensor, rows: Timeline, mask: Tensor | None) -> Tensor:
        spaced, places = rows.spaced(functional.glu(self.gated(self.norm(x))).float(), _DEPTHWISE_KERNEL // 2)
        mixed = functional.conv1d(spaced.T[None], self.depthwise, padding="same", groups=x.shape[1])[0].T
        return x + dropped(self.out(functional.silu(self.inner_norm(mixed.index_select(0, places)))), mask)


class ConformerBlock(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.before, self.after = FeedForward(shape), FeedForward(shape)
        self.self_attention, self.convolution = SelfAttention(shape, causal=False), _Convolution(shape.width)
        self.norm = Norm(shape.width)

    def forward(self, x: Tensor, rows: Timeline, own: Attention, dropout: Dropout | None) -> Tensor:
        first, second, third, fourth = one_mask_each(dropout, 4)
        x = (x + self.before(x, first)) / 2  # a branch adds to `x`, so this is half a step
        x = self.self_attention(x, own, second)
        x = self.convolution(x, rows, *masks(third, 1, x))
        return self.norm((x + self.after(x, fourth)) / 2)


class SpeechFrontEnd(nn.Module):
    table: Tensor

    def __init__(self, shape: Shape, speech: SpeechShape) -> None:
        super().__init__()
        width, self.heads = shape.width, shape.heads
        self.pretrained = WhisperEncoder(speech) if speech.whisper_layers else None
        self.convnet = None if self.pretrained else ConvNet(width)
        self.bridge, self.bridge_norm = Linear(2 * speech.whisper_width or width, width), Norm(width)
        self.register_buffer("table", sinusoids(_MOST_FRAMES // FRAMES_PER_ROW, width), persistent=False)
        of_blocks = replace(_of_blocks(width, self.heads, shape.feed_forward), activation="swish")
        self.blocks = nn.ModuleList(ConformerBlock(of_blocks) for _ in range(speech.layers))
        self.contrast = Contrast(width) if shape.w2v_head else None
        self.norm = Norm(width)

    def forward(
        self, speech: MediumRows, device: torch.device, dropout: Dropout | None
    ) -> tuple[Tensor, Tensor | None]:
        """The rows, with filler; and for w2v-BERT, what the hidden ones carry."""
        recordings, lengths = (speech.values, speech.lengths) if speech.values else (_NOTHING, np.ones(1, np.int64))
        rows, first = Timeline(lengths, rounded_up(int(lengths.sum())), device), self.pretrained or self.convnet
        assert first
        heard = self.bridge_norm(self.bridge(first(recordings, rows)).float())
        x = heard * ~rows.padded(speech.is_hidden)[:, None] + self.table[rows.positions]
        x, attention = dropped(x, *masks(dropout, 1, x)), rows.attention(self.heads)
        for number, block in enumerate(self.blocks, 1):
            x = block(x, rows, attention, dropout and dropout.of_part(number))
        return self.norm(x), self.contrast(heard, x, rows, speech.is_hidden) if self.contrast else None
