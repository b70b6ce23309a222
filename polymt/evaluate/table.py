"""Saved scores, and their table."""

import json
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

from polymt.console import print_table

Row = dict[str, Any]
SCORES = "scores.json"
KINDS = ("supervised", "synthetic", "zero-shot", "unknown")


def saved_scores(folder: Path) -> list[Row]:
    return json.loads((folder / SCORES).read_bytes()) if (folder / SCORES).exists() else []


def mean(rows: Sequence[Row], metric: str) -> str:
    values = [row[metric] for row in rows if row[metric] is not None]
    return f"{fmean(values):.1f}" if values else ""


def print_scores(title: str, rows: Sequence[Row], each_direction: bool = True) -> None:
    header = ["direction", "kind", "BLEU", "chrF++", "off-target %", "pivot BLEU", "pivot chrF++"]
    for test, its_rows in groupby(rows, key=lambda row: row["test"]):
        direct: list[Row] = []
        pivoted: dict[tuple[str, str], Row] = {}
        for row in its_rows:
            if row["method"] == "direct":
                direct.append(row)
            else:
                pivoted[row["source"], row["target"]] = row
        direct.sort(key=lambda row: KINDS.index(row["kind"]))
        groups = [(f"{row['source']}-{row['target']}", [row]) for row in direct] if each_direction else []
        for _, same_kind in groupby(direct, key=lambda row: row["kind"]):
            members = list(same_kind)
            groups.append((f"mean of {len(members)}", members))
        lines = []
        for label, members in groups:
            beside = [pivoted[key] for row in members if (key := (row["source"], row["target"])) in pivoted]
            beside = beside if len(beside) == len(members) else []  # a mean over fewer would not compare
            own = [mean(members, metric) for metric in ("bleu", "chrf", "off_target")]
            lines.append([label, members[0]["kind"], *own, mean(beside, "bleu"), mean(beside, "chrf")])
        columns = len(header) if pivoted else len(header) - 2
        print_table(f"{title}: {test}", header[:columns], [line[:columns] for line in lines], text_columns=2)
