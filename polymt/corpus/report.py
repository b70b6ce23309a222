"""What preparing kept, dropped and found."""

from collections import Counter, defaultdict

from polymt.config.languages import PIXELS, medium_of
from polymt.console import print_table, say, warn
from polymt.corpus.manifest import MANIFEST, HeldOutSet, PreparedData
from polymt.text.identify import label_of

_MAX_EXAMPLES_SHOWN, _MAX_FINDINGS_SHOWN = 30, 5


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
    return "".join(letter if letter.isprintable() else " " for letter in text[:60]) + "..." * (len(text) > 60)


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
            if not medium_of(language):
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
    if unknown := [language for language in sorted(totals) if label_of(language) is None and language != PIXELS]:
        say(f"The identifier does not know {', '.join(unknown)}, so that text was not checked or filtered by language.")


def warn_of_overlap(data: PreparedData, held_out: HeldOutSet) -> None:
    if overlap := data.overlap(held_out):
        worst = ", ".join(f"{lines:,} in '{name}'" for name, lines in Counter(overlap).most_common(3))
        more = f", and some in {len(overlap) - 3} more corpora" * (len(overlap) > 3)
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
