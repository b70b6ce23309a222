"""Marian, as in OPUS-MT: Bart's layers, with fixed positions and separate pieces for source and target."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import regex

from polymt.config.languages import language_if_any
from polymt.convert.families.bart import Bart
from polymt.convert.families.seam import Languages, tags_by_language, unused_tags
from polymt.errors import PolymtError
from polymt.model.shape import Shape
from polymt.text.pieces import UNLIKELY, Pieces
from polymt.text.tokenizer import Scheme

_TAG = regex.compile(r">>([\w-]+)<<")


def _languages_named(names: str | None) -> list[str]:
    return [language for code in (names or "").split("+") if (language := language_if_any(code))]


def _avoiding(table: Pieces, vocabulary: Iterable[str]) -> Pieces:
    """The other side's pieces are used only for letters that this side lacks, and then as few as can be."""
    last_resort = {name: (UNLIKELY + 1) * len(name) - 1 for name in vocabulary}
    return table if table.scores is None else replace(table, scores=last_resort | table.scores)


class Marian(Bart):
    model_types = ("marian",)

    def shape_of(self, config: Any) -> Shape:
        if not config.share_encoder_decoder_embeddings:
            raise PolymtError("its source and target have separate vocabularies and embeddings")
        return super().shape_of(config)

    def config_of(self, shape: Shape) -> dict[str, Any] | None:
        config = super().config_of(shape)
        return config and config | {"forced_eos_token_id": None}

    def table_of(self, tokenizer: Any) -> Pieces:
        """Pieces that only the target's SentencePiece model knows come last."""
        source = Pieces.from_sentencepiece(tokenizer.spm_source.serialized_model_proto(), tokenizer.encoder)
        source, known = _avoiding(source, tokenizer.encoder), set(source.names)
        more = [name for name in self._target_table(tokenizer).names if name not in known]
        return replace(source, names=source.names + more).with_special(filter(_TAG.fullmatch, source.names))

    def _target_table(self, tokenizer: Any) -> Pieces:
        target = Pieces.from_sentencepiece(tokenizer.spm_target.serialized_model_proto(), tokenizer.encoder)
        return _avoiding(target, tokenizer.encoder)

    def languages_of(self, tokenizer: Any, table: Pieces, config: Any) -> Languages:
        """A model with several targets has a tag for each. A group of sources, such as `mul`, is not spelled out."""
        tags = {name: match[1] for name in table.names if (match := _TAG.fullmatch(name))}
        tags = tags_by_language(tags) if tags else {}
        sources, targets = (
            _languages_named(tokenizer.source_lang),
            list(tags) or _languages_named(tokenizer.target_lang),
        )
        if not targets:
            raise PolymtError("its tokenizer_config.json names no target_lang")
        scheme = Scheme({}, None, "target text end" if tags else "text end", "<pad>")
        return Languages(
            unused_tags([*sources, *targets]) | tags,
            replace(scheme, target_side=[language for language in targets if language not in sources]),
            [(source, target) for source in sources for target in targets if source != target],
            has_no_others=bool(sources),
            target_table=self._target_table(tokenizer),
        )
