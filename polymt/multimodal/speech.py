"""Recordings as log-mel frames, which are Whisper's for either encoder."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from polymt.core.config.languages import SPEECH
from polymt.core.errors import UnusableFile
from polymt.data.batch import Attachment

BANDS, FRAMES_PER_SECOND = 80, 100
FRAMES_PER_ROW = 4  # for each position of the source
MOST_SECONDS = 30
FRAMES_PER_TOKEN = 32  # about as people speak
_RATE, _WINDOW = 16_000, 400
_MOST_SAMPLES = 1 << 26  # in all channels; 30 s in 8 channels at 192 kHz fit
# A level is one byte: half a decibel, above a power of 1e-8.
_LEVELS_PER_DECADE, _LOWEST_DECADE, _DECADES_KEPT = 20, -8, 8


def _samples(path: Path) -> np.ndarray:
    import soundfile
    import soxr

    try:
        with soundfile.SoundFile(path) as file:
            if (seconds := file.frames / file.samplerate) > MOST_SECONDS:
                raise UnusableFile("too_long", f"{path} lasts {seconds:,.1f} seconds, and the most is {MOST_SECONDS}")
            if file.frames * file.channels > _MOST_SAMPLES:
                raise UnusableFile("too_long", f"{path} has over {_MOST_SAMPLES:,} samples")
            samples, rate = file.read(dtype="float32", always_2d=True).mean(axis=1), file.samplerate
    except soundfile.LibsndfileError as error:
        raise UnusableFile("damaged_file", f"{path} is no whole WAV, FLAC, MP3 or Ogg: {error.error_string}") from None
    if not len(samples) or not np.isfinite(samples).all():
        raise UnusableFile("damaged_file", f"{path} holds no sound")
    return soxr.resample(samples, rate, _RATE)


@cache
def _mel_filters() -> np.ndarray:
    from transformers.audio_utils import mel_filter_bank

    return mel_filter_bank(1 + _WINDOW // 2, BANDS, 0, _RATE / 2, _RATE, norm="slaney", mel_scale="slaney")


def read_recording(path: Path) -> bytes:
    """[frames, BANDS] levels. Silence fills the last row."""
    from transformers.audio_utils import spectrogram, window_function

    samples, hop = _samples(path), _RATE // FRAMES_PER_SECOND
    samples = np.pad(samples, (0, -len(samples) % (hop * FRAMES_PER_ROW)))
    decades = spectrogram(
        samples, window_function(_WINDOW), _WINDOW, hop, power=2.0, mel_filters=_mel_filters(), log_mel="log10"
    ).T[:-1]
    decades = np.maximum(decades, decades.max() - _DECADES_KEPT)
    return np.clip(np.rint((decades - _LOWEST_DECADE) * _LEVELS_PER_DECADE), 0, 255).astype(np.uint8).tobytes()


def frames_of(stored: bytes) -> np.ndarray:
    return np.frombuffer(stored, np.uint8).reshape(-1, BANDS)


def as_whisper_scales(levels: np.ndarray) -> np.ndarray:
    return (levels.astype(np.float32) / _LEVELS_PER_DECADE + _LOWEST_DECADE + 4) / 4


class Speech:
    packages = ("soundfile", "soxr", "transformers", "jiwer")
    typical_bytes = 40_000

    def read(self, path: Path) -> bytes:
        return read_recording(path)

    def decode(self, stored: bytes, settings: Mapping[str, Any]) -> Attachment:
        frames = frames_of(stored)
        return Attachment(SPEECH, frames, len(frames) // FRAMES_PER_ROW)

    def budget_tokens(self, stored_bytes: np.ndarray) -> np.ndarray:
        return stored_bytes // BANDS // FRAMES_PER_TOKEN
