"""What preparing kept and dropped, and signs of a mislabelled file or a bitext that has slipped."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
import regex

from polymt.core.config.languages import NO_LANGUAGE, are_translations, base_language, modality_of
from polymt.core.console import print_table, say, warn
from polymt.data.formats.base import Row, blank_if_unusable
from polymt.data.prepare.rows import Run
from polymt.data.shards.manifest import MANIFEST, HeldOutSet, PreparedData
from polymt.data.text.identify import label_of, other_language, other_script, script_name
from polymt.data.text.words import MIN_TELLING_SIZE, text_size

Findings = dict[str, str]  # messages, by a key that is the same for repeats of one finding

_SAMPLE_LINES, _MIN_SAMPLE_LINES = 40, 8
_FEWEST_IN_OTHER_SCRIPT, _SHARE_IN_OTHER_SCRIPT = 3, 0.2
_WINDOW, _WINDOWS_IN_A_ROW = 50, 3
_ALIGNED, _UNRELATED = 0.6, 0.3  # correlations of the two sides' lengths within a window
_MAX_SHIFT = 10
_KANA = regex.compile(r"[\p{Hiragana}\p{Katakana}]")

_MAX_EXAMPLES_SHOWN, _MAX_FINDINGS_SHOWN = 30, 5


def diagnose(run: Run, languages: Sequence[str]) -> Findings:
    rows = list(run.rows)
    sample = [blank_if_unusable(row) for row in rows[:: max(1, len(rows) // _SAMPLE_LINES)]]
    return (
        _wrong_scripts(sample, run.names, languages)
        | _wrong_languages(sample, run.names, languages)
        | _slips(rows, run, languages)
    )


def _looks_like(lines: Sequence[str], language: str) -> str | None:
    """The other language that most of the lines are in."""
    telling = [line[:300] for line in lines if text_size(line) >= MIN_TELLING_SIZE][:_SAMPLE_LINES]
    if len(telling) < _MIN_SAMPLE_LINES or label_of(language) is None:
        return None
    ((label, count),) = Counter(other_language(line, language) for line in telling).most_common(1)
    if (label_of(language), label) == ("ja", "zh") and sum(bool(_KANA.search(x)) for x in lines) > len(lines) / 10:
        return None  # the identifier takes lines of kanji alone for Chinese
    return label if 2 * count > len(telling) else None


def _wrong_scripts(sample: list[Row], names: Sequence[str], languages: Sequence[str]) -> Findings:
    findings = {}
    for at, (name, language) in enumerate(zip(names, languages, strict=True)):
        telling = [row[at] for row in sample if text_size(row[at]) >= MIN_TELLING_SIZE]
        scripts = Counter(filter(None, (other_script(line, language) for line in telling)))
        for script, count in scripts.most_common(1):
            if count >= max(_FEWEST_IN_OTHER_SCRIPT, _SHARE_IN_OTHER_SCRIPT * len(telling)):
                findings[f"language {language} {name}"] = (
                    f"{name} is given as {language}, but {count / len(telling):.0%} of a sample is in the script "
                    f"{script_name(script)}. A code can name its script, as in {base_language(language)}-{script}."
                )
    return findings


def _wrong_languages(sample: list[Row], names: Sequence[str], languages: Sequence[str]) -> Findings:
    found = [_looks_like([row[at] for row in sample], language) for at, language in enumerate(languages)]
    findings = {}
    for name, language, label in zip(names, languages, found, strict=True):
        swapped = (label, label_of(language)) in zip(map(label_of, languages), found, strict=True)
        if label:
            hint = " The two seem to be swapped." if swapped else ""
            findings[f"language {language} {name}"] = f"{name} is given as {language}, but looks like {label}.{hint}"
    return findings


def _correlations(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Within each whole window. It is NaN, which proves nothing, where lengths hardly vary."""
    a, b = (side[: len(side) // _WINDOW * _WINDOW].reshape(-1, _WINDOW) for side in (a, b))
    spread = a.std(1) * b.std(1)
    return ((a * b).mean(1) - a.mean(1) * b.mean(1)) / np.where(spread > 0.01, spread, np.nan)


def _slip(a: np.ndarray, b: np.ndarray) -> int | None:
    """The row from which two sides' log lengths stop following each other."""
    correlations = _correlations(a, b)
    low = np.convolve(correlations < _UNRELATED, np.ones(_WINDOWS_IN_A_ROW), "valid") == _WINDOWS_IN_A_ROW
    for window in np.flatnonzero(np.diff(low.astype(int), prepend=0) == 1).tolist():
        start, stop = window * _WINDOW, (window + _WINDOWS_IN_A_ROW) * _WINDOW
        before = correlations[max(window - 2 * _WINDOWS_IN_A_ROW, 0) : window]
        shifts = (np.roll(b[start:stop], shift) for shift in range(-_MAX_SHIFT, _MAX_SHIFT + 1))
        if (before > _ALIGNED).sum() >= _WINDOWS_IN_A_ROW or any(
            _correlations(a[start:stop], shifted).mean() > _ALIGNED for shifted in shifts
        ):
            first = max(start - 3 * _WINDOW, 0)
            gaps = np.abs((a - b)[first:stop] - np.median(a - b))
            return int(first + np.argmin(np.cumsum(gaps - gaps.mean())) + 1) if window else 0
    return None


def _slips(rows: list[Row], run: Run, languages: Sequence[str]) -> Findings:
    if len(languages) < 2 or not are_translations(languages) or len(rows) < _WINDOW * _WINDOWS_IN_A_ROW:
        return {}
    lengths = np.log1p([np.fromiter(map(len, side), float, len(rows)) for side in zip(*rows, strict=True)])
    lengths -= lengths.mean(axis=1, keepdims=True)
    findings = {}
    for at in range(len(languages) if len(languages) > 2 else 1):
        others = np.delete(lengths, at, axis=0)
        if (row := _slip(lengths[at], others[0] if len(others) == 1 else np.median(others, axis=0))) is not None:
            files = " and ".join(dict.fromkeys(run.names)) if len(others) == 1 else f"{run.names[at]} ({languages[at]})"
            findings[f"slip {files}"] = (
                f"{files}: the sides seem to be out of alignment from about line {run.first_line + row:,}, "
                "where their lengths stop following each other."
            )
    return findings


def _print_counts(data: PreparedData) -> None:
    rules = sorted({rule for corpus in data.corpora for rule in corpus.report["dropped"]})
    rows = []
    for corpus in data.corpora:
        report = corpus.report
        counts = [report["read"], report["kept"], *(report["dropped"].get(rule, 0) for rule in rules)]
        rows.append([corpus.name, report["unit"], *(f"{count:,}" for count in counts)])
    print_table("Read, kept and dropped", ["corpus", "unit", "read", "kept", *rules], rows, text_columns=2)
    for corpus in data.corpora:
        if count := corpus.report["removed_sentences"]:
            print(f"{corpus.name}: {count:,} held-out sentences were also taken out of texts that were kept")


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text[:60]) + ("..." if len(text) > 60 else "")


def _print_examples(data: PreparedData) -> None:
    rows = [
        [corpus.name, rule, " | ".join(map(_printable, shown[0][:2]))]
        for corpus in data.corpora
        for rule, shown in sorted(corpus.report["examples"].items())
    ]
    if rows:
        title = f"Examples of what was dropped; {MANIFEST} has more"
        print_table(title, ["corpus", "rule", "text"], rows[:_MAX_EXAMPLES_SHOWN], text_columns=3)


def _print_languages(data: PreparedData) -> None:
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for corpus in data.corpora:
        for language, counts in zip(corpus.languages, corpus.report["text"], strict=True):
            if not modality_of(language):
                totals[language].update(counts)
    rows = [
        [
            code,
            f"{n['pieces']:,}",
            f"{n['pieces'] / max(n['words'], 1):.2f}",
            f"{n['byte_fallbacks'] / n['pieces']:.2%}",
        ]
        for code, n in sorted(totals.items())
    ]
    title = f"Tokens, with a vocabulary of {len(data.tokenizer):,}; a word is what lies between spaces"
    print_table(title, ["language", "tokens", "pieces per word", "byte fallbacks"], rows)
    if unknown := [language for language in sorted(totals) if label_of(language) is None and language != NO_LANGUAGE]:
        say(f"The identifier does not know {', '.join(unknown)}, so that text was not checked or filtered by language.")


def warn_of_overlap(data: PreparedData, held_out: HeldOutSet) -> None:
    if overlap := data.overlap(held_out):
        worst = ", ".join(f"{lines:,} in '{name}'" for name, lines in Counter(overlap).most_common(3))
        more = f", and some in {len(overlap) - 3} more corpora" if len(overlap) > 3 else ""
        warn(f"lines of the {held_out.title} occur in the training data, which flatters its scores: {worst}{more}")


def print_report(data: PreparedData) -> None:
    _print_counts(data)
    _print_examples(data)
    _print_languages(data)
    for corpus in data.corpora:
        findings = corpus.report["findings"]
        for finding in findings[:_MAX_FINDINGS_SHOWN]:
            warn(f"{corpus.name}: {finding}")
        if len(findings) > _MAX_FINDINGS_SHOWN:
            warn(f"{corpus.name}: {MANIFEST} lists {len(findings) - _MAX_FINDINGS_SHOWN:,} more such findings")
    for held_out in data.valid + data.test:
        warn_of_overlap(data, held_out)
