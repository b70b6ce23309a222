"""Text to ids and back, and the special ids that mark languages and noise."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import regex
import sentencepiece

from polymt.config.recipe import TokenizerSpec
from polymt.errors import Damaged, PolymtError
from polymt.files import checksum, read_versioned, write_json, written_aside
from polymt.text.lines import normalize

FORMAT = 1
BOS, PAD, EOS, UNK = range(4)  # the order that transformers' MBart, Bart and M2M100 expect
SENTINELS = 100
MODEL_FILE, SCHEME_FILE = "sentencepiece.model", "scheme.json"

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
# In scripts without spaces a piece counts as a word. E3 to E9 open the UTF-8 of kana and Han characters.
_WORD_START = regex.compile(rf"[\u2581{_UNSPACED}]|<0xE[3-9]>")


@dataclass(frozen=True)
class Frame:
    """The ids around a source text, and those that open the decoder's input after its `</s>`."""

    before_source: tuple[int, ...]
    after_source: tuple[int, ...]
    forced: tuple[int, ...]


class Tokenizer:
    overhead = 2  # ids that a frame adds to a text, on either side

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        scheme = read_versioned(folder / SCHEME_FILE, FORMAT)
        self.fingerprint: str = scheme["checksum"]
        if checksum(folder / MODEL_FILE) != self.fingerprint:
            raise Damaged(f"{folder / MODEL_FILE} is damaged: its checksum has changed")
        self._pieces = sentencepiece.SentencePieceProcessor(model_file=str(folder / MODEL_FILE))
        self.tags: dict[str, int] = scheme["tags"]
        self.mask: int = scheme["mask"]

    def __len__(self) -> int:
        return len(self._pieces)

    @property
    def languages(self) -> list[str]:
        return sorted(self.tags)

    def frame(self, target: str) -> Frame:
        return Frame(before_source=(self.tags[target],), after_source=(EOS,), forced=(self.tags[target],))

    def encode(self, lines: Iterable[str]) -> list[list[int]]:
        return self.encode_normalized([normalize(line) for line in lines])

    def encode_normalized(self, lines: list[str]) -> list[list[int]]:
        return self._pieces.encode(lines, num_threads=1)

    def decode(self, ids: Sequence[int]) -> str:
        return self._pieces.decode(list(ids))

    def decode_all(self, texts: list[list[int]]) -> list[str]:
        return self._pieces.decode(texts, num_threads=1) if texts else []

    def pieces(self) -> list[str]:
        return self._pieces.id_to_piece(list(range(len(self))))

    @cached_property
    def starts_word(self) -> np.ndarray:
        return np.array([bool(_WORD_START.match(piece)) for piece in self.pieces()])

    @cached_property
    def follows_space(self) -> np.ndarray:
        return np.array([piece.startswith("\u2581") for piece in self.pieces()])

    @cached_property
    def is_byte(self) -> np.ndarray:
        return np.array(self._pieces.is_byte(list(range(len(self)))))

    @cached_property
    def never_generated(self) -> list[int]:
        """Ids that are not text, and the bytes that would break a line in two."""
        control = [id_ for id_ in range(len(self)) if self._pieces.is_control(id_) and id_ != EOS]
        return sorted([*control, UNK, *self._pieces.piece_to_id(["<0x00>", "<0x0A>", "<0x0D>"])])

    @classmethod
    def train(cls, lines: Sequence[str], languages: Iterable[str], spec: TokenizerSpec, folder: Path) -> Self:
        tags = {language: f"<2{language}>" for language in sorted(languages)}
        # Control symbols, unlike user-defined ones, never match typed text.
        symbols = ["<mask>", "<bt>", *(f"<extra_id_{n}>" for n in range(SENTINELS)), *tags.values()]
        model = _train_pieces(lines, symbols, spec)
        ids = sentencepiece.SentencePieceProcessor(model_proto=model).piece_to_id
        with written_aside(folder) as aside:
            aside.mkdir()
            (aside / MODEL_FILE).write_bytes(model)
            scheme = {
                "format": FORMAT,
                "checksum": checksum(aside / MODEL_FILE),
                "tags": {language: ids(tag) for language, tag in tags.items()},
                "mask": ids("<mask>"),
            }
            write_json(aside / SCHEME_FILE, scheme)
        return cls(folder)


def _train_pieces(lines: Sequence[str], symbols: list[str], spec: TokenizerSpec) -> bytes:
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            # The trainer skips long lines, so they go in as parts.
            sentence_iterator=(line[at : at + 1000] for line in lines for at in range(0, len(line), 1000)),
            model_writer=model,
            model_type={"character": "char"}.get(spec.type, spec.type),
            vocab_size=spec.vocab_size,
            hard_vocab_limit=False,
            normalization_rule_name="identity",  # the default rewrites Persian, Thai and Chinese
            byte_fallback=True,
            character_coverage=0.9999,
            control_symbols=symbols,
            bos_id=BOS,
            pad_id=PAD,
            eos_id=EOS,
            unk_id=UNK,
            num_threads=8,  # fixed, because unigram's sums depend on it
            minloglevel=2,
        )
    except RuntimeError as error:
        needed = regex.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error))
        reason = f"its characters and special ids alone need {needed[1]}" if needed else str(error)
        raise PolymtError(f"cannot train a tokenizer with vocab_size {spec.vocab_size}: {reason}") from None
    return model.getvalue()
