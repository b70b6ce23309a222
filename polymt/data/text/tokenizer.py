"""Text to ids and back, by SentencePiece or `tokenizers`, and the special ids that mark languages and noise."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
import regex
import sentencepiece

from polymt.core.config.languages import language_in, modality_of
from polymt.core.config.recipe import TokenizerSpec
from polymt.core.errors import Damaged, PolymtError
from polymt.core.files import atomic_write, checksum, read_versioned, write_json
from polymt.core.ragged import Ragged
from polymt.core.registry import TOKENIZER_TYPES
from polymt.data.text.lines import normalize
from polymt.data.text.pieces import BYTES, EOS, SPACE, UNK, Pieces
from polymt.data.text.template import PromptTemplate, SpecialTokens, prompt_for
from polymt.data.text.train_pieces import train_pieces
from polymt.data.text.wording import Wording
from polymt.data.text.words import UNSPACED

MODEL_FILE, JSON_FILE = "sentencepiece.model", "tokenizer.json"

# How a byte-level vocabulary writes a space, and the bytes that would break a line.
_BYTE_LEVEL_SIGNS = str.maketrans("\u0120\u0100\u010a\u010d", f"{SPACE}\0\n\r")

FORMAT = 3
TEMPLATE_FILE, TARGET_FILE = "scheme.json", "target-tokenizer.json"

ORIGINAL = "original"  # in an imported tokenizer's folder: its files as transformers writes them
ORDER = "original-order.json"  # beside it: polymt's id for each of the original model's rows
_SENTINELS = [f"<extra_id_{n}>" for n in range(100)]
_SYNTHETIC_TAG = "<bt>"
# In scripts without spaces a piece counts as a word. E3 to E9 open the UTF-8 of kana and Han characters.
_WORD_START = regex.compile(rf"[{SPACE}{UNSPACED}]|<0xE[3-9]>")
# As Moses normalises them.
_PLAIN_SIGNS = dict.fromkeys(map(ord, "“”„«»"), '"') | dict.fromkeys(map(ord, "‘’‚´"), "'")
_PLAIN_SIGNS |= str.maketrans({"–": "-", "—": " - ", "…": "...", "\xa0": " "})
_NLLB_TAG = regex.compile(r"[a-z]{3}_[A-Z][a-z]{3}")
_LINE_BREAK = regex.compile(r"[\0\n\r]|^<0x0[0AD]>$")


class Vocabulary(Protocol):
    names: list[str]
    spellings: list[str]  # the names, with the same sign for a space in every vocabulary
    special: set[int]
    fixed_length: int | None

    def encode(self, lines: list[str]) -> list[list[int]]: ...

    def decode(self, texts: list[list[int]]) -> list[str]: ...

    def table(self) -> Pieces: ...


class _SentencePiece:
    fixed_length: int | None = None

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
    fixed_length: int | None = None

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
def _vocabulary(name: str, content: bytes) -> Vocabulary:
    if (kind := name.removesuffix(".json")) in TOKENIZER_TYPES:
        return TOKENIZER_TYPES[kind](content)
    return _SentencePiece(content) if name == MODEL_FILE else _Tokenizers(content)


def _vocabulary_in(path: Path) -> Vocabulary:
    return _vocabulary(path.name, path.read_bytes())


class Tokenizer:
    overhead = 2  # the most ids that the template adds to a text, on either side; a source tag may add one

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        saved = read_versioned(folder / TEMPLATE_FILE, FORMAT)
        del saved["format"]
        self.fingerprint: str = saved.pop("checksum")
        self.file = folder / saved.pop("file")
        if checksum(self.file) != self.fingerprint:
            raise Damaged(f"{self.file} is damaged: its checksum has changed")
        self.template, self._vocabulary = PromptTemplate(**saved), _vocabulary_in(self.file)
        self.tags, self.mask = self.template.tags, self.template.mask
        self._lacking: dict[str, bool] = {}
        self._in_words = lru_cache(maxsize=1024)(self._asking_in_words)
        self.overhead = max(self.overhead, len(self.template.encoder.split()) - 1)
        if self.template.uses_prompts:
            self.overhead = 1 + max(len(self.special_tokens(code, code).before_source) for code in self.tags)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.folder,)

    def __len__(self) -> int:
        return len(self._vocabulary.names) - self.template.absent

    @property
    def languages(self) -> list[str]:
        return sorted(self.tags)

    @property
    def needs_source(self) -> bool:
        return "source" in self.template.encoder or self.template.uses_prompts

    @property
    def fixed_length(self) -> int | None:
        """The tokens in every text, for a vocabulary that spells out files."""
        return self._vocabulary.fixed_length

    def derives_from(self, other: "Tokenizer") -> bool:
        return other.fingerprint in (self.fingerprint, self.template.base)

    def special_tokens(self, source: str | None, target: str) -> SpecialTokens:
        if self.template.chat:
            return self._in_words(source, target)
        if source and modality_of(source):
            source = language if (language := language_in(source)) in self.tags else target
        if source is None and self.needs_source:
            raise PolymtError("this model must be told the input's language: give --from, or `source` in Python")
        ids = {"source": [self.tags[source or target]], "target": [self.tags[target]], "end": [EOS]}
        if self.template.uses_prompts:
            (ids["prompt"],) = self.encode([prompt_for(source or target, target)])
        parts = (*self.template.encoder.split("text"), self.template.decoder)
        before, after, prefix = (
            tuple(n for word in part.split() for n in ids.get(word) or [self.id_of(word)]) for part in parts
        )
        return SpecialTokens(before, after, prefix)

    def _asking_in_words(self, source: str | None, target: str) -> SpecialTokens:
        """The reply is begun for the model, which leaves it no room for a preamble. Text in one language is plain."""
        if source == target:
            return SpecialTokens(
                (), (), (EOS if self.template.decoder == "end" else self.id_of(self.template.decoder),)
            )
        instruction, source_label, target_label = Wording.of(source, target)
        before, after = (tuple(map(self.id_of, pieces)) for pieces in self.template.chat)
        texts = [instruction + source_label, target_label, f"\n{target_label}", f"\n{source_label}"]
        opening, reply, after_source, after_target = map(tuple, self._vocabulary.encode(texts))
        return SpecialTokens(before + opening, after + reply[:-1], reply[-1:], (after_source, after_target))

    def encode(self, lines: Iterable[str], language: str | None = None) -> list[list[int]]:
        return self.encode_normalized([normalize(line) for line in lines], language)

    def encode_normalized(self, lines: list[str], language: str | None = None) -> list[list[int]]:
        """Only Marian's pieces depend on the `language`."""
        lines = list(map(self.as_trained, lines)) if self._is_nllb else lines
        encoded = (self._target_vocabulary if language in self.template.target_side else self._vocabulary).encode(lines)
        count = len(self)
        return [[id_ if id_ < count else UNK for id_ in ids] for ids in encoded] if self.template.absent else encoded

    def encode_in_bulk(self, lines: list[str], language: str) -> Ragged:
        """As `encode_normalized`. polymt's own pieces never span a space, so each distinct word is encoded once."""
        if not isinstance(self._vocabulary, _SentencePiece) or not lines:
            return Ragged.of(self.encode_normalized(lines, language))
        import pyarrow.compute

        by_line = pyarrow.compute.split_pattern(pyarrow.array(lines, pyarrow.large_string()), " ")
        words = by_line.values.dictionary_encode()
        pieces = Ragged.of(self._vocabulary.encode(words.dictionary.to_pylist())).take(words.indices.to_numpy())
        return Ragged(pieces.tokens, np.add.reduceat(pieces.lengths, by_line.offsets.to_numpy()[:-1]))

    @cached_property
    def _plain_signs(self) -> dict[int, str]:
        return {sign: plain for sign, plain in _PLAIN_SIGNS.items() if self.lacks(chr(sign))}

    @cached_property
    def _is_nllb(self) -> bool:
        return any(_NLLB_TAG.fullmatch(self.pieces()[id_]) for id_ in self.tags.values())

    def as_trained(self, line: str) -> str:
        """NLLB's training text had its punctuation normalised."""
        return normalize(line.translate(_PLAIN_SIGNS)) if self._is_nllb else line

    def with_known_punctuation(self, line: str) -> str:
        """Curly quotes and dashes become plain for a model that never saw them."""
        return line if line.isascii() or self.fixed_length else line.translate(self._plain_signs)

    def lacks(self, character: str) -> bool:
        """Whether it is <unk>, or is only spelt in bytes."""
        if character not in self._lacking:
            (ids,) = self.encode([f"a{character}"])
            self._lacking[character] = UNK in ids or self.is_byte[ids].sum() > self.is_byte[self.encode(["a"])[0]].sum()
        return self._lacking[character]

    @cached_property
    def _target_vocabulary(self) -> Vocabulary:
        return _vocabulary_in(self.folder / TARGET_FILE)

    def id_of(self, piece: str) -> int:
        return self._ids[piece]

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {piece: id_ for id_, piece in enumerate(self.pieces())}

    def decode(self, ids: Sequence[int]) -> str:
        return self.decode_all([list(ids)])[0]

    def decode_all(self, texts: list[list[int]]) -> list[str]:
        lines = self._vocabulary.decode(texts)
        return [_LINE_BREAK.split(line, 1)[0] for line in lines] if self.template.chat else lines

    def pieces(self) -> list[str]:
        return self._pieces

    @cached_property
    def _pieces(self) -> list[str]:
        return self._vocabulary.names[: len(self)]

    @cached_property
    def _spellings(self) -> list[str]:
        return self._vocabulary.spellings[: len(self)]

    def table(self) -> Pieces:
        """With the absent pieces."""
        return self._vocabulary.table()

    def target_table(self) -> Pieces | None:
        return self._target_vocabulary.table() if self.template.target_side else None

    @cached_property
    def _special_ids(self) -> dict[str, int]:
        return {self.pieces()[id_]: id_ for id_ in self._vocabulary.special}

    @cached_property
    def sentinels(self) -> list[int]:
        """Of imported tokenizers, only T5's have any, and none has a `synthetic_tag`."""
        return [self._special_ids[name] for name in _SENTINELS if name in self._special_ids]

    @property
    def synthetic_tag(self) -> int | None:
        return self._special_ids.get(_SYNTHETIC_TAG)

    @cached_property
    def text_ids(self) -> np.ndarray:
        return np.setdiff1d(np.arange(len(self)), [EOS, *self.never_generated])

    @cached_property
    def starts_word(self) -> np.ndarray:
        return np.array([bool(_WORD_START.match(piece)) for piece in self._spellings])

    @cached_property
    def follows_space(self) -> np.ndarray:
        return np.array([piece.startswith(SPACE) for piece in self._spellings])

    @cached_property
    def is_byte(self) -> np.ndarray:
        return np.fromiter(map(set(BYTES).__contains__, self.pieces()), bool)

    @cached_property
    def never_generated(self) -> list[int]:
        """Ids that are not text, and those that would break a line in two."""
        breaking = {id_ for id_, piece in enumerate(self._spellings) if _LINE_BREAK.search(piece)}
        return sorted((self._vocabulary.special | breaking) - {EOS})

    @cached_property
    def line_ends(self) -> tuple[list[int], list[int]]:
        """The other ids with which a language model ends a line; and those that have text before such an end."""
        if not self.template.chat:
            return [], []
        before = {id_: _LINE_BREAK.split(self._spellings[id_], 1)[0] for id_ in self.never_generated}
        with_text = [id_ for id_, text in before.items() if text.strip(SPACE) and id_ not in self._vocabulary.special]
        return sorted(before.keys() - {*with_text}), with_text

    @classmethod
    def _saved(
        cls, file: str, content: bytes, template: PromptTemplate, folder: Path, target: Pieces | None = None
    ) -> Self:
        with atomic_write(folder) as temporary:
            temporary.mkdir()
            if target:
                (temporary / TARGET_FILE).write_bytes(target.to_json().encode())
            (temporary / file).write_bytes(content)
            identity = {"format": FORMAT, "file": file, "checksum": checksum(temporary / file)}
            write_json(temporary / TEMPLATE_FILE, identity | asdict(template))
        return cls(folder)

    @classmethod
    def from_table(
        cls, table: Pieces, tags: dict[str, str], template: PromptTemplate, folder: Path, target: Pieces | None = None
    ) -> Self:
        """`tags` names each language's piece. The ids in `template` are replaced by the table's.

        `target` has the scores by which the `target_side` is cut into the same pieces.
        """
        ids = {name: id_ for id_, name in enumerate(table.names)}
        template = replace(
            template,
            tags={language: ids[tag] for language, tag in tags.items()},
            mask=ids.get("<mask>", ids.get("[MASK]")),
        )
        if target and target.scores and table.scores:
            target = replace(
                table, scores=target.scores, steps=table.steps | {"normalizer": target.steps["normalizer"]}
            )
        return cls._saved(JSON_FILE, table.to_json().encode(), template, folder, target)

    @classmethod
    def train(cls, lines: Sequence[str], languages: Iterable[str], spec: TokenizerSpec, folder: Path) -> Self:
        if spec.type in TOKENIZER_TYPES:
            content, template = TOKENIZER_TYPES[spec.type].train(lines, spec)
            return cls._saved(f"{spec.type}.json", content, template, folder)
        tags = {language: f"<2{language}>" for language in sorted(languages)}
        # Control symbols, unlike user-defined ones, never match typed text.
        symbols = ["<mask>", _SYNTHETIC_TAG, *_SENTINELS, *tags.values()]
        model = train_pieces(lines, symbols, spec)
        ids = sentencepiece.SentencePieceProcessor(model_proto=model).piece_to_id
        encoder = (
            ("target " if spec.target_tag != "decoder" else "") + ("source " if spec.source_tag else "") + "text end"
        )
        decoder = "end" if spec.target_tag == "encoder" else "end target"
        template = PromptTemplate(
            {language: ids(tag) for language, tag in tags.items()}, ids("<mask>"), encoder, decoder
        )
        return cls._saved(MODEL_FILE, model, template, folder)
