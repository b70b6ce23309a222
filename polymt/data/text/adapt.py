"""A model's tokenizer, fitted to new text: new tags and pieces at the end, or only the pieces that the text needs."""

import math
import shutil
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import regex
import tokenizers

from polymt.core.config.languages import language_written, nearest_known
from polymt.core.console import say
from polymt.core.errors import PolymtError
from polymt.core.files import atomic_write
from polymt.data.text.identify import identify, label_of
from polymt.data.text.pieces import BYTES, SPACE, UNK, Pieces, merges_into
from polymt.data.text.template import prompt_for
from polymt.data.text.tokenizer import ORDER, ORIGINAL, Tokenizer

_UNJOINED_SHARE, _MISSING_SHARE = 0.2, 0.01  # of a language's letters; fewer cost little
_MAX_MERGES, _MIN_COUNT = 4000, 5  # for each language
_LINES_TO_LEARN_FROM, _LINES_TO_IDENTIFY, _LINES_AT_ONCE = 200_000, 200, 10_000
_LETTER = regex.compile(r"[\p{L}\p{M}]")
_PART_OF_WORD = regex.compile(r" ?[\p{L}\p{M}\ufffd\u200c\u200d]+")  # U+FFFD: part of a letter's bytes


def _related_language(language: str, lines: Sequence[str], known: Collection[str]) -> str:
    """The known language that the identifier takes the new one for."""
    if language_written(language) in known:
        return language_written(language)
    by_label = {label_of(code): code for code in sorted(known, key=len, reverse=True)}
    labels = Counter(label for label in identify(lines[:_LINES_TO_IDENTIFY], known) if label in by_label)
    return by_label[labels.most_common(1)[0][0]] if labels else "en" if "en" in known else min(known)


def _counts(encoder: tokenizers.Tokenizer, lines: Sequence[str]) -> Counter[int]:
    counts: Counter[int] = Counter()
    for at in range(0, len(lines), _LINES_AT_ONCE):
        for encoding in encoder.encode_batch_fast(list(lines[at : at + _LINES_AT_ONCE]), add_special_tokens=False):
            counts.update(encoding.ids)
    return counts


def _needed(table: Pieces, lines: Sequence[str]) -> set[str]:
    """The pieces that the lines are cut into, their letters, and those that BPE passes through on the way."""
    used = {table.names[id_] for id_ in _counts(table.encoder(), lines)}
    ranks = {merge: rank for rank, merge in enumerate(table.merges)}
    needed = used.union(*used)
    if ranks:
        for piece in used:
            parts = list(piece)
            while pairs := [(ranks[pair], at) for at, pair in enumerate(pairwise(parts)) if pair in ranks]:
                at = min(pairs)[1]
                parts[at : at + 2] = [parts[at] + parts[at + 1]]
                needed.add(parts[at])
    return needed


def _poor_letters(table: Pieces, lines: Sequence[str]) -> set[str]:
    """The letters that no piece joins to another, if they are much of the text; or else those without any piece."""
    if table.is_byte_level and not table.merges:
        return set()  # ByT5 is meant to read bytes
    texts = [text.strip(" \ufffd") for text in table.encoder().decode_batch([[id_] for id_ in range(len(table.names))])]
    letters = {letter: count for letter, count in Counter("".join(lines)).items() if _LETTER.match(letter)}
    unjoined = letters.keys() - set().union(*(text for text in texts if len(text) > 1))
    for poor, share in ((unjoined, _UNJOINED_SHARE), (unjoined.difference(texts), _MISSING_SHARE)):
        if sum(letters[letter] for letter in poor) > share * sum(letters.values()):
            return poor
    return set()


def _with_new_pieces(table: Pieces, lines: Sequence[str]) -> Pieces:
    """Only pieces with a poorly covered letter are added, so text without such letters is cut as before."""
    if table.is_wordpiece or not (poor := _poor_letters(table, lines)):
        return table
    old, train_module = table.encoder(), tokenizers.Tokenizer(tokenizers.models.BPE())
    train_module.normalizer = old.normalizer
    train_module.pre_tokenizer = old.pre_tokenizer
    train_module.decoder = old.decoder
    size = _MAX_MERGES + len(set("".join(lines)))
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=size, min_frequency=_MIN_COUNT, show_progress=False)
    train_module.train_from_iterator(lines, trainer)

    known, counts, new = set(table.names), _counts(train_module, lines), {}
    for id_ in range(train_module.get_vocab_size()):
        piece, text = train_module.id_to_token(id_), train_module.decode([id_])
        is_wanted = _PART_OF_WORD.fullmatch(text) and not (poor | {"\ufffd"}).isdisjoint(text)
        if piece not in known and (is_wanted or (len(piece) == 1 and counts[id_] >= _MIN_COUNT)):
            new[piece] = math.log(max(counts[id_], 1) / counts.total())
    grown = replace(table, names=table.names + list(new))
    if table.scores is None:
        grown = replace(grown, merges=table.merges + merges_into(new, (known - table.special) | new.keys()))
    else:
        grown = replace(grown, scores=table.scores | new)
    return grown.only(known | _needed(grown, lines))


