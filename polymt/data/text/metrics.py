"""BLEU, chrF++, the off-target rate and error rates."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import regex
from sacrebleu.metrics import BLEU, CHRF

from polymt.core.config.languages import script_of
from polymt.core.errors import PolymtError
from polymt.data.text.identify import off_target_percent
from polymt.data.text.words import UNSPACED

_LETTER, _HAN = regex.compile(r"\p{L}"), regex.compile(r"\p{Han}")
_KANA, _HANGUL = regex.compile(r"[\p{Hiragana}\p{Katakana}]"), regex.compile(r"\p{Hangul}")
_UNSPACED = regex.compile(rf"[{UNSPACED}]")
_LINES_TO_TELL, _TELLING_SHARE = 500, 0.2  # of the letters, since names in Latin ones take many


@dataclass(frozen=True)
class Score:
    bleu: float
    chrf: float
    off_target: float | None
    bleu_signature: str
    chrf_signature: str
    lines: int  # those that had a reference


def bleu_tokenizer(references: Sequence[str], language: str) -> str:
    """By their script. 13a splits at spaces, and would score a whole clause of Thai or Chinese as one word."""
    text = " ".join(references[:: len(references) // _LINES_TO_TELL + 1])
    letters, unspaced, han, kana, hangul = (
        len(pattern.findall(text)) for pattern in (_LETTER, _UNSPACED, _HAN, _KANA, _HANGUL)
    )
    if hangul > _TELLING_SHARE * letters:
        return "ko-mecab"
    if unspaced <= _TELLING_SHARE * letters:
        return "13a"
    if 2 * (han + kana) < unspaced:
        return "char"
    return "ja-mecab" if kana > _TELLING_SHARE * han or script_of(language) == "Jpan" else "zh"


def sacrebleu_metric(name: str, language: str, references: Sequence[str], **options: Any) -> BLEU | CHRF:
    """It has analysed the references, so score with None in their place."""
    if name == "chrf":
        return CHRF(word_order=2, references=[references])
    return BLEU(tokenize=bleu_tokenizer(references, language), force=True, references=[references], **options)


@cache
def _sentence_metric(bleu_tokenizer: str | None) -> BLEU | CHRF:
    return BLEU(tokenize=bleu_tokenizer, force=True, effective_order=True) if bleu_tokenizer else CHRF(word_order=2)


def sentence_scorer(name: str, language: str) -> Callable[[str, str], float]:
    def score_of(hypothesis: str, reference: str) -> float:
        metric = _sentence_metric(bleu_tokenizer([reference], language) if name == "bleu" else None)
        return metric.sentence_score(hypothesis, [reference]).score

    return score_of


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
    bleu = BLEU(tokenize=bleu_tokenizer([line for lines in references for line in lines], language), force=True)
    chrf = CHRF(word_order=2)
    return Score(
        bleu=bleu.corpus_score(hypotheses, present).score,
        chrf=chrf.corpus_score(hypotheses, present).score,
        off_target=off_target_percent(hypotheses, language, among),
        bleu_signature=str(bleu.get_signature()),
        chrf_signature=str(chrf.get_signature()),
        lines=len(scored),
    )
