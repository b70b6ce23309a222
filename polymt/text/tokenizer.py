"""Text to ids and back, and the special ids that mark languages and noise."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import regex
import sentencepiece

from polymt.config.languages import PIXELS, english_name, is_text_to_text, language_in, medium_of
from polymt.config.recipe import TokenizerSpec
from polymt.errors import Damaged, PolymtError
from polymt.files import checksum, read_versioned, write_json, written_aside
from polymt.text import palette
from polymt.text.backends import JSON_FILE, MODEL_FILE, Backend, backend_of
from polymt.text.lines import normalize
from polymt.text.pieces import BOS, BYTES, EOS, PAD, SPACE, UNK, Pieces
from polymt.text.words import UNSPACED

FORMAT = 2  # 1 had no prompts, no pieces that the model lacks, and no second set for targets
SCHEME_FILE, TARGET_FILE = "scheme.json", "target-tokenizer.json"

_SENTINELS = [f"<extra_id_{n}>" for n in range(100)]
_SYNTHETIC_TAG = "<bt>"
# In scripts without spaces a piece counts as a word. E3 to E9 open the UTF-8 of kana and Han characters.
_WORD_START = regex.compile(rf"[{SPACE}{UNSPACED}]|<0xE[3-9]>")
_LINE_BREAK = regex.compile(r"[\0\n\r]|^<0x0[0AD]>$")


@dataclass(frozen=True)
class Frame:
    """The ids around a source text, and those that open the decoder's input."""

    before_source: tuple[int, ...]
    after_source: tuple[int, ...]
    opening: tuple[int, ...]


@dataclass(frozen=True)
class Scheme:
    """The special ids, and what goes around the `text` and opens the decoder's input.

    That is the `source` or `target` language's tag, the `end`, a `prompt` that names both, or any piece by its name.
    """

    tags: dict[str, int]
    mask: int | None
    encoder: str = "target text end"
    decoder: str = "end target"
    base: str | None = None  # the fingerprint of the tokenizer that this one was adapted from
    related: dict[str, str] = field(default_factory=dict)  # for each language that `base` lacks, one that it has
    absent: int = 0  # the last pieces, which take part in cutting a text, but are <unk> to the model
    target_side: list[str] = field(default_factory=list)  # the languages that TARGET_FILE cuts

    @property
    def uses_prompts(self) -> bool:
        return "prompt" in self.encoder.split()


def prompt_for(source: str, target: str) -> str:
    """As T5 was trained."""
    if is_text_to_text(target):
        return {"summary": "summarize:"}.get(name := target.rpartition("-x-")[2], f"{name}:")
    return f"translate {english_name(source)} to {english_name(target)}:"


