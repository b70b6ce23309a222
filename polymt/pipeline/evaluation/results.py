"""Saved results, and their tables."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from polymt.core.console import print_table
from polymt.core.errors import Damaged
from polymt.core.files import read_json, write_bytes, write_json
from polymt.pipeline.evaluation.bootstrap import FEWEST_LINES, METRICS, half_width

ScoreRow = dict[str, Any]
SCORES, RESAMPLES = "scores.json", "resamples.npy"
KINDS = ("supervised", "synthetic", "zero-shot", "unknown")
NAMES = {"bleu": "BLEU", "chrf": "chrF++", "spbleu": "spBLEU", "comet": "COMET"}
NAMES |= {"copy_bleu": "copy BLEU", "copy_chrf": "copy chrF++"}  # what the source itself scores
NAMES |= {"wer": "WER", "cer": "CER", "shuffled_chrf": "shuffled chrF++", "shuffled_cer": "shuffled CER"}
NAMES |= {"off_target": "off-target %", "identifier_error": "identifier's error %"}
MOST_DIRECTIONS_LISTED = 200
_IN_EVERY_ROW = {"test", "source", "target", "method", "pivot", "kind", "bleu", "chrf", "references"}


@dataclass(frozen=True)
class Results:
    rows: list[ScoreRow]
    resamples: np.ndarray | None = None  # [rows, metrics, resamples]
    retrieval: list[ScoreRow] = field(default_factory=list)
    perplexity: list[ScoreRow] = field(default_factory=list)

    @classmethod
    def load(cls, folder: Path) -> "Results":
        rows = saved_scores(folder)
        try:
            resamples = np.load(folder / RESAMPLES, mmap_mode="r") if rows and (folder / RESAMPLES).exists() else None
        except (ValueError, EOFError):
            raise Damaged(f"{folder / RESAMPLES} is damaged, or cut short") from None
        return cls(rows, resamples)

    def save(self, folder: Path) -> None:
        for name in ("retrieval", "perplexity"):
            if getattr(self, name):
                write_json(folder / f"{name}.json", getattr(self, name))
        if self.resamples is not None:
            np.save(content := io.BytesIO(), self.resamples)
            write_bytes(folder / RESAMPLES, content.getvalue())
        write_json(folder / SCORES, self.rows)

    def places(self, test: str, method: str) -> dict[tuple[str, str], int]:
        chosen = ((at, row) for at, row in enumerate(self.rows) if (row["test"], row["method"]) == (test, method))
        return {(row["source"], row["target"]): at for at, row in chosen}

    def can_resample(self, places: Sequence[int]) -> bool:
        return all(self.rows[at].get("lines", FEWEST_LINES) >= FEWEST_LINES for at in places)

    def shown(self, places: Sequence[int], key: str) -> str:
        """The mean of those rows, with half its 95% interval."""
        text = mean([self.rows[at] for at in places], key)
        if text and key in METRICS and self.resamples is not None and self.can_resample(places):
            return f"{text} ±{half_width(self.resamples[places, METRICS.index(key)].mean(0)):.1f}"
        known = sum(self.rows[at].get(key) is not None for at in places)
        return f"{text} (of {known})" if 0 < known < len(places) else text


@dataclass(frozen=True)
class ResultTable:
    title: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int = 1


def saved_scores(folder: Path) -> list[ScoreRow]:
    rows = read_json(folder / SCORES) if (folder / SCORES).exists() else []
    if not (isinstance(rows, list) and all(isinstance(row, dict) and row.keys() >= _IN_EVERY_ROW for row in rows)):
        raise Damaged(f"{folder / SCORES} is damaged, or was not written by polymt")
    return rows


def mean(rows: Sequence[ScoreRow], metric: str) -> str:
    values = [row[metric] for row in rows if row.get(metric) is not None]
    return f"{fmean(values):.1f}" if values else ""


def groups_of(direct: Sequence[ScoreRow], pivot: str | None) -> dict[str, list[tuple[str, str]]]:
    """The directions that means are taken over."""
    groups: dict[str, list[tuple[str, str]]] = {}
    for row in sorted(direct, key=lambda row: KINDS.index(row["kind"])):
        label = {"supervised": "with bitext", "unknown": "unknown"}.get(row["kind"], "without bitext")
        groups.setdefault(label, []).append((row["source"], row["target"]))
    for label, side in ((f"into {pivot}", "target"), (f"out of {pivot}", "source")):
        if members := [(row["source"], row["target"]) for row in direct if row[side] == pivot]:
            groups[label] = members
    return groups


def score_table(
    results: Results, test: str, pivot: str | None, each_direction: bool, means: bool = True
) -> ResultTable:
    direct, pivoted = results.places(test, "direct"), results.places(test, "pivot")
    rows = sorted((results.rows[at] for at in direct.values()), key=lambda row: KINDS.index(row["kind"]))
    groups = {f"{row['source']}-{row['target']}": [(row["source"], row["target"])] for row in rows if each_direction}
    groups |= {f"{label} ({len(members)})": members for label, members in groups_of(rows, pivot).items() if means}
    keys = [key for key in NAMES if any(key in row for row in rows)]
    pivot_keys = METRICS if pivoted else ()
    lines = []
    for label, members in groups.items():
        of_group = [direct[member] for member in members]
        beside = (
            [pivoted[member] for member in members] if all(map(pivoted.__contains__, members)) else []
        )  # or no fair mean
        kinds = ", ".join(dict.fromkeys(results.rows[at]["kind"] for at in of_group))
        scores = [results.shown(of_group, key) for key in keys] + [results.shown(beside, key) for key in pivot_keys]
        lines.append([label, kinds, *scores])
    header = ["directions", "kind", *(NAMES[key] for key in keys), *(f"pivot {NAMES[key]}" for key in pivot_keys)]
    flag = (
        f" ({overlap:,} or more of its lines occur in the training data)" if (overlap := rows[0].get("overlap")) else ""
    )
    return ResultTable(test + flag, header, lines, text_columns=2)


def tests_of(rows: Sequence[ScoreRow]) -> list[str]:
    return list(dict.fromkeys(row["test"] for row in rows))


def other_tables(results: Results) -> list[ResultTable]:
    tables = []
    for test in tests_of(results.retrieval):
        of_test = [row for row in results.retrieval if row["test"] == test]
        sources = dict.fromkeys(row["source"] for row in of_test)
        rows = [[code, mean([row for row in of_test if row["source"] == code], "accuracy")] for code in sources]
        title = f"{test}, sentence retrieval among {of_test[0]['lines']:,} lines"
        tables.append(ResultTable(title, ["from", "accuracy %"], [*rows, ["mean", mean(of_test, "accuracy")]]))
    if results.perplexity:
        rows = [
            [row["test"], row["language"], f"{row['perplexity']:.2f}", f"{row['bits_per_character']:.3f}"]
            for row in results.perplexity
        ]
        tables.append(ResultTable("perplexity", ["set", "language", "perplexity", "bits per character"], rows, 2))
    return tables


def print_results(title: str, results: Results, pivot: str | None = None, each_direction: bool = True) -> None:
    listed = each_direction and len(results.rows) <= MOST_DIRECTIONS_LISTED
    for table in [
        *(score_table(results, test, pivot, listed) for test in tests_of(results.rows)),
        *other_tables(results),
    ]:
        print_table(f"{title}: {table.title}", table.header, table.rows, table.text_columns)
