"""Token ids to translated token ids, in batches of similar length."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch

from polymt.config.languages import is_task
from polymt.config.schema import Search
from polymt.corpus.ragged import Ragged
from polymt.decode.search import Hypothesis, Rules, beam_search, single_path
from polymt.decode.stepper import Stepper
from polymt.model.devices import autocast, keep_freed_memory, pick_device, pick_dtype
from polymt.model.store import SavedModel
from polymt.seeds import derive_seed

_BATCH_TOKENS = {"cpu": 8192, "cuda": 65536}  # padded source tokens times hypotheses
_BATCH_LOGITS = {"cpu": 1 << 25, "cuda": 1 << 28}
# An output far longer than its source is a loop. Byte fallbacks can triple a length honestly.
_LIMIT_RATIO, _LIMIT_SLACK = 3, 16


class Decoder:
    def __init__(self, saved: SavedModel, device: str = "auto") -> None:
        self.saved, self.tokenizer, self._device = saved, saved.tokenizer, pick_device(device)
        self.longest = saved.shape.max_length - self.tokenizer.overhead
        keep_freed_memory()
        self._model = saved.load(self._device)
        self._banned = torch.tensor(self.tokenizer.never_generated, device=self._device)

    @torch.inference_mode()
    def translate(
        self,
        texts: Ragged,
        source: str | None,
        to: str,
        search: Search,
        key: tuple[int | str, ...] = (),
        scored: bool = False,
    ) -> list[list[Hypothesis]]:
        """Each text's hypotheses, best first. No text may be empty or have over `longest` tokens.

        `key` seeds the sampling.
        """
        frame = self.tokenizer.frame(source, to)
        generator = torch.Generator(self._device).manual_seed(derive_seed(*key))
        hypotheses_each = 1 if search.sample else search.beam
        ratio = self.longest if is_task(to) else _LIMIT_RATIO
        found: dict[int, list[Hypothesis]] = {}
        for rows in self._batches(texts.lengths, hypotheses_each):
            limits = np.minimum(texts.lengths[rows] * ratio + _LIMIT_SLACK, self.longest)
            rules = Rules(frame.opening, self._banned, torch.from_numpy(limits).to(self._device), scored)
            with autocast(self._device, pick_dtype("auto", self._device)):
                stepper = Stepper(self._model, texts.take(rows).framed(frame.before_source, frame.after_source))
                if hypotheses_each > 1:
                    hypotheses = beam_search(stepper, rules, search)
                else:
                    hypotheses = [[only] for only in single_path(stepper, rules, search, generator)]
            found.update(zip(rows.tolist(), hypotheses, strict=True))
        return [found[row] for row in range(len(texts))]

    def _batches(self, lengths: np.ndarray, hypotheses_each: int) -> Iterator[np.ndarray]:
        tokens, logits = _BATCH_TOKENS[self._device.type], _BATCH_LOGITS[self._device.type]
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
