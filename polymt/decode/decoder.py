"""Token ids to translated token ids, in batches of similar length."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import torch

from polymt.config.languages import is_task
from polymt.config.schema import Search
from polymt.corpus.ragged import Ragged
from polymt.decode.mbr import by_expected_chrf
from polymt.decode.search import Hypothesis, Rules, beam_search, single_path
from polymt.decode.stepper import ContrastiveStepper, Stepper
from polymt.errors import PolymtError
from polymt.model.devices import autocast, keep_freed_memory, pick_device, pick_dtype
from polymt.model.store import SavedModel
from polymt.model.transformer import Transformer
from polymt.seeds import derive_seed
from polymt.text.tokenizer import Frame

_BATCH_TOKENS = {"cpu": 16384, "cuda": 65536}  # padded source tokens times hypotheses
_BATCH_LOGITS = {"cpu": 1 << 25, "cuda": 1 << 28}
# An output far longer than its source is a loop. Byte fallbacks can triple a length honestly.
_LIMIT_RATIO, _LIMIT_SLACK = 3, 16


def length_limits(source_lengths: np.ndarray, to: str, longest: int) -> np.ndarray:
    return np.minimum(source_lengths * (longest if is_task(to) else _LIMIT_RATIO) + _LIMIT_SLACK, longest)


class Decoder:
    def __init__(self, saved: SavedModel, device: str = "auto") -> None:
        self.saved, self.tokenizer, self.device = saved, saved.tokenizer, pick_device(device)
        self.longest = saved.shape.max_length - self.tokenizer.overhead
        keep_freed_memory()

    @cached_property
    def model(self) -> Transformer:
        return self.saved.load(self.device)

    @contextmanager
    def computing(self) -> Iterator[None]:
        with torch.inference_mode(), autocast(self.device, pick_dtype("auto", self.device)):
            yield

    def translate(
        self,
        texts: Ragged,
        source: str | None,
        to: str,
        search: Search,
        key: tuple[int | str, ...] = (),
        scored: bool = False,
        banned: Sequence[int] = (),
    ) -> list[list[Hypothesis]]:
        """Each text's hypotheses, best first. No text may be empty or have over `longest` tokens.

        `key` seeds the sampling.
        """
        frames = [self.tokenizer.frame(source, language) for language in [to, *self._rivals(source, to, search)]]
        generator = torch.Generator(self.device).manual_seed(derive_seed(*key))
        limits = length_limits(texts.lengths, to, self.longest)
        found: dict[int, list[Hypothesis]] = {}
        for rows in self.batches(texts.lengths, (search.draws or search.beam) * len(frames)):
            with self.computing():
                stepper, *others = (self.stepper(texts.take(rows), frame) for frame in frames)
                stepper = ContrastiveStepper(stepper, others, search.contrast) if others else stepper
                hypotheses = self.search(stepper, self.rules(limits[rows], banned, scored=scored), search, generator)
            found.update(zip(rows.tolist(), hypotheses, strict=True))
        return [found[row] for row in range(len(texts))]

    def _rivals(self, source: str | None, to: str, search: Search) -> list[str]:
        """The languages that a model most often answers in by mistake."""
        likely = {source, self.saved.history.best_pivot() or "en"} if search.contrast else set()
        rivals = [language for language in self.tokenizer.languages if language in likely and language != to]
        if search.contrast and not (rivals or source):
            raise PolymtError(f"into {to}, `contrast` needs the input's language: give --from, or `source` in Python")
        return rivals

    def stepper(self, texts: Ragged, frame: Frame) -> Stepper:
        return Stepper(self.model, texts.framed(frame.before_source, frame.after_source), [frame.opening] * len(texts))

    def rules(self, limits: np.ndarray, banned: Sequence[int] = (), **options: bool) -> Rules:
        ids = torch.tensor([*self.tokenizer.never_generated, *banned], device=self.device)
        return Rules(ids, torch.from_numpy(limits).to(self.device), **options)

    def search(
        self, stepper: Stepper, rules: Rules, search: Search, generator: torch.Generator
    ) -> list[list[Hypothesis]]:
        if not search.draws and search.beam > 1:
            return beam_search(stepper, rules, search)
        paths, each = single_path(stepper, rules, search, generator), search.mbr or 1
        drawn = [paths[at : at + each] for at in range(0, len(paths), each)]
        return [by_expected_chrf(own, self.tokenizer) for own in drawn] if search.mbr else drawn

    def batches(self, lengths: np.ndarray, hypotheses_each: int) -> Iterator[np.ndarray]:
        tokens, logits = _BATCH_TOKENS[self.device.type], _BATCH_LOGITS[self.device.type]
        order = np.argsort(lengths, kind="stable")
        while len(order):
            rows = min(tokens // max(lengths[order[-1]], 8), logits // len(self.tokenizer))
            size = max(rows // hypotheses_each, 1)
            yield order[-size:]
            order = order[:-size]


@lru_cache(maxsize=1)
def _cached(folder: Path, fingerprint: str, device: str) -> Decoder:
    return Decoder(SavedModel.open(folder), device)


def shared_decoder(saved: SavedModel, device: str) -> Decoder:
    """A worker loads the model once for all its chunks."""
    return _cached(saved.folder, saved.fingerprint, device)


def release_shared_decoder() -> None:
    _cached.cache_clear()
