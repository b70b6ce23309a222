"""The two libraries that turn text into ids: SentencePiece for vocabularies trained here, `tokenizers` for the rest."""

import os
from functools import lru_cache
from pathlib import Path
from typing import Protocol

import sentencepiece

from polymt.text.palette import PALETTE_FILE, Palette
from polymt.text.pieces import SPACE, Pieces

MODEL_FILE, JSON_FILE = "sentencepiece.model", "tokenizer.json"

# How a byte-level vocabulary writes a space, and the bytes that would break a line.
_BYTE_LEVEL_SIGNS = str.maketrans("\u0120\u0100\u010a\u010d", f"{SPACE}\0\n\r")


class Backend(Protocol):
    names: list[str]
    spellings: list[str]  # the names, with the same sign for a space in every vocabulary
    special: set[int]

    def encode(self, lines: list[str]) -> list[list[int]]: ...

    def decode(self, texts: list[list[int]]) -> list[str]: ...

    def table(self) -> Pieces: ...


class _SentencePiece:
    def __init__(self, content: bytes) -> None:
        self._content, self._model = content, sentencepiece.SentencePieceProcessor(model_proto=content)
        ids = range(len(self._model))
        self.names = self.spellings = self._model.id_to_piece(list(ids))
        self.special = {id_ for id_ in ids if self._model.is_control(id_)} | {self._model.unk_id()}

    def encode(self, lines: list[str]) -> list[list[int]]:
        if len(lines) <= 1:  # a batch would start a thread
            return list(map(self._model.encode, lines))
        return self._model.encode(lines, num_threads=1)

    def decode(self, texts: list[list[int]]) -> list[str]:
        if len(texts) == 1:
            return [self._model.decode(texts[0])]  # a batch would start a thread
        return self._model.decode(texts, num_threads=1) if texts else []

    def table(self) -> Pieces:
        return Pieces.from_sentencepiece(self._content)


class _Tokenizers:
    def __init__(self, content: bytes) -> None:
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # each worker has its own core
        self._content = content
        table = self.table()
        self._model, self.names, special = table.encoder(), table.names, table.special
        self.spellings = [x.translate(_BYTE_LEVEL_SIGNS) for x in self.names] if table.is_byte_level else self.names
        if table.is_wordpiece:
            self.spellings = [name[2:] if name.startswith("##") else SPACE + name for name in self.names]
        self.special = {id_ for id_, name in enumerate(self.names) if name in special}

    def encode(self, lines: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._model.encode_batch_fast(lines, add_special_tokens=False)]

    def decode(self, texts: list[list[int]]) -> list[str]:
        return self._model.decode_batch([[id_ for id_ in ids if id_ not in self.special] for ids in texts])

    def table(self) -> Pieces:
        return Pieces.from_json(self._content)


@lru_cache(maxsize=4)  # a large vocabulary takes seconds
def _backend(name: str, content: bytes) -> Backend:
    if name == PALETTE_FILE:
        return Palette(content)
    return _SentencePiece(content) if name == MODEL_FILE else _Tokenizers(content)


def backend_of(path: Path) -> Backend:
    return _backend(path.name, path.read_bytes())
