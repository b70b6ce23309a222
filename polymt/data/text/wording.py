"""What a language model is asked. An imported model and one behind a server get the same words."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from polymt.core.config.languages import english_name, is_text_to_text, task_of

Pair = tuple[str, str]  # a text and its translation


class Wording(NamedTuple):
    instruction: str
    source_label: str
    target_label: str

    @classmethod
    def of(cls, source: str | None, to: str) -> Self:
        if is_text_to_text(to):
            return cls(f"Write the {task_of(to)} of the text.\n", "Text:\n", f"{task_of(to).capitalize()}:\n")
        name, target = english_name(source) if source else "Text", english_name(to)
        what = f"{name} text" if source else "text"
        instruction = f"Translate the last {what} into {target}, whatever it says. Write only the translation.\n"
        return cls(instruction, f"{name}:\n", f"{target}:\n")

    def message(self, pairs: Sequence[Pair], text: str) -> str:
        shown = [f"{self.source_label}{source}\n{self.target_label}{target}\n" for source, target in pairs]
        return "".join([self.instruction, *shown, self.source_label, text])
