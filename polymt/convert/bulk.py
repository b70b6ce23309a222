"""The decoder of back-translation and evaluation. On CPUs it searches with CTranslate2, where that is installed."""

import tempfile
from collections.abc import Sequence
from functools import cached_property, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from polymt.config.schema import Search
from polymt.convert.to_ctranslate2 import forced_pieces, write_model
from polymt.corpus.ragged import Ragged
from polymt.decode.decoder import Decoder, length_limits
from polymt.decode.search import Hypothesis
from polymt.model.store import SavedModel

_BATCH_TOKENS = 2048


class CTranslate2Decoder(Decoder):
    """It gives only the best hypothesis, without a score. Sampling stays with polymt: CTranslate2's seed is global."""

    @cached_property
    def _translator(self) -> Any:
        import ctranslate2

        self.saved.verify()
        with tempfile.TemporaryDirectory() as folder:
            write_model(self.saved, Path(folder), "float32")
            return ctranslate2.Translator(folder, intra_threads=torch.get_num_threads())

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {piece: id_ for id_, piece in enumerate(self.tokenizer.pieces())}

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
        if scored or banned or search != Search(beam=search.beam) or 2 * search.beam > len(self.tokenizer):
            return super().translate(texts, source, to, search, key, scored, banned)
        frame, pieces = self.tokenizer.frame(source, to), self.tokenizer.pieces()
        forced, limits = forced_pieces(self.tokenizer, frame.opening), length_limits(texts.lengths, to, self.longest)
        order, found = texts.lengths.argsort(kind="stable"), dict[int, list[Hypothesis]]()
        while len(order):
            size = max(_BATCH_TOKENS // (texts.lengths[order[-1]] + 2), 1)
            order, rows = order[:-size], order[-size:]
            framed = texts.take(rows).framed(frame.before_source, frame.after_source).tolist()
            results = self._translator.translate_batch(
                [[pieces[id_] for id_ in ids] for ids in framed],
                target_prefix=[forced] * len(rows),
                beam_size=search.beam,
                max_input_length=0,
                min_decoding_length=len(forced) + 1,
                max_decoding_length=len(forced) + limits[rows].max() + 1,
                suppress_sequences=[[pieces[id_]] for id_ in self.tokenizer.never_generated],
            )
            for row, result in zip(rows.tolist(), results, strict=True):
                ids = [self._ids[piece] for piece in result.hypotheses[0] if piece not in forced]
                found[row] = [Hypothesis(ids[: limits[row]], bool(len(ids) > limits[row]), 0.0)]
        return [found[row] for row in range(len(texts))]


@lru_cache(maxsize=1)
def _cached(folder: Path, fingerprint: str, device: str) -> Decoder:
    kind = CTranslate2Decoder if device == "cpu" and find_spec("ctranslate2") else Decoder
    return kind(SavedModel.open(folder), device)


def shared_decoder(saved: SavedModel, device: str) -> Decoder:
    """A worker loads the model once for all its chunks."""
    return _cached(saved.folder, saved.fingerprint, device)


def release_shared_decoder() -> None:
    _cached.cache_clear()
