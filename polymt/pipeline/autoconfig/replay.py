"""Text in the starting model's own directions. Trained on the new text alone, it would forget them within minutes."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice

from polymt.core.config.languages import Direction, is_text_to_text, modality_of
from polymt.core.console import progress
from polymt.core.parallel import in_lists_of
from polymt.core.seeds import generator
from polymt.data.shards.manifest import PreparedData, read_in_turns
from polymt.data.text.tokenizer import Tokenizer
from polymt.inference.compose import translate_text
from polymt.inference.options import checked_options
from polymt.inference.search.searcher import Searcher
from polymt.models.io.saved import SavedModel
from polymt.pipeline.autoconfig.own_files import OwnFiles
from polymt.pipeline.autoconfig.survey import EntryValues, Survey

REPLAY, OWN_TRANSLATIONS = "replay", "own-translations"
_MOST_PAIRS, _PAIRS_PER_NEW_PAIR = 200_000, 20  # in all
_MOST_HELD_OUT = {"valid": (100, 1000), "test": (500, 4000)}  # lines of a pair of languages, and of all
_FEWEST_HELD_OUT, _AT_ONCE = 20, 256
_SHARE_OF_NEW_WORDS = 0.3

Row = tuple[str, str]


@dataclass(frozen=True)
class Replay:
    recipe: dict[str, list[EntryValues]] = field(default_factory=lambda: {"corpora": [], "valid": [], "test": []})
    directions: list[Direction] = field(default_factory=list)
    pairs: int = 0
    made_pairs: int = 0  # of those, by the model itself


def _real_rows(sources: Sequence[PreparedData], pair: Direction) -> Iterator[Row]:
    tokenizers = {corpus.folder: data.tokenizer for data in sources for corpus in data.corpora}
    for corpus, columns in read_in_turns((corpus for data in sources for corpus in data.corpora), pair, 1024):
        yield from zip(*(tokenizers[corpus.folder].decode_all(column.tolist()) for column in columns), strict=True)


def _real_held_out(sources: Sequence[PreparedData], pair: Direction, split: str) -> Iterator[Row]:
    for held_out in (
        held_out for data in sources for held_out in getattr(data, split) if set(pair) <= set(held_out.languages)
    ):
        yield from filter(all, zip(held_out.lines(pair[0]), held_out.lines(pair[1]), strict=True))


def _translated(searcher: Searcher, lines: list[str], source: str, to: str, beam: int) -> list[str]:
    if source == to:
        return lines
    found = translate_text(searcher, checked_options(searcher.saved, to, source=source, beam=beam), lines)
    return [translation.best for translation in found]


def _varied(lines: list[str], tokenizer: Tokenizer) -> Iterator[list[str]]:
    """The lines without end, each time with other words of the vocabulary in them."""
    pieces = tokenizer.decode_all(
        [[id_] for id_ in tokenizer.text_ids[tokenizer.follows_space[tokenizer.text_ids]].tolist()]
    )
    words, rng = [word for word in map(str.strip, pieces) if word.isalpha() and len(word) > 3], generator(REPLAY)
    if words:
        for some in cycle(in_lists_of(_AT_ONCE, lines)):
            yield [
                " ".join(
                    words[rng.integers(len(words))] if rng.random() < _SHARE_OF_NEW_WORDS else word
                    for word in line.split()
                )
                for line in some
            ]


def _made_rows(searcher: Searcher, text: dict[str, list[str]], pair: Direction, until: float) -> Iterator[Row]:
    """The model's translations of the new text, and then of variations, since that text has few of its words."""
    model = searcher.saved
    usable = [code for code in text if all(code == side or model.pivots(code, side) is not None for side in pair)]
    if not (source := max(usable, key=lambda code: (code in pair, len(text[code])), default=None)):
        return
    for lines in in_lists_of(_AT_ONCE // 4, text[source]):  # few, since a large model's time may soon be up
        first, second = (_translated(searcher, lines, source, side, beam=4) for side in pair)
        yield from zip(first, second, strict=True)
        if time.time() > until:
            return
    near, far = pair if source == pair[0] else pair[::-1]
    if model.pivots(far, near) is not None:
        for lines in _varied(text[source], model.tokenizer):
            # There and back, which turns odd lines into text that the model itself would write.
            made = {far: _translated(searcher, lines, source, far, beam=1)}
            made[near] = _translated(searcher, made[far], far, near, beam=1)
            yield from zip(made[pair[0]], made[pair[1]], strict=True)
            if time.time() > until:
                return


def _entry(files: OwnFiles, folder: str, split: str, pair: Direction, rows: list[Row]) -> EntryValues:
    name = f"{folder}.{'-'.join(pair)}"
    columns = {language: [row[at] for row in rows] for at, language in enumerate(pair)}
    return files.write_set(f"{REPLAY}/{'-'.join(pair)}", split, dict(columns)) | {"name": name}


def replay(
    model: SavedModel,
    its_data: Sequence[PreparedData],
    text: Survey,
    trained: Sequence[Direction],
    files: OwnFiles,
    device: str,
    seconds: float,
) -> Replay:
    """From the data that it was trained on, if that is at hand; or else from its own translations, within `seconds`.

    Nothing can be kept of a model whose directions are not known.
    """
    old = {direction for direction in model.history.supervised - {*trained} if not modality_of(direction[0])}
    old = old if model.history.is_whole and model.config.translates else set()
    pairs = sorted({(min(direction), max(direction)) for direction in old} - text.pairs.keys())
    if not pairs:
        return Replay()
    most = min(_MOST_PAIRS, _PAIRS_PER_NEW_PAIR * max(sum(text.pairs.values()), 5000)) // len(pairs) + 1
    held = {
        split: max(min(for_pair, all_ // len(pairs)), _FEWEST_HELD_OUT)
        for split, (for_pair, all_) in _MOST_HELD_OUT.items()
    }
    known = {code: lines for code, lines in text.sample.items() if code in model.tokenizer.tags}
    recipe, kept, count, made = Replay().recipe, list[Direction](), 0, 0
    searcher, began = Searcher(model, device), time.time()
    with progress("keeping the old directions", len(pairs)) as advance:
        for number, pair in enumerate(pairs, 1):
            name, rows = REPLAY, list(islice(_real_rows(its_data, pair), most))
            sets = {split: list(islice(_real_held_out(its_data, pair, split), held[split])) for split in held}
            if not rows and not any(map(is_text_to_text, pair)):
                rows = list(islice(_made_rows(searcher, known, pair, began + seconds * number / len(pairs)), most))
                # Not for validation, where they would favour the model that has changed least.
                name, sets = OWN_TRANSLATIONS, {"test": rows[: min(len(rows) // 10, held["valid"])]}
                made += len(rows)
            if rows:
                recipe["corpora"].append(_entry(files, REPLAY, "train", pair, rows))
                for split in (split for split in sets if sets[split]):
                    recipe[split].append(_entry(files, name, split, pair, sets[split]))
                kept += [direction for direction in (pair, pair[::-1]) if direction in old]
                count += len(rows)
            advance()
    return Replay(recipe, sorted(kept), count, made)
