"""An imported vocabulary, in polymt's order: BOS, PAD, EOS and UNK first."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from polymt.convert.families.base import Family, Languages
from polymt.core.errors import PolymtError
from polymt.core.files import read_json, write_json
from polymt.data.text.pieces import Pieces
from polymt.data.text.tokenizer import ORDER, ORIGINAL, Tokenizer


def their_table(family: Family, theirs: Any, rows: int) -> tuple[Pieces, list[str]]:
    """With one piece for each row of the embedding; and after those, the pieces that are <unk> to the model."""
    table = family.table_of(theirs)
    known = set(table.names) if table.is_byte_level else theirs.get_vocab()
    special = table.special
    if len(table.names) - len(special) < 8:  # transformers makes an empty tokenizer when its files are absent
        raise PolymtError("it has no tokenizer files")
    absent = [name for name in table.names if name not in known and name not in special]
    present = table.names[: len(table.names) - len(absent)]
    if set(present[rows:]) - special:
        raise PolymtError(f"its tokenizer has {len(present):,} pieces, and its model only {rows:,}")
    spare = [f"<unused_{id_}>" for id_ in range(len(present), rows)]
    table = table.only({*present[:rows], *absent}).with_special(spare)
    return replace(table, names=[*present[:rows], *spare, *absent]), absent


def write_vocabulary(
    table: Pieces, absent: list[str], first: list[str], languages: Languages, theirs: Any, folder: Path
) -> Tokenizer:
    their_names, last = table.names[: len(table.names) - len(absent)], set(absent)
    table = table.beginning_with(first).with_special(languages.tags.values())
    table = replace(table, names=[name for name in table.names if name not in last] + absent)
    template = replace(languages.template, absent=len(absent))
    tokenizer = Tokenizer.from_table(table, languages.tags, template, folder, languages.target_table)
    theirs.save_pretrained(folder / ORIGINAL)
    ids = {name: id_ for id_, name in enumerate(table.names)}
    write_json(folder / ORDER, [ids[name] for name in their_names])
    return tokenizer


def their_order(tokenizer: Tokenizer) -> list[int]:
    """polymt's id for each of transformers'. Only a tokenizer that has its `ORIGINAL` has another order."""
    return read_json(tokenizer.folder / ORDER) if (tokenizer.folder / ORDER).exists() else list(range(len(tokenizer)))
