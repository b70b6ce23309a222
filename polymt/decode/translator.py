"""The public way to translate."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any, Self

from polymt.config.languages import known_language
from polymt.config.load import check_values
from polymt.config.schema import Search
from polymt.console import warn
from polymt.decode.decoder import Decoder
from polymt.decode.lines import Translations, translate_lines
from polymt.errors import PolymtError
from polymt.model.find import find_model


class Translator:
    """Make one with `Translator.load`."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder

    @classmethod
    def load(cls, model: str | PathLike[str], *, device: str = "auto") -> Self:
        """`model` is a run folder, a stage's folder, a checkpoint or an imported model.

        `device` is auto, cpu or cuda.
        """
        return cls(Decoder(find_model(Path(model)), device))

    @property
    def languages(self) -> list[str]:
        return self._decoder.tokenizer.languages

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
    ) -> list[str]:
        """One translation for each line. An empty line stays empty.

        `source` is the lines' language, which mBART, M2M100 and NLLB must be told. A line with several sentences is
        translated one by one; without `split`, only if it is too long for the model. `beam=1` is greedy search. With
        `sample`, each translation is drawn at random, as `seed` decides. `no_repeat_ngram` forbids any run of that
        many tokens to occur twice.
        """
        options: dict[str, Any] = {"beam": beam, "length_penalty": length_penalty, "no_repeat_ngram": no_repeat_ngram}
        options |= {"sample": sample, "temperature": temperature, "top_k": top_k, "top_p": top_p}
        return self._translate(lines, to, None, source=source, seed=seed, split=split, **options).lines

    def n_best(self, lines: Iterable[str], to: str, n: int, **options: Any) -> list[list[tuple[str, float]]]:
        """For each line, up to `n` translations and their scores, best first. It takes the options of `translate`.

        A score is the log-probability over length ** length_penalty; for a split line, the mean over its parts.
        """
        options.setdefault("beam", max(n, 4))
        return self._translate(lines, to, n, **options).candidates

    def _translate(
        self,
        lines: Iterable[str],
        to: str,
        n_best: int | None,
        source: str | None = None,
        seed: int = 1,
        split: bool = True,
        **options: Any,
    ) -> Translations:
        if isinstance(lines, str):
            raise PolymtError("translate takes a list of lines; put a single one in a list")
        search = check_values(Search, "translate", options)
        if n_best is not None and not 1 <= n_best <= (1 if search.sample else search.beam):
            raise PolymtError(f"the {n_best} best translations need beam search with a beam of at least that size")
        source, to = source and known_language(source, self.languages), known_language(to, self.languages)
        done = translate_lines(self._decoder, list(lines), source, to, search, (seed,), split, n_best)
        for loss, count in done.losses.items():
            warn(f"{count} of {len(done.candidates)} lines {loss}")
        return done
