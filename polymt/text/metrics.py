"""BLEU, chrF++, the off-target rate and error rates."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import regex
from sacrebleu.metrics import BLEU, CHRF

from polymt.config.languages import base_language
from polymt.errors import PolymtError
from polymt.text.identify import off_target_percent

# 13a splits on spaces, and would score a whole clause of these languages as one word.
_BLEU_TOKENIZERS = {"zh": "zh", "yue": "zh", "wuu": "zh", "lzh": "zh", "ja": "ja-mecab", "ko": "ko-mecab"}
_BLEU_TOKENIZERS |= dict.fromkeys(["th", "lo", "km", "my", "bo", "dz", "shn"], "char")


@dataclass(frozen=True)
class Score:
    bleu: float
    chrf: float
    off_target: float | None
    bleu_signature: str
    chrf_signature: str
    lines: int  # those that had a reference


def sacrebleu_metric(name: str, language: str, **options: Any) -> BLEU | CHRF:
    if name == "chrf":
        return CHRF(word_order=2, **options)
    return BLEU(tokenize=_BLEU_TOKENIZERS.get(base_language(language), "13a"), force=True, **options)


@cache
def sentence_scorer(name: str, language: str) -> Callable[[str, str], float]:
    metric = sacrebleu_metric(name, language, **({"effective_order": True} if name == "bleu" else {}))
    return lambda hypothesis, reference: metric.sentence_score(hypothesis, [reference]).score


def error_rates(hypotheses: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """Of words and of characters, in percent. Letter case and punctuation cannot be heard, and do not count."""
    import jiwer

    made, wanted = (
        [" ".join(regex.sub(r"\p{P}", " ", line.lower()).split()) for line in lines]
        for lines in (hypotheses, references)
    )
    return {"wer": 100 * jiwer.wer(wanted, made), "cer": 100 * jiwer.cer(wanted, made)}


def score(
    hypotheses: Sequence[str], references: Sequence[Sequence[str]], language: str, among: Iterable[str] | None = None
) -> Score:
    """`references` holds one list of lines per reference translation. `language` is canonical.

    A blank reference is a missing one, and a line that has none is left out.
    """
    if not hypotheses or any(len(lines) != len(hypotheses) for lines in references):
        counts = ", ".join(str(len(lines)) for lines in references)
        raise PolymtError(f"cannot score {len(hypotheses)} lines against references of {counts} lines")
    scored = [at for at in range(len(hypotheses)) if any(lines[at].strip() for lines in references)]
    if not scored:
        raise PolymtError("every reference is blank")
    hypotheses = [hypotheses[at] for at in scored]
    present: list[Any] = [[lines[at] if lines[at].strip() else None for at in scored] for lines in references]
    bleu, chrf = sacrebleu_metric("bleu", language), sacrebleu_metric("chrf", language)
    return Score(
        bleu=bleu.corpus_score(hypotheses, present).score,
        chrf=chrf.corpus_score(hypotheses, present).score,
        off_target=off_target_percent(hypotheses, language, among),
        bleu_signature=str(bleu.get_signature()),
        chrf_signature=str(chrf.get_signature()),
        lines=len(scored),
    )
