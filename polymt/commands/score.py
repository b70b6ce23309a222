"""Scoring a file of translations."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from polymt.config.entries import Reading
from polymt.config.languages import canonical
from polymt.console import warn
from polymt.corpus.loose import read_side_by_side
from polymt.errors import PolymtError
from polymt.text.identify import off_target_percent
from polymt.text.metrics import score

_SUSPECT_REFERENCES = 50  # percent off target


def print_score(
    hypothesis: Path,
    references: Sequence[Path],
    code: str,
    sources: Sequence[tuple[str, Path]],  # one, or none
    reading: Reading,
    as_json: bool,
) -> None:
    language = canonical(code)
    texts = [*((language, path) for path in (hypothesis, *references)), *((canonical(x), path) for x, path in sources)]
    if not (rows := read_side_by_side(texts, reading)):
        raise PolymtError(f"{hypothesis} is empty")
    made, *columns = zip(*rows, strict=True)
    wanted, copied = columns[: len(references)], columns[len(references) :]
    result, copy = score(made, wanted, language), score(copied[0], wanted, language) if copied else None
    if left_out := len(rows) - result.lines:
        warn(f"{left_out:,} of {len(rows):,} lines have no reference, and are not scored")
    if (floor := off_target_percent(wanted[0], language) or 0) > _SUSPECT_REFERENCES:
        warn(f"{floor:.0f}% of {references[0]} does not look like {language} either. Check --lang and its script.")
    if as_json:
        print(json.dumps(asdict(result) | ({"copy_bleu": copy.bleu, "copy_chrf": copy.chrf} if copy else {})))
        return
    print(f"BLEU        {result.bleu:6.2f}  {result.bleu_signature}")
    print(f"chrF++      {result.chrf:6.2f}  {result.chrf_signature}")
    print("off-target  " + ("unknown" if result.off_target is None else f"{result.off_target:6.2f}%"))
    if copy:
        print(f"Copying the source scores {copy.bleu:.2f} BLEU and {copy.chrf:.2f} chrF++.")
