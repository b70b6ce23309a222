"""The public way to translate."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any, Self

from polymt.config.languages import known_language
from polymt.config.load import check_values
from polymt.config.schema import Search
from polymt.console import warn
from polymt.decode.lines import Translations, translate_lines
from polymt.decode.searcher import Searcher
from polymt.errors import PolymtError
from polymt.store.find import find_model


class Translator:
    """Make one with `Translator.load`."""

    def __init__(self, searcher: Searcher) -> None:
        self._searcher, self._warned_of = searcher, set[str]()

    @classmethod
    def load(cls, model: str | PathLike[str], *, device: str = "auto") -> Self:
        """`model` is a run folder, a stage's folder, a checkpoint or an imported model.

        `device` is auto, cpu or cuda.
        """
        saved = find_model(Path(model))
        if not saved.shape.translates:
            raise PolymtError(f"{model} is {saved.shape.kind}, and cannot translate. `model.init` can build on it.")
        searcher = Searcher(saved, device)
        searcher.model.eval()  # loads it now, before a run that goes on can delete this checkpoint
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
        int8: bool = False,
        shortlist: bool = False,
    ) -> list[str]:
        """One translation for each line. An empty line stays empty.

        `source` is the lines' language, which mBART, M2M100 and NLLB must be told. A line with several sentences is
        translated one by one; without `split`, only if it is too long for the model. `beam=1` is greedy search. With
        `sample`, each translation is drawn at random, as `seed` decides. `no_repeat_ngram` forbids any run of that
        many tokens to occur twice. `mbr` draws that many samples, and takes the best by chrF against the rest.
        `contrast`, such as 0.1, steers away from the source's language and the model's pivot. With `pivot`, the lines
        go through that language. On CPUs, `int8` multiplies in 8 bits, and `shortlist` scores only the pieces that
        the training data has in the language; both are faster, and change some translations.
        """
        options: dict[str, Any] = {"beam": beam, "length_penalty": length_penalty, "no_repeat_ngram": no_repeat_ngram}
        options |= {"sample": sample, "temperature": temperature, "top_k": top_k, "top_p": top_p}
        options |= {"mbr": mbr, "contrast": contrast, "pivot": pivot, "int8": int8, "shortlist": shortlist}
        return self._translate(lines, to, None, source=source, seed=seed, split=split, **options).lines

    def n_best(self, lines: Iterable[str], to: str, n: int, **options: Any) -> list[list[tuple[str, float]]]:
        """For each line, up to `n` translations and their scores, best first. It takes the options of `translate`.

        A score is the log-probability over length ** length_penalty, or with `mbr` the mean chrF against the samples.
        A split line scores the mean of its parts.
        """
        return self._translate(lines, to, n, **options).candidates

    def _translate(
        self,
        lines: Iterable[str],
        to: str,
        n_best: int | None,
        source: str | None = None,
        seed: int = 1,
        split: bool = True,
        pivot: str | None = None,
        **options: Any,
    ) -> Translations:
        if isinstance(lines, str):
            raise PolymtError("translate takes a list of lines; put a single one in a list")
        search = check_values(Search, "translate", {"beam": max(n_best or 1, 4)} | options)
        if n_best is not None and not 1 <= n_best <= (search.draws or search.beam):
            raise PolymtError(f"the {n_best} best translations need a beam, or an mbr, of at least that size")
        source, to = source and known_language(source, self.languages), known_language(to, self.languages)
        if self._searcher.tokenizer.scheme.uses_prompts or self._searcher.tokenizer.scheme.target_side:
            source = source or self._searcher.saved.history.only_source(to)
        if pivot and (pivot := known_language(pivot, self.languages)) not in (source, to):
            lines, source = self._translate(lines, pivot, None, source, seed, split, **options).lines, pivot
        if to not in self._warned_of and not self._searcher.saved.can_write(to):
            self._warned_of.add(to)
            warn(f"this model was never trained to translate into {to}, so expect another language, or nonsense")
        done = translate_lines(self._searcher, list(lines), source, to, search, (seed,), split, n_best)
        for warning, count in done.warnings.items():
            warn(f"{count} of {len(done.candidates)} lines {warning}")
        return done
