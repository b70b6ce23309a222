"""What a task is told, beside its examples."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from polymt.config.training import TrainSettings
from polymt.errors import PolymtError
from polymt.ragged import Ragged
from polymt.stream import masking, noise
from polymt.text.pieces import BOS, EOS
from polymt.text.tokenizer import Frame, Tokenizer

FOLLOWS, DOES_NOT_FOLLOW = EOS, BOS  # no masked token is ever one of these, so the same head serves


@dataclass(frozen=True)
class Context:
    tokenizer: Tokenizer
    longest: int  # the most tokens that a text may have, before it is framed
    settings: TrainSettings
    has_encoder: bool
    source: str
    target: str
    rng: np.random.Generator

    @property
    def frame(self) -> Frame:
        return self.tokenizer.frame(self.source, self.target)

    @property
    def mask(self) -> int:
        if self.tokenizer.mask is None:
            raise PolymtError("this task needs a mask, and this tokenizer has none. Prepare with tokenizer.adapt.")
        return self.tokenizer.mask

    @property
    def sentinels(self) -> list[int]:
        if not self.tokenizer.sentinels:
            raise PolymtError("this task needs sentinel tokens, which only a tokenizer that polymt trained has")
        return self.tokenizer.sentinels

    def instances(self, documents: Ragged, room: int = 0) -> Ragged:
        return noise.pack_instances(documents, self.longest - room).joined()

    def masked(self, text: Ragged, in_spans: bool = False) -> tuple[Ragged, Ragged]:
        settings, tokenizer = self.settings.masking, self.tokenizer
        units = tokenizer.starts_word if settings.whole_words or in_spans else np.ones(len(tokenizer), bool)
        hide = partial(masking.mask, text, units, settings.share, self.mask, tokenizer.text_ids, self.rng)
        return hide(masking.geometric_spans(self.rng)) if in_spans else hide()
