"""A translation memory: people's translations, which are used as they are wherever the source matches exactly."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Self

import regex

from polymt.core.config.languages import are_same_language, language_if_any
from polymt.core.config.recipe import Column
from polymt.core.errors import PolymtError
from polymt.data.formats.base import TextFile
from polymt.data.formats.xml import tmx_units, without_codes
from polymt.data.text.lines import normalize, open_bytes
from polymt.data.text.words import UNIT, has_letters
from polymt.inference.markup.segments import Markup, Segment, takes_its_turn, text_of

MOST_UNITS = 5_000_000


def _key(text: str) -> str:
    return normalize(" ".join(text.split()))


@dataclass(frozen=True)
class Memory:
    translations: dict[str, str] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.translations)

    @classmethod
    def read(cls, path: Path, source: str | None, to: str) -> Self:
        """A unit matches with the markup that its inline codes hold, and without. Of two, the later counts."""
        file, translations = TextFile(path, str(path), "tmx", [Column(to, to, str(path), None)]), {}
        with open_bytes(path) as stream:
            for number, unit in enumerate(tmx_units(stream, file), 1):
                if number > MOST_UNITS:
                    raise PolymtError(f"{path} has over {MOST_UNITS:,} units. Export those of one project.")
                sides = (
                    {language_if_any(code) or "und": seg for code, seg in unit.items()}
                    if isinstance(unit, dict)
                    else {}
                )
                targets = sorted((code for code in sides if are_same_language(code, to)), key=to.__ne__)
                sources = [code for code in sides if code not in targets and are_same_language(code, source or code)]
                for code in sources if targets else ():
                    pair = sides[code], sides[targets[0]]
                    for original, made in (map(without_codes, pair), ("".join(seg.itertext()) for seg in pair)):
                        if made.strip():
                            translations[_key(original)] = made.strip()
        if not translations:
            raise PolymtError(f"{path} has no translations {f'from {source} ' if source else ''}into {to}")
        return cls(translations)

    def of_text(self, text: str) -> str | None:
        """With the spaces that `text` has around it."""
        found = self.translations.get(_key(text))
        return found and text.removesuffix(text.lstrip()) + found + text.removeprefix(text.rstrip())

    def of_segment(self, segment: Segment) -> Segment | None:
        """None also if the translation lacks some of its markup, or has it in an order that cannot work."""
        cuts = [part for part in segment if isinstance(part, Markup) and part.role == "cut"]
        markups = [part for part in segment if isinstance(part, Markup) and part.role != "cut"]
        shown = "".join(part if isinstance(part, str) else " " if part.role == "cut" else part.text for part in segment)
        if not (has_letters(text_of(segment)) and (found := self.of_text(shown))):
            return None
        waiting: dict[str, deque[Markup]] = {}
        for markup in markups:
            waiting.setdefault(markup.text, deque()).append(markup)
        pieces = regex.split(r"(\L<texts>)", found, texts=list(waiting)) if waiting else [found]
        if Counter(pieces[1::2]) != Counter(markup.text for markup in markups):
            return None
        made: Segment = [waiting[piece].popleft() if at % 2 else piece for at, piece in enumerate(pieces)]
        depths = accumulate((part.role == "open") - (part.role == "close") for part in made if isinstance(part, Markup))
        if min(depths, default=0) < 0 or list(filter(takes_its_turn, made)) != list(filter(takes_its_turn, segment)):
            return None
        return _with_cuts(made, cuts) if cuts else made


def _with_cuts(segment: Segment, cuts: Sequence[Markup]) -> Segment | None:
    """Each line gets as many words as the others."""
    words = [
        (at, found.start())
        for at, part in enumerate(segment)
        if isinstance(part, str)
        for found in UNIT.finditer(part)
        if found[0][0].isalnum()
    ]
    if len(words) <= len(cuts):
        return None
    for number in range(len(cuts), 0, -1):
        at, place = words[number * len(words) // (len(cuts) + 1)]
        text = str(segment[at])
        segment[at : at + 1] = [text[:place].rstrip(), cuts[number - 1], text[place:]]
    return segment
