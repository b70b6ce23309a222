"""What preparing kept and dropped."""

from collections import Counter

from polymt.console import print_table
from polymt.corpus.manifest import PreparedData


def print_report(data: PreparedData) -> None:
    rules = sorted({rule for corpus in data.corpora for rule in corpus.report["dropped"]})
    rows = []
    tokens: Counter[str] = Counter()
    for corpus in data.corpora:
        report = corpus.report
        counts = [report["read"], report["kept"], *(report["dropped"].get(rule, 0) for rule in rules)]
        rows.append([corpus.name, *(f"{count:,}" for count in counts)])
        tokens.update({language: corpus.count(column)[1] for column, language in enumerate(corpus.languages)})
    print_table("Lines read, kept and dropped", ["corpus", "read", "kept", *rules], rows)
    title = f"Tokens, with a vocabulary of {len(data.tokenizer):,}"
    print_table(title, ["language", "tokens"], [[code, f"{count:,}"] for code, count in sorted(tokens.items())])
