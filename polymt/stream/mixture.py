"""Which streams a stage reads, and each one's share of the target tokens."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import compress, filterfalse, permutations

from polymt.config.languages import (
    SPEECH,
    Direction,
    is_text_to_text,
    known_language,
    language_in,
    match_directions,
    medium_of,
)
from polymt.config.stages import DataFilter, TrainStage
from polymt.corpus.manifest import Corpus
from polymt.corpus.shares import temperature_shares, unimax_shares
from polymt.errors import PolymtError, suggest
from polymt.stream.tasks import task_named

_AUTO_SYNTHETIC_SHARE, _AUTO_SYNTHETIC_EPOCHS = 0.7, 2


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
    def medium(self) -> str | None:
        return medium_of(self.corpus.languages[0])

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
    """Those that are media. A stage's `languages` also choose among recordings."""
    media = set(filter(medium_of, columns))
    return {each for each in media if not stage.languages or language_in(each) in (None, *stage.languages)}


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
            yield Stream(corpus, "translate", sources, target, sum(sum(corpus.sources[code]) for code in sources))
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
    task = task_named(name)
    for corpus in corpora if task.from_media else ():
        medium, *languages = corpus.languages
        if task.reads == "text" and medium_of(medium) == SPEECH:
            yield Stream(corpus, name, (), medium, sum(corpus.count(0)))
        for column, target in enumerate(languages if task.reads != "text" else (), 1):
            if (medium, target) in directions and (target == language_in(medium) or not task.only_transcripts):
                examples, tokens = corpus.count(column, longest)
                yield Stream(corpus, name, (medium,), target, examples + tokens, corpus.examples - examples)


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
        corpora = of_text if task_named(task).make else []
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