def _trimmed(table: Pieces, lines: Sequence[str], dropped_tags: Iterable[str], also: set[str]) -> Pieces:
    letters = {
        name for name in table.names if len(name.removeprefix("##")) == 1 and (table.is_byte_level or name.isascii())
    }
    return table.only((_needed(table, lines) | also | letters | {SPACE, *BYTES, *table.added}).difference(dropped_tags))


def _is_enough(base: Tokenizer, sample: Mapping[str, Sequence[str]], new: Collection[str]) -> bool:
    """Whether an imported tokenizer can go on cutting text as it does, and so keep its class in transformers."""
    if not (base.folder / ORIGINAL).is_dir() or (
        new and {"source", "target"} & {*" ".join(base.template.layout).split()}
    ):
        return False
    for language, lines in sample.items():
        encoded = base.encode(lines[:_LINES_TO_LEARN_FROM], language)
        has_poor_letters = language in new and _poor_letters(base.table(), lines[:_LINES_TO_LEARN_FROM])
        if has_poor_letters or sum(UNK in ids for ids in encoded) > _MISSING_SHARE * len(encoded):
            return False
    return True


def _with_original(
    base: Tokenizer, table: Pieces, tags: dict[str, str], related: dict[str, str], folder: Path
) -> Tokenizer:
    """`table` has gained at most a mask and tags that no input has, which an export can do without."""
    with atomic_write(folder) as temporary:
        if len(table.names) == len(base.table().names) and tags.keys() == base.tags.keys():
            shutil.copytree(base.folder, temporary)
        else:
            known, absent = table.names[: len(base)], table.names[len(base) : len(base) + base.template.absent]
            table = replace(table, names=[*known, *table.names[len(known) + len(absent) :], *absent])
            template = replace(base.template, base=base.fingerprint, related=related)
            Tokenizer.from_table(table, tags, template, temporary, base.target_table())
            shutil.copytree(base.folder / ORIGINAL, temporary / ORIGINAL)
            shutil.copy(base.folder / ORDER, temporary)
    return Tokenizer(folder)


def adapt(base: Tokenizer, sample: Mapping[str, Sequence[str]], trim: bool, folder: Path) -> Tokenizer:
    """`sample` has normalized lines for each of the new text's languages."""
    if trim and base.template.chat:
        raise PolymtError("a language model keeps its whole vocabulary: leave out tokenizer.trim")
    original, target = base.table(), base.target_table()
    tags = {language: base.pieces()[id_] for language, id_ in base.tags.items()}
    same = {code: tag for code in sample if (tag := nearest_known(code, base.tags)) != code and tag not in sample}
    for code, tag in same.items():  # the trained tag goes by the data's code from now on
        tags[code] = tags.pop(tag) if tag in tags else base.pieces()[base.tags[tag]]
        say(f"{code} takes the model's tag for {tag}")
    related = {code: _related_language(code, lines, base.tags) for code, lines in sample.items() if code not in tags}
    tags |= {language: f"<2{language}>" for language in sorted(related)}
    table = original.with_special(
        (["<mask>"] if base.mask is None and not base.template.chat else []) + [tags[code] for code in sorted(related)]
    )
    if base.template.chat or (not trim and _is_enough(base, sample, related)):
        return _with_original(base, table, tags, related, folder)
    table = table.with_byte_fallback()
    for language in sorted(related):
        before, table = len(table.names), _with_new_pieces(table, sample[language][:_LINES_TO_LEARN_FROM])
        say(f"{language} gets a tag, which starts from {related[language]}'s, and {len(table.names) - before:,} pieces")
    if trim:
        targets = [line for code in base.template.target_side for line in sample.get(code, ())]
        also = _needed(target, targets) if target else set()
        dropped = {tags.pop(language) for language in list(tags) if language not in sample} - set(table.names[:4])
        prompts = [prompt_for(a, b) for a in sample for b in sample] * base.template.uses_prompts
        table = _trimmed(table, [*prompts, *(line for lines in sample.values() for line in lines)], dropped, also)
        say(f"Trimmed the vocabulary from {len(base):,} to {len(table.names):,} pieces")
    if table.names == original.names and tags.keys() == base.tags.keys():
        with atomic_write(folder) as temporary:
            shutil.copytree(base.folder, temporary)
        return Tokenizer(folder)
    template = replace(
        base.template, base=base.fingerprint, related=related, absent=0
    )  # the absent pieces get rows too
    return Tokenizer.from_table(table, tags, template, folder, target)
