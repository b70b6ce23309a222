"""The sampler: which streams a stage reads, and each one's share of the tokens, by temperature or UniMax."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import compress, filterfalse, permutations
from typing import TypeVar

import numpy as np

from polymt.core.config.languages import (
    Direction,
    is_text_to_text,
    known_language,
    language_in,
    match_directions,
    modality_of,
)
from polymt.core.config.stages import DataFilter, TrainStage
from polymt.core.errors import PolymtError, suggest
from polymt.core.registry import MODALITY_TASKS, TEXT_TASKS
from polymt.data.objectives.tasks import task_named
from polymt.data.shards.manifest import Corpus

Key = TypeVar("Key")

_AUTO_SYNTHETIC_SHARE, _AUTO_SYNTHETIC_EPOCHS = 0.7, 2


def temperature_shares(sizes: Mapping[Key, float], temperature: float) -> dict[Key, float]:
    """Shares in proportion to size ** (1 / temperature): 1 keeps the sizes, and higher evens them out."""
    largest = max(sizes.values())
    weights = {key: (size / largest) ** (1 / temperature) for key, size in sizes.items()}
    total = sum(weights.values())
    return {key: weight / total for key, weight in weights.items()}


def unimax_shares(sizes: Mapping[Key, float], budget: float, epochs: float) -> dict[Key, float]:
    """Equal shares of the budget, except that none is repeated over `epochs` times (Chung et al. 2023).

    Where all the text is too little for that, each key is repeated equally often.
    """
    amounts: dict[Key, float] = {}
    for key in sorted(sizes, key=sizes.__getitem__):
        amounts[key] = min(budget / (len(sizes) - len(amounts)), epochs * sizes[key])
        budget -= amounts[key]
    total = sum(amounts.values())
    return {key: amounts[key] / total for key in sizes}


def divide(total: int, sizes: Mapping[Key, float], temperature: float = 1.0) -> dict[Key, int]:
    """Whole numbers that follow the temperature shares and add up to `total`."""
    bounds = np.rint(np.cumsum([0, *temperature_shares(sizes, temperature).values()]) * total).astype(int)
    return dict(zip(sizes, np.diff(bounds).tolist(), strict=True))


def divide_within(total: int, sizes: Mapping[Key, int], temperature: float) -> dict[Key, int]:
    """Like `divide`, but no key gets more than its size: what it cannot take goes to the others."""
    counts: dict[Key, int] = {}
    rest = dict(sizes)
    while rest:
        wanted = divide(total, rest, temperature)
        full = [key for key in rest if wanted[key] >= rest[key]]
        if not full:
            counts |= wanted
            break
        for key in full:
            counts[key] = rest.pop(key)
            total -= counts[key]
    return {key: counts[key] for key in sizes}


@dataclass(frozen=True)
class Stream:
    """One corpus, task and direction. A synthetic stream has several sources, and a monolingual task none."""

    corpus: Corpus
    task: str
    sources: tuple[str, ...]
    target: str
    tokens: int  # target tokens in one epoch, each example's `</s>` included
    too_long: int = 0  # examples that are skipped; text-to-text ones keep the start of their source
    share: float = 0.0

    @property
    def modality(self) -> str | None:
        return modality_of(self.corpus.languages[0])

    @property
    def label(self) -> str:
        if self.corpus.kind == "synthetic":
            return f"*-{self.target}"
        return "-".join([*self.sources, self.target])

    @property
    def name(self) -> str:
        return f"{self.task} {self.label} {self.corpus.name}"


def allowed_languages(stage: DataFilter, languages: Collection[str]) -> list[str]:
    return sorted({known_language(code, languages) for code in stage.languages or languages})


def allowed_media(stage: DataFilter, columns: Iterable[str]) -> set[str]:
    """Those that are media. A stage's `languages` also choose among those that are in one."""
    media = set(filter(modality_of, columns))
    return {column for column in media if not stage.languages or language_in(column) in (None, *stage.languages)}


def allowed_directions(stage: DataFilter, languages: Collection[str], media: Collection[str] = ()) -> set[Direction]:
    return match_directions(stage.directions, [*allowed_languages(stage, languages), *media])


def names_matching(pattern: str, names: Collection[str], what: str = "corpus") -> set[str]:
    if matched := {name for name in names if fnmatchcase(name, pattern)}:
        return matched
    raise PolymtError(f"there is no {what} '{pattern}'; {suggest(pattern, names)}")


def allowed_corpora(stage: DataFilter, corpora: Sequence[Corpus], with_media: bool = False) -> list[Corpus]:
    """A back-translation stage's corpora all carry that stage's name."""
    names = {corpus.name for corpus in corpora}
    allowed = set().union(*(names_matching(pattern, names) for pattern in stage.corpora or ["*"]))
    return [corpus for corpus in corpora if corpus.name in allowed and (with_media or corpus.kind != "media")]


def _weight(stage: TrainStage, corpus: Corpus) -> float:
    """The last pattern that matches counts."""
    return next((w for pattern, w in reversed(stage.weights.items()) if fnmatchcase(corpus.name, pattern)), 1.0)


def _translation_streams(corpora: Sequence[Corpus], directions: set[Direction], longest: int) -> Iterator[Stream]:
    for corpus in corpora:
        if corpus.kind == "synthetic":
            (target,) = corpus.languages
            sources = tuple(source for source in corpus.sources if (source, target) in directions)
            too_long = sum(row[1] for row in corpus.histogram if row[0] > longest)
            yield Stream(corpus, "translate", sources, target, sum(sum(corpus.sources[x]) for x in sources), too_long)
        for source, target in permutations(corpus.languages, 2):
            if (source, target) in directions:
                column = corpus.languages.index(target)
                tokens = sum(corpus.count(column) if is_text_to_text(target) else corpus.count(column, longest))
                too_long = corpus.examples - corpus.count(column, longest)[0]
                yield Stream(corpus, "translate", (source,), target, tokens, too_long)


