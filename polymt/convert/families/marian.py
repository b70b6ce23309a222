"""Marian, as in OPUS-MT: Bart's layers, with fixed positions and separate pieces for source and target."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import regex

from polymt.convert.families.bart import Bart
from polymt.convert.families.base import Languages, tags_by_language, unused_tags
from polymt.core.config.languages import MANY, is_group, language_if_any
from polymt.core.errors import PolymtError
from polymt.data.text.pieces import UNLIKELY, Pieces
from polymt.data.text.template import PromptTemplate
from polymt.models.config import ModelConfig

_TAG = regex.compile(r">>([\w-]+)<<")
_MEANT = {"pob": "pt-BR", "pb": "pt-BR", "zhs": "zh", "zht": "zh-Hant"}  # OPUS's own codes


def _languages_named(names: str | None) -> list[str]:
    """A family, such as roa or ROMANCE, is not spelled out."""
    languages = (language_if_any(_MEANT.get(code, code)) for code in (names or "").split("+"))
    return list(dict.fromkeys(language if language and not is_group(language) else MANY for language in languages))


def _avoiding(table: Pieces, vocabulary: Iterable[str]) -> Pieces:
    """The other side's pieces are used only for letters that this side lacks, and then as few as can be."""
    last_resort = {name: (UNLIKELY + 1) * len(name) - 1 for name in vocabulary}
    return table if table.scores is None else replace(table, scores=last_resort | table.scores)


class Marian(Bart):
    model_types = ("marian",)

    def config_from(self, hf_config: Any) -> ModelConfig:
        if not hf_config.share_encoder_decoder_embeddings:
            raise PolymtError("its source and target have separate vocabularies and embeddings")
        return super().config_from(hf_config)

    def hf_config_of(self, config: ModelConfig) -> dict[str, Any] | None:
        hf_config = super().hf_config_of(config)
        return hf_config and hf_config | {"forced_eos_token_id": None}

    def table_of(self, tokenizer: Any) -> Pieces:
        """Pieces that only the target's SentencePiece model knows come last."""
        source = Pieces.from_sentencepiece(tokenizer.spm_source.serialized_model_proto(), tokenizer.encoder)
        source, known = _avoiding(source, tokenizer.encoder), set(source.names)
        more = [name for name in self._target_table(tokenizer).names if name not in known]
        return replace(source, names=source.names + more).with_special(filter(_TAG.fullmatch, source.names))

    def _target_table(self, tokenizer: Any) -> Pieces:
        target = Pieces.from_sentencepiece(tokenizer.spm_target.serialized_model_proto(), tokenizer.encoder)
        return _avoiding(target, tokenizer.encoder)

    def languages_of(self, tokenizer: Any, table: Pieces, hf_config: Any) -> Languages:
        """A model with several targets has a tag for each."""
        tags = {name: _MEANT.get(match[1], match[1]) for name in table.names if (match := _TAG.fullmatch(name))}
        tags = tags_by_language(tags) if tags else {}
        sources = _languages_named(tokenizer.source_lang)
        targets = list(tags) or _languages_named(tokenizer.target_lang)
        if targets == [MANY]:
            raise PolymtError("its tokenizer_config.json names no target_lang")
        template = PromptTemplate({}, None, "target text end" if tags else "text end", "<pad>")
        return Languages(
            unused_tags([*sources, *targets]) | tags,
            replace(template, target_side=[language for language in targets if language not in sources]),
            [(source, target) for source in sources for target in targets if source != target],
            has_no_others=True,
            target_table=self._target_table(tokenizer),
        )
