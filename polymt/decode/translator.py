"""The public way to translate."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Self

from polymt.config.languages import known_language
from polymt.config.load import check_values
from polymt.config.schema import Search
from polymt.console import warn
from polymt.decode.decoder import Decoder
from polymt.decode.lines import translate_lines
from polymt.errors import PolymtError
from polymt.model.find import find_model


class Translator:
    """Make one with `Translator.load`."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder

    @classmethod
    def load(cls, model: str | PathLike[str], *, device: str = "auto") -> Self:
        """`model` is a run folder, a stage's folder or a checkpoint. `device` is auto, cpu or cuda."""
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
    ) -> list[str]:
        """One translation for each line. An empty line stays empty.

        `source`, the lines' language, tells how to split those that are too long for the model into sentences.
        `beam=1` is greedy search. With `sample`, each translation is drawn at random, as `seed` decides.
        """
        if isinstance(lines, str):
            raise PolymtError("translate takes a list of lines; put a single one in a list")
        options = {"beam": beam, "length_penalty": length_penalty, "sample": sample, "temperature": temperature}
        search = check_values(Search, "translate", options | {"top_k": top_k, "top_p": top_p})
        source = source and known_language(source, self.languages)
        done = translate_lines(self._decoder, list(lines), source, known_language(to, self.languages), search, (seed,))
        if done.cut_off:
            warn(f"{done.cut_off} of {len(done.lines)} translations reached the length limit, and were cut off")
        return done.lines
