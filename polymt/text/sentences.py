"""Sentence splitting."""

import regex
import sentencex

from polymt.config.languages import base_language

_INNER_STOP = regex.compile(r"\P{Sentence_Terminal}*+.\W*+\w", regex.DOTALL)


def may_have_sentences(text: str) -> bool:
    return _INNER_STOP.match(text) is not None


def split_sentences(text: str, language: str) -> list[str]:
    """Sentences with the spaces that follow them: joined, they are `text` again."""
    if not may_have_sentences(text):
        return [text]
    sentences = sentencex.segment(base_language(language), text)
    return sentences if "".join(sentences) == text else [text]


def sentence_separator(language: str) -> str:
    return "" if base_language(language) in ("zh", "ja", "yue") else " "
