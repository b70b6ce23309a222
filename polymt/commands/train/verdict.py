"""The scores at the end, and what they mean."""

import shlex
from pathlib import Path
from statistics import fmean

from polymt.commands.train.schedule import AFTER, BEFORE, PHRASES, PHRASES_SCORES
from polymt.console import print_table
from polymt.evaluate.table import Row, saved_scores

_LEAST_USEFUL_CHRF, _LEAST_LEAD = 25, 1
_PRETRAINED = "facebook/nllb-200-distilled-600M (200 languages, not for commercial use) or facebook/m2m100_418M (100)"


def _direct(folder: Path) -> dict[tuple[str, str], Row]:
    rows = (row for row in saved_scores(folder) if row["method"] == "direct")
    return {(row["test"], f"{row['source']}-{row['target']}"): row for row in rows}


def _shown(row: Row | None, prefix: str = "") -> str:
    return f"{row[f'{prefix}chrf']:.1f} ({row[f'{prefix}bleu']:.1f})" if row else ""


def print_verdict(run: Path, is_short_of_time: bool, has_init: bool) -> None:
    before, phrases, after = (_direct(run / name) for name in (BEFORE, PHRASES_SCORES, AFTER))
    if not after:
        return
    columns = {title: rows for title, rows in (("before", before), ("phrases", phrases), ("after", after)) if rows}
    rows = [
        [key[1], f"{row['lines']:,}", _shown(row, "copy_"), *(_shown(own.get(key)) for own in columns.values())]
        for key, row in after.items()
    ]
    header = ["direction", "lines", "copying the source", *columns]
    print_table("chrF++ (BLEU) on the test lines, which the model has not seen", header, rows)
    print()
    useless = [
        direction
        for (_, direction), row in after.items()
        if row["chrf"] < max(row["copy_chrf"] + _LEAST_LEAD, _LEAST_USEFUL_CHRF)
    ]
    if useless:
        cause = "The data is too small" + ", or the time too short," * is_short_of_time
        cure = "Add more text." if has_init else f"Start from a pretrained model with --init: {_PRETRAINED}."
        print(f"This model is of no use for {', '.join(useless)}. {cause} to learn that. {cure}")
    elif before and fmean(row["chrf"] for row in after.values()) <= fmean(row["chrf"] for row in before.values()):
        print("Training did not improve on the model that it began with. Keep that, or add more text.")
    elif is_short_of_time:
        print("The time set the limit, so more --minutes should give a better model.")
    if better := [key[1] for key, row in phrases.items() if key in after and row["chrf"] > after[key]["chrf"]]:
        print(
            f"On so little data, phrase-based statistical translation beats the neural model for {', '.join(better)}. "
            f"To use it: polymt translate {shlex.quote(str(run / PHRASES))} --to LANG"
        )
