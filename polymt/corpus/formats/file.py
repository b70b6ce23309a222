"""What every reader is told about its file, and how they find the columns that the recipe means."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from babel import Locale

from polymt.config.entries import Column
from polymt.config.languages import language_if_any
from polymt.errors import PolymtError

Row = Sequence[str]
MALFORMED = "\0"  # opens each side of a row that is to be dropped; no reader passes it in text

_BY_SUFFIX = {"json": "jsonl", "ndjson": "jsonl", "sgm": "seg", "xml": "seg"}
_BY_SUFFIX |= {name: name for name in ("tsv", "csv", "jsonl", "parquet", "tmx")}


def format_of(name: str) -> str:
    suffixes = [suffix for suffix in name.lower().split(".")[1:] if suffix not in ("gz", "xz", "bz2", "zst")]
    return _BY_SUFFIX.get(suffixes[-1], "text") if suffixes else "text"


@cache
def _codes_by_english_name() -> dict[str, str]:
    return {name.lower(): code for code, name in Locale("en").languages.items()}


def _language_named(label: str) -> str | None:
    return language_if_any(_codes_by_english_name().get(label, label))


@dataclass(frozen=True)
class TextFile:
    path: Path
    name: str  # as the user knows it
    format: str
    columns: list[Column]
    encoding: str = "utf-8"
    delimiter: str | None = None
    drops_malformed: bool = False

    def malformed(self, line: int, problem: str, text: str) -> Row:
        if not self.drops_malformed:
            raise PolymtError(
                f"{self.name}:{line}: {problem}. In a corpus, `clean: {{malformed: true}}` drops such rows."
            )
        return [MALFORMED + text[:200].encode(errors="replace").decode()] * len(self.columns)

    def places(self, labels: Sequence[str]) -> list[int | None]:
        """Where each column is among a header's or record's labels, whatever their letter case."""
        plain = [label.strip().lower() for label in labels]
        places = []
        for column in self.columns:
            if isinstance(column.key, str):
                found = [at for at, label in enumerate(plain) if label == column.key.strip().lower()]
            else:
                found = [at for at, label in enumerate(plain) if _language_named(label) == column.language]
                if len(self.columns) == 1 and "text" in plain:
                    found = [plain.index("text")]  # beside which `id` is not Indonesian
            if len(found) > 1:
                twins = " and ".join(f"'{labels[at]}'" for at in found)
                raise PolymtError(f"{self.name}: both {twins} could be {column.written}. Choose with `columns`.")
            places.append(found[0] if found else None)
        return places

    def not_found(self, places: Sequence[int | None], labels: Iterable[str], line: int = 1) -> PolymtError:
        wanted = [str(c.key or c.written) for c, place in zip(self.columns, places, strict=True) if place is None]
        shown = ", ".join(repr(label[:30]) for label in list(labels)[:12]) or "nothing"
        numbered = self.format in ("tsv", "csv")
        example = ", ".join(f"{column.written}: {'COLUMN' if numbered else 'NAME'}" for column in self.columns[:2])
        return PolymtError(
            f"{self.name}:{line}: found no {' or '.join(wanted)} among {shown}. Say where each language is, by name"
            f"{' or number from 1' * numbered}: `columns: {{{example}}}`."
        )
