"""The public way to translate."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from polymt.core.config.languages import known_language, known_source
from polymt.core.console import warn
from polymt.core.errors import PolymtError
from polymt.core.registry import MULTIMODAL
from polymt.inference.backend import Translation, count_problems
from polymt.inference.compose import translate_text
from polymt.inference.options import checked_options, require_translator
from polymt.inference.scoring import encoded, ratings, sentence_vectors
from polymt.inference.search.searcher import Searcher
from polymt.models.io.find import find_ensemble

Item = TypeVar("Item")


class Translator:
    """Make one with `Translator.load`."""

    def __init__(self, searcher: Searcher) -> None:
        self._searcher = searcher

    @classmethod
    def load(cls, model: str | PathLike[str], *more: str | PathLike[str], device: str = "auto") -> Self:
        """`model` is a run folder, a stage's folder, a checkpoint, an imported model, or any other MODEL.

        With `more`, which must have its tokenizer, it is an ensemble. `device` is auto, cpu or cuda.
        """
        saved = find_ensemble([model, *more])
        require_translator(saved)
        searcher = Searcher(saved, device)
        searcher.load()  # now, before a run that goes on can delete this checkpoint
        return cls(searcher)

    @property
    def languages(self) -> list[str]:
        return self._searcher.tokenizer.languages

    def translate(
        self,
        lines: Iterable[str],
        to: str,
        *,
        source: str | None = None,
        beam: int = 4,
        length_penalty: float = 1.0,
        sample: bool = False,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int = 1,
        no_repeat_ngram: int | None = None,
        split: bool = True,
        mbr: int | None = None,
        contrast: float = 0.0,
        pivot: str | None = None,
        direct: bool = False,
        int8: bool = False,
        shortlist: bool = False,
        vote: bool = False,
        glossary: str | PathLike[str] | Mapping[str, str] | None = None,
        memory: str | PathLike[str] | None = None,
        examples: Mapping[str, str | PathLike[str]] | None = None,
        shots: int | None = None,
        context: int = 0,
    ) -> list[str]:
        """One translation for each line.

        A line without letters comes back as it is. So do URLs, addresses, code spans, emoji, placeholders, tags and the
        spaces around a line. `glossary`, a CSV or TSV file or a mapping, has terms and the translations that they get.
        A line or sentence that `memory`, a TMX file, has gets that translation as it is.

        `source` is the lines' language, which mBART, M2M100 and NLLB must be told. A line with several sentences is
        translated one by one; without `split`, only if it is too long for the model. `beam=1` is greedy search. With
        `sample`, each translation is drawn at random, as `seed` decides. `no_repeat_ngram` forbids any run of that
        many tokens to occur twice. `mbr` draws that many samples, and takes the best by chrF against the rest.
        `contrast`, such as 0.1, steers away from the source's language and the model's pivot. A direction without
        bitext takes the route that training found better, and one that the model lacks is refused. With `pivot`, the
        lines go through that language, and with `direct` through no other, trained or not.
        With `vote`, the direct route and that through the model's pivot vote. On CPUs, `int8`
        multiplies in 8 bits, and `shortlist` scores only the pieces that the training data has in the language; both
        are faster, and change some translations.

        A language model's prompt gets the `shots` most similar of the `examples`, which has a file for each language.
        With `context`, a model sees so many sentences before each. A blank line ends a document.
        """
        options: dict[str, Any] = {"beam": beam, "length_penalty": length_penalty, "no_repeat_ngram": no_repeat_ngram}
        options |= {"sample": sample, "temperature": temperature, "top_k": top_k, "top_p": top_p}
        options |= {"mbr": mbr, "contrast": contrast, "pivot": pivot, "int8": int8, "shortlist": shortlist}
        options |= {
            "vote": vote,
            "glossary": glossary,
            "memory": memory,
            "source": source,
            "seed": seed,
            "split": split,
            "direct": direct,
            "examples": {language: str(file) for language, file in (examples or {}).items()},
            "shots": shots,
            "context": context,
        }
        return [translation.best for translation in self._translate(lines, to, None, **options)]

    def n_best(self, lines: Iterable[str], to: str, n: int, **options: Any) -> list[list[tuple[str, float]]]:
        """For each line, up to `n` translations and their scores, best first. It takes the options of `translate`.

        A score is the log-probability over length ** length_penalty, or with `mbr` the mean chrF against the samples.
        A split line scores the mean of its parts. A line with protected text or a glossary's term has only the best.
        """
        return [translation.candidates for translation in self._translate(lines, to, n, **options)]

    def translate_media(self, files: Iterable[str | PathLike[str]], to: str, **options: Any) -> list[str]:
        """One line for each recording or picture. It takes the options of `translate`, apart from `glossary`."""
        checked = checked_options(self._searcher.saved, to, **options)
        found, unreadable = MULTIMODAL["translate_files"](self._searcher, checked, list(map(Path, _listed(files))))
        if unreadable and len(unreadable) == len(found):
            raise PolymtError(unreadable[0])
        for problem in unreadable.values():
            warn(f"{problem}. Its line is blank.")
        return [translation.best for translation in _with_warnings(found)]

    def rate(
        self, sources: Iterable[str], targets: Iterable[str], to: str, *, source: str | None = None
    ) -> list[float]:
        """How well each target translates its source. The best is 0, and a pair with an empty side gets minus infinity.

        It is the log-probability of a token. Given `source`, a model that can write that language rates both ways.
        """
        source, to = self._known(source), known_language(to, self.languages)
        sides = encoded(self._searcher, _listed(sources), source), encoded(self._searcher, _listed(targets), to)
        if len(sides[0]) != len(sides[1]):
            raise PolymtError(f"cannot rate {len(sides[0]):,} sources against {len(sides[1]):,} targets")
        return ratings(self._searcher, *sides, source, to).tolist()

    def embed(self, lines: Iterable[str], *, source: str | None = None) -> np.ndarray:
        """[lines, width]. Each is the mean of the encoder's last layer, scaled to the length 1."""
        source = self._known(source)
        return sentence_vectors(self._searcher, encoded(self._searcher, _listed(lines), source), source)

    def _known(self, language: str | None) -> str | None:
        return known_source(language, self.languages) if language else None

    def _translate(self, lines: Iterable[str], to: str, n_best: int | None, **options: Any) -> list[Translation[str]]:
        checked = checked_options(self._searcher.saved, to, n_best, **options)
        return _with_warnings(translate_text(self._searcher, checked, _listed(lines)))


def _listed(lines: Iterable[Item]) -> list[Item]:
    if isinstance(lines, str):
        raise PolymtError("this takes a list of lines; put a single one in a list")
    return list(lines)


def _with_warnings(translations: list[Translation[str]]) -> list[Translation[str]]:
    for problem, count in count_problems(translations).items():
        warn(f"{count} of {len(translations)} lines {problem}")
    return translations