class Tokenizer:
    overhead = 2  # the most ids that a frame adds to a text, on either side; a source tag may add one

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        saved = read_versioned(folder / SCHEME_FILE, FORMAT)
        del saved["format"]
        self.fingerprint: str = saved.pop("checksum")
        self.file = folder / saved.pop("file")
        if checksum(self.file) != self.fingerprint:
            raise Damaged(f"{self.file} is damaged: its checksum has changed")
        self.scheme, self._backend = Scheme(**saved), backend_of(self.file)
        self.tags, self.mask = self.scheme.tags, self.scheme.mask
        self.overhead = max(self.overhead, len(self.scheme.encoder.split()) - 1)
        if self.scheme.uses_prompts:
            self.overhead = 1 + max(len(self.frame(code, code).before_source) for code in self.tags)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.folder,)

    def __len__(self) -> int:
        return len(self._backend.names) - self.scheme.absent

    @property
    def languages(self) -> list[str]:
        return sorted(self.tags)

    @property
    def needs_source(self) -> bool:
        return "source" in self.scheme.encoder or self.scheme.uses_prompts

    @property
    def picture_size(self) -> int | None:
        """If it is a palette."""
        return self._backend.picture_size if isinstance(self._backend, palette.Palette) else None

    def derives_from(self, other: "Tokenizer") -> bool:
        return other.fingerprint in (self.fingerprint, self.scheme.base)

    def frame(self, source: str | None, target: str) -> Frame:
        if source and medium_of(source):
            source = spoken if (spoken := language_in(source)) in self.tags else target
        if source is None and self.needs_source:
            raise PolymtError("this model must be told the input's language: give --from, or `source` in Python")
        ids = {"source": [self.tags[source or target]], "target": [self.tags[target]], "end": [EOS]}
        if self.scheme.uses_prompts:
            (ids["prompt"],) = self.encode([prompt_for(source or target, target)])
        parts = (*self.scheme.encoder.split("text"), self.scheme.decoder)
        return Frame(
            *(tuple(n for word in part.split() for n in ids.get(word) or [self.id_of(word)]) for part in parts)
        )

    def encode(self, lines: Iterable[str], language: str | None = None) -> list[list[int]]:
        return self.encode_normalized([normalize(line) for line in lines], language)

    def encode_normalized(self, lines: list[str], language: str | None = None) -> list[list[int]]:
        """Only Marian's pieces depend on the `language`."""
        encoded = (self._target_backend if language in self.scheme.target_side else self._backend).encode(lines)
        count = len(self)
        return [[id_ if id_ < count else UNK for id_ in ids] for ids in encoded] if self.scheme.absent else encoded

    @cached_property
    def _target_backend(self) -> Backend:
        return backend_of(self.folder / TARGET_FILE)

    def id_of(self, piece: str) -> int:
        return self.pieces().index(piece)

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode([list(ids)])[0]

    def decode_all(self, texts: list[list[int]]) -> list[str]:
        return self._backend.decode(texts)

    def pieces(self) -> list[str]:
        return self._pieces

    @cached_property
    def _pieces(self) -> list[str]:
        return self._backend.names[: len(self)]

    @cached_property
    def _spellings(self) -> list[str]:
        return self._backend.spellings[: len(self)]

    def table(self) -> Pieces:
        """With the absent pieces."""
        return self._backend.table()

    def target_table(self) -> Pieces | None:
        return self._target_backend.table() if self.scheme.target_side else None

    @cached_property
    def _special_ids(self) -> dict[str, int]:
        return {self.pieces()[id_]: id_ for id_ in self._backend.special}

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
        return sorted((self._backend.special | breaking) - {EOS})

    @classmethod
    def _saved(cls, file: str, content: bytes, scheme: Scheme, folder: Path, target: Pieces | None = None) -> Self:
        with written_aside(folder) as aside:
            aside.mkdir()
            if target:
                (aside / TARGET_FILE).write_bytes(target.to_json().encode())
            (aside / file).write_bytes(content)
            identity = {"format": FORMAT, "file": file, "checksum": checksum(aside / file)}
            write_json(aside / SCHEME_FILE, identity | asdict(scheme))
        return cls(folder)

    @classmethod
    def from_table(
        cls, table: Pieces, tags: dict[str, str], scheme: Scheme, folder: Path, target: Pieces | None = None
    ) -> Self:
        """`tags` names each language's piece. The ids in `scheme` are replaced by the table's.

        `target` has the scores by which the `target_side` is cut into the same pieces.
        """
        ids = {name: id_ for id_, name in enumerate(table.names)}
        scheme = replace(
            scheme,
            tags={language: ids[tag] for language, tag in tags.items()},
            mask=ids.get("<mask>", ids.get("[MASK]")),
        )
        if target and target.scores and table.scores:
            target = replace(
                table, scores=target.scores, steps=table.steps | {"normalizer": target.steps["normalizer"]}
            )
        return cls._saved(JSON_FILE, table.to_json().encode(), scheme, folder, target)

    @classmethod
    def train(cls, lines: Sequence[str], languages: Iterable[str], spec: TokenizerSpec, folder: Path) -> Self:
        if spec.type == "palette":
            scheme = Scheme({PIXELS: palette.SPECIAL.index(f"<2{PIXELS}>")}, palette.SPECIAL.index("<mask>"))
            content = palette.train_palette(lines, spec.vocab_size, spec.picture_size)
            return cls._saved(palette.PALETTE_FILE, content, scheme, folder)
        tags = {language: f"<2{language}>" for language in sorted(languages)}
        # Control symbols, unlike user-defined ones, never match typed text.
        symbols = ["<mask>", _SYNTHETIC_TAG, *_SENTINELS, *tags.values()]
        model = _train_pieces(lines, symbols, spec)
        ids = sentencepiece.SentencePieceProcessor(model_proto=model).piece_to_id
        encoder = "target " * (spec.target_tag != "decoder") + "source " * spec.source_tag + "text end"
        decoder = "end" if spec.target_tag == "encoder" else "end target"
        scheme = Scheme({language: ids(tag) for language, tag in tags.items()}, ids("<mask>"), encoder, decoder)
        return cls._saved(MODEL_FILE, model, scheme, folder)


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
    return _with_exact_sums(model.getvalue()) if spec.type == "unigram" else model.getvalue()


def _with_exact_sums(model: bytes) -> bytes:
    """Rounded scores add up alike in 32 and 64 bits, so an exported tokenizer breaks near ties the same way."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    proto = ModelProto.FromString(model)
    for piece in proto.pieces:
        piece.score = round(piece.score * 256) / 256
    return proto.SerializeToString()