def _joined_streams(task: str, corpora: Sequence[Corpus], directions: set[Direction], longest: int) -> Iterator[Stream]:
    for stream in _translation_streams(corpora, directions, longest):
        if stream.corpus.kind == "parallel" and not is_text_to_text(stream.target):
            source_tokens = sum(stream.corpus.count(stream.corpus.languages.index(stream.sources[0]), longest))
            yield replace(stream, task=task, tokens=stream.tokens + source_tokens)


def _media_streams(name: str, corpora: Sequence[Corpus], directions: set[Direction], longest: int) -> Iterator[Stream]:
    if name not in MODALITY_TASKS:
        return
    for corpus in corpora:
        source, *languages = corpus.languages
        task = task_named(name, source)
        if task.reads == "text":
            if language_in(source):
                yield Stream(corpus, name, (), source, sum(corpus.count(0)))
            continue
        for column, target in enumerate(languages, 1):
            if (source, target) in directions and (target == language_in(source) or not task.same_language):
                examples, tokens = corpus.count(column, longest)
                yield Stream(corpus, name, (source,), target, examples + tokens, corpus.examples - examples)


def _with_synthetic_share(streams: list[Stream], parts: list[float], stage: TrainStage, budget: float) -> list[float]:
    is_synthetic, share = [stream.corpus.kind == "synthetic" for stream in streams], stage.synthetic_share
    if share is None or (share == "auto" and (stage.unimax or stage.weights)) or len(set(is_synthetic)) < 2:
        return parts
    synthetic = sum(compress(parts, is_synthetic))
    if share == "auto":
        supply = _AUTO_SYNTHETIC_EPOCHS * sum(s.tokens for s in compress(streams, is_synthetic))
        share = max(synthetic / sum(parts), min(_AUTO_SYNTHETIC_SHARE, supply / budget))
    scales = {True: share / synthetic, False: (1 - share) / (sum(parts) - synthetic)}
    return [part * scales[kind] for part, kind in zip(parts, is_synthetic, strict=True)]


def _monolingual_streams(task: str, corpora: Sequence[Corpus], languages: list[str]) -> Iterator[Stream]:
    """A language without monolingual text uses its sides of the bitext."""
    for language in filterfalse(is_text_to_text, languages):
        holding = [corpus for corpus in corpora if language in corpus.languages and corpus.kind != "synthetic"]
        for corpus in [corpus for corpus in holding if corpus.kind == "monolingual"] or holding:
            yield Stream(corpus, task, (), language, sum(corpus.count(corpus.languages.index(language))))


def in_steps(stage: TrainStage, corpora: Sequence[Corpus], languages: Collection[str], longest: int) -> TrainStage:
    """With a budget in epochs counted out. An epoch gives the heaviest task as many tokens as its data has."""
    if stage.epochs is None:
        return stage
    heaviest = max(stage.tasks, key=lambda task: (stage.tasks[task], task == "translate"))
    streams = plan_mixture(stage.model_copy(update={"steps": 1}), corpora, languages, longest)
    tokens = sum(stream.tokens for stream in streams if stream.task == heaviest)
    tokens_in_all = stage.epochs * tokens * sum(stage.tasks.values()) / stage.tasks[heaviest]
    return stage.model_copy(update={"steps": max(round(tokens_in_all / stage.batch_tokens), 1), "epochs": None})


def plan_mixture(
    stage: TrainStage, corpora: Sequence[Corpus], languages: Collection[str], longest: int
) -> list[Stream]:
    """Tasks share by weight; a task's directions or languages by temperature or UniMax; and their corpora by size.

    A corpus's weight then multiplies its share within the task.

    `longest` is the most tokens that a side of a pair may have.
    """
    allowed = [corpus for corpus in allowed_corpora(stage, corpora, with_media=True) if _weight(stage, corpus)]
    media = allowed_media(stage, (corpus.languages[0] for corpus in corpora))
    of_text, of_media = [c for c in allowed if c.kind != "media"], [c for c in allowed if c.languages[0] in media]
    mixture = []
    for task, weight in stage.tasks.items():
        reads, side = task_named(task).reads, task_named(task).longest_side(longest)
        corpora = [] if task in MODALITY_TASKS and task not in TEXT_TASKS else of_text
        directions = set() if reads == "text" else allowed_directions(stage, languages, media)
        if reads == "pairs":
            candidates = _translation_streams(corpora, directions, side)
        elif reads == "joined pairs":
            candidates = _joined_streams(task, corpora, directions, side)
        else:
            candidates = _monolingual_streams(task, corpora, allowed_languages(stage, languages))
        streams = [
            stream for stream in (*candidates, *_media_streams(task, of_media, directions, side)) if stream.tokens
        ]
        if not streams:
            raise PolymtError(
                f"there is no data for the task '{task}'. Check the stage's corpora, languages and directions, "
                "and model.max_length."
            )
        sizes: Counter[str] = Counter()
        for stream in streams:
            sizes[stream.label] += stream.tokens
        task_share = weight / sum(stage.tasks.values())
        budget = task_share * stage.total_steps * stage.batch_tokens
        if stage.unimax:
            shares = unimax_shares(sizes, budget, stage.unimax)
        else:
            shares = temperature_shares(sizes, stage.temperature)
        parts = [shares[s.label] * s.tokens / sizes[s.label] * _weight(stage, s.corpus) for s in streams]
        parts = _with_synthetic_share(streams, parts, stage, budget)
        scale = task_share / sum(parts)
        mixture += [replace(stream, share=part * scale) for stream, part in zip(streams, parts, strict=True)]
    return mixture
