"""A vocabulary as an editable table, in the terms of the `tokenizers` library."""

import base64
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import tokenizers

from polymt.core.errors import PolymtError

BOS, PAD, EOS, UNK = range(4)  # the order that transformers' MBart, Bart and M2M100 expect
SPACE = "\u2581"
BYTES = [f"<0x{value:02X}>" for value in range(256)]
UNLIKELY = -1000.0  # the unigram score of a piece that typed text should not match

_ADDED = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}


def _replacing(pattern: str, content: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


_DECODER = {
    "type": "Sequence",
    "decoders": [
        _replacing(SPACE, " "),
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ],
}


def merges_into(pieces: Iterable[str], known: Collection[str]) -> list[tuple[str, str]]:
    """SentencePiece ranks the merged piece, so every way to make one gets its rank."""
    cuts = ((piece[:at], piece[at:]) for piece in pieces for at in range(1, len(piece)))
    return [(left, right) for left, right in cuts if left in known and right in known]


@dataclass(frozen=True)
class Pieces:
    names: list[str]  # by id
    scores: dict[str, float] | None  # unigram's; BPE has `merges` instead
    merges: list[tuple[str, str]]
    added: dict[str, dict[str, Any]]  # how each special or added token is matched
    options: dict[str, Any]  # the model's other settings
    steps: dict[str, Any]  # normalizer, pre_tokenizer and decoder

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        saved = json.loads(text)
        options = saved["model"]
        if options["type"] not in ("BPE", "Unigram", "WordPiece") or options.get("end_of_word_suffix"):
            raise PolymtError(f"its tokenizer is a kind of {options['type']} that polymt does not know")
        vocab, merges = options.pop("vocab"), [tuple(merge) for merge in options.pop("merges", [])]
        scores = dict(vocab) if options["type"] == "Unigram" else None
        names = {id_: name for id_, (name, _) in enumerate(vocab)} if scores else {n: x for x, n in vocab.items()}
        added = {}
        for token in saved["added_tokens"]:
            names[token.pop("id")] = name = token.pop("content")
            added[name] = token
        steps = {step: saved[step] for step in ("normalizer", "pre_tokenizer", "decoder")}
        return cls([], scores, merges, added, options, steps)._numbered(names)

    @classmethod
    def from_sentencepiece(cls, model: bytes, ids: Mapping[str, int] | None = None) -> Self:
        """`ids` numbers the pieces where the model's own order is not the one in use. Those it lacks come last."""
        from sentencepiece.sentencepiece_model_pb2 import ModelProto

        proto = ModelProto.FromString(model)
        kinds, trained = ModelProto.SentencePiece, proto.trainer_spec
        ids = ids or {entry.piece: id_ for id_, entry in enumerate(proto.pieces)}
        text = {entry.piece: entry.score for entry in proto.pieces if entry.type == kinds.NORMAL}
        names = {id_: name for name, id_ in ids.items()}
        names |= dict(enumerate((piece for piece in text if piece not in ids), max(names) + 1))
        special = {e.piece for e in proto.pieces if e.type in (kinds.CONTROL, kinds.UNKNOWN) and e.piece in ids}
        added = dict.fromkeys(sorted(special | {"<s>", "<pad>", "</s>", "<unk>"}.intersection(ids)), _ADDED)
        if charsmap := proto.normalizer_spec.precompiled_charsmap:
            first = {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(charsmap).decode()}
        else:
            first = {"type": "NFC"}
        steps = {
            "normalizer": {
                "type": "Sequence",
                "normalizers": [first, _replacing(f"[ {SPACE}]+", " "), _replacing(r"\A | \z", "")],
            },
            "pre_tokenizer": {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "always", "split": True},
            "decoder": _DECODER,
        }
        options: dict[str, Any] = {"byte_fallback": trained.byte_fallback}
        if trained.model_type == trained.UNIGRAM:
            return cls([], text, [], added, {"type": "Unigram", "unk_id": UNK} | options, steps)._numbered(names)
        merges = merges_into(sorted(text, key=lambda piece: -text[piece]), text)
        options |= {"type": "BPE", "unk_token": trained.unk_piece, "fuse_unk": True}
        return cls([], None, merges, added, options, steps)._numbered(names)

    def _numbered(self, names: Mapping[int, str]) -> Self:
        gaps = {id_: f"<unused_{id_}>" for id_ in range(max(names)) if id_ not in names}
        ordered = [name for _, name in sorted({**names, **gaps}.items())]
        return replace(self, names=ordered, added=self.added | dict.fromkeys(gaps.values(), _ADDED))

    @property
    def special(self) -> set[str]:
        return {name for name, token in self.added.items() if token["special"]}

    @property
    def is_byte_level(self) -> bool:
        return "ByteLevel" in json.dumps(self.steps["pre_tokenizer"])

    @property
    def is_wordpiece(self) -> bool:
        return self.options["type"] == "WordPiece"

    def beginning_with(self, first: Sequence[str]) -> Self:
        """`first` are the names of BOS, PAD, EOS and UNK. Those that it lacks are added."""
        table = self.with_special(first)
        options = self.options | ({"unk_id": UNK} if self.scores is not None else {})
        return replace(table, names=[*first, *(name for name in table.names if name not in first)], options=options)

    def with_special(self, names: Iterable[str]) -> Self:
        """Those that it lacks go at the end."""
        added, known = dict.fromkeys(names, _ADDED), set(self.names)
        return replace(self, names=self.names + [x for x in added if x not in known], added=self.added | added)

    def with_byte_fallback(self) -> Self:
        if self.is_byte_level or self.is_wordpiece or self.options.get("byte_fallback"):
            return self
        known, options, steps = set(self.names), {"byte_fallback": True}, {"decoder": _DECODER}
        names = self.names + [name for name in BYTES if name not in known]
        return replace(self, names=names, options=self.options | options, steps=self.steps | steps)

    def guarded(self) -> Self:
        """Unigram matches a special piece's name in typed text, unless the text is first cut before its last sign."""
        names = sorted(name for name in {*self.special, *BYTES}.intersection(self.names) if len(name) > 1)
        if self.scores is None or not names:
            return self
        pattern = "|".join(f"{re.escape(name[:-1])}(?={re.escape(name[-1])})" for name in names)
        cut = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "MergedWithPrevious", "invert": False}
        steps = {"type": "Sequence", "pretokenizers": [*filter(None, [self.steps["pre_tokenizer"]]), cut]}
        return replace(self, steps=self.steps | {"pre_tokenizer": steps})

    def only(self, kept: Collection[str]) -> Self:
        merges = [(a, b) for a, b in self.merges if a + b in kept and a in kept and b in kept]
        added = {name: token for name, token in self.added.items() if name in kept}
        return replace(self, names=[name for name in self.names if name in kept], merges=merges, added=added)

    def to_json(self) -> str:
        """Encoding with special tokens puts `</s>` after the text."""
        model = dict(self.options)
        if self.scores is None:
            model["vocab"] = {name: id_ for id_, name in enumerate(self.names)}
            model |= {} if self.is_wordpiece else {"merges": self.merges}
        else:
            model["vocab"] = [(name, self.scores.get(name, UNLIKELY)) for name in self.names]
        added = [{"id": n, "content": x, **self.added[x]} for n, x in enumerate(self.names) if x in self.added]
        end = self.names[EOS]
        first, second = ({"Sequence": {"id": side, "type_id": 0}} for side in "AB")
        ending = {"SpecialToken": {"id": end, "type_id": 0}}
        template = {
            "type": "TemplateProcessing",
            "single": [first, ending],
            "pair": [first, second, ending],
            "special_tokens": {end: {"id": end, "ids": [EOS], "tokens": [end]}},
        }
        whole = {"version": "1.0", "added_tokens": added, **self.steps, "post_processor": template, "model": model}
        return json.dumps(whole, ensure_ascii=False)

    def encoder(self) -> tokenizers.Tokenizer:
        """In it, special pieces have names with a space, which no word of a text can match."""
        special = self.special
        hidden = replace(
            self,
            names=[f"{name} " if name in special else name for name in self.names],
            options=self.options | ({"unk_token": f"{self.names[UNK]} "} if self.options.get("unk_token") else {}),
        )
        return tokenizers.Tokenizer.from_str(hidden.to_json())
