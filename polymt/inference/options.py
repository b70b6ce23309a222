"""A user's options for translating, checked against a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Self

from polymt.core.config.languages import is_text_to_text, known_language, known_source
from polymt.core.config.load import check_values
from polymt.core.config.stages import EvaluateStage, Search
from polymt.core.errors import PolymtError
from polymt.data.text.wording import Pair
from polymt.inference.examples import examples_for
from polymt.inference.markup.glossary import Glossary
from polymt.inference.markup.memory import Memory
from polymt.models.config import CTRANSLATE2
from polymt.models.io.saved import SavedModel

_MOST_DIRECTIONS_NAMED = 12


class Document(NamedTuple):
    """The input, for finding what comes before a line. A blank line also ends a document."""

    lines: Mapping[int, str]  # by number
    starts: frozenset[int] = frozenset()


@dataclass(frozen=True)
class TranslateOptions:
    source: str | None
    to: str
    search: Search
    pivot: str | None = None
    direct: bool = False  # through no other pivot, even where the model was not trained for that
    key: tuple[int | str, ...] = ()  # seeds the samples, with each line's number
    split: bool = False  # into sentences. Otherwise only a line that is too long for the model is split
    n_best: int | None = None
    glossary: Glossary = field(default_factory=Glossary)
    memory: Memory = field(default_factory=Memory)
    is_source_assumed: bool = False  # as the only one that the model has
    encoding: str = "utf-8"  # of the search's examples
    context: int = 0  # the sentences before each, that the model sees with their translations
    document: Document = field(default_factory=lambda: Document({}))
    pairs: Mapping[int, Sequence[Pair]] = field(default_factory=dict)  # what the model sees before each line, by number

    def within(self, texts: Sequence[str], first: int = 0, starts: frozenset[int] = frozenset()) -> Self:
        """For lines among those texts, which are numbered from `first`."""
        return replace(self, document=Document(dict(enumerate(texts, first)), starts)) if self.context else self


def check_abilities(model: SavedModel, search: Search, context: int = 0) -> None:
    """It refuses what the model would ignore, or garble."""
    config, is_asked_in_words = model.config, bool(model.tokenizer.template.chat)
    if config.is_baseline:
        require_plain_search(search)
    if search.examples and not is_asked_in_words:
        raise PolymtError(f"`examples` are for an imported language model or a server, and {model} is {config.kind}")
    if context > model.history.context and not is_asked_in_words:
        trained = f"with only {model.history.context}" if model.history.context else "without one"
        raise PolymtError(
            f"a context of {context} needs a model that was trained with it, and {model} was trained {trained}"
        )
    lacking = {
        "shortlist": config.is_prompted or not (config.has_weights or config.is_baseline),
        "sample": config.architecture == CTRANSLATE2,
        "top_k": bool(model.address),
        "no_repeat_ngram": bool(model.address),
    } | dict.fromkeys(["mbr", "contrast", "vote", "int8"], not (config.has_weights or config.is_baseline))
    for key in filter(lacking.get, lacking):
        if getattr(search, key):
            raise PolymtError(f"{model} is {config.kind}, and has no `{key}`")


def check_examples(search: Search, source: str | None, to: str, encoding: str = "utf-8") -> None:
    if search.examples and not examples_for(search.examples, source, to, encoding):
        raise PolymtError(
            f"the examples are in {' and '.join(search.examples)}, and not from {source or 'one language'} into {to}"
        )


def checked_options(
    model: SavedModel,
    to: str,
    n_best: int | None = None,
    source: str | None = None,
    seed: int = 1,
    split: bool = True,
    pivot: str | None = None,
    direct: bool = False,
    glossary: str | PathLike[str] | Mapping[str, str] | None = None,
    glossary_encoding: str = "utf-8",
    memory: str | PathLike[str] | None = None,
    encoding: str = "utf-8",
    context: int = 0,
    **search_options: Any,
) -> TranslateOptions:
    """`encoding` is that of the examples."""
    require_translator(model)
    search = check_values(Search, "translate", {"beam": max(n_best or 1, 4)} | search_options)
    tokenizer = model.tokenizer
    check_abilities(
        model, search, check_values(EvaluateStage, "translate", {"kind": "evaluate", "context": context}).context
    )
    if model.address and (n_best or 1) > 1:
        raise PolymtError("a server gives only one translation")
    if n_best is not None and not 1 <= n_best <= (search.draws or search.beam):
        raise PolymtError(f"the {n_best} best translations need a beam, or an mbr, of at least that size")
    source = known_source(source, tokenizer.languages) if source else None
    pivot = known_language(pivot, tokenizer.languages) if pivot else None
    to = known_language(to, tokenizer.languages)
    if not source and len(others := search.examples.keys() - {to}) == 1:
        source = others.pop()
    check_examples(search, source, to, encoding)
    pivot = None if pivot in (source, to) else pivot
    options = TranslateOptions(
        source, to, search, pivot, direct, (seed,), split, n_best, encoding=encoding, context=context
    )
    template, is_tuned = tokenizer.template, bool(model.history.supervised)
    must_be_told = (
        template.uses_prompts or template.target_side or model.config.is_baseline or (template.chat and is_tuned)
    )
    if must_be_told and not source and not (model.history.is_whole and len(usable_sources(model, options)) > 1):
        options = replace(options, source=(source := model.history.only_source(to)), is_source_assumed=True)
    if (glossary or memory) and is_text_to_text(to):
        raise PolymtError(f"a {'glossary' if glossary else 'memory'} is for translating, and {to} is another task")
    if isinstance(glossary, str | PathLike):
        sources = [source] if source else usable_sources(model, options)
        terms = Glossary.read(Path(glossary), sources or [to], to, glossary_encoding)
    else:
        terms = Glossary((glossary or {}).items())
    options = replace(options, memory=Memory.read(Path(memory), source, to)) if memory else options
    return replace(options, glossary=terms, pivot=None if options.pivot == source else options.pivot)


def _route(model: SavedModel, options: TranslateOptions, source: str) -> list[str] | None:
    """The languages after the source, up to the target."""
    route = list[str]()
    stops = [source, *([options.pivot] if options.pivot and options.pivot != source else []), options.to]
    for before, after in pairwise(stops):
        if (pivots := [] if options.direct and not model.config.is_baseline else model.pivots(before, after)) is None:
            return None
        route += [after] if options.search.vote else [*pivots, after]  # a vote has its own pivot
    return route


def _lacking(model: SavedModel, what: str) -> PolymtError:
    trained = sorted(map("-".join, model.history.supervised | model.history.synthetic))
    known = f" It has {', '.join(trained)}." if 0 < len(trained) <= _MOST_DIRECTIONS_NAMED else ""
    advice = "" if model.config.is_baseline else " To try it anyway, add --direct, or direct=True in Python."
    if forgotten := sorted(model.history.forgotten):
        return PolymtError(
            f"this model cannot translate {what}: it has forgotten how to write {', '.join(forgotten)}.{advice}"
        )
    return PolymtError(f"this model was never trained to translate {what}.{known}{advice}")


def usable_sources(model: SavedModel, options: TranslateOptions) -> list[str]:
    """The languages of text that the model can translate under those options."""
    languages = [code for code in model.tokenizer.languages if code != options.to and not is_text_to_text(code)]
    return [source for source in languages if _route(model, options, source)]


def possible_sources(model: SavedModel, options: TranslateOptions) -> list[str]:
    """The languages among which each line's must be detected. There are none if it is given, or changes nothing."""
    if options.source:
        legs_of(model, options)
        return []
    if model.tokenizer.template.chat:  # it need not be told
        return []
    sources, first = usable_sources(model, options), options.pivot or options.to
    if not (sources or _route(model, options, options.to)):
        raise _lacking(model, f"into {options.to}" + (f" by way of {options.pivot}" if options.pivot else ""))
    has_one_way = all(
        _route(model, replace(options, to=first, pivot=None), source) == [first]
        and not model.uses_baseline(source, first)
        for source in sources
    )
    return [] if has_one_way else sources


def legs_of(model: SavedModel, options: TranslateOptions) -> list[tuple[str | None, str]]:
    """The directions that the model translates in, one after another. Without a source, the first is direct."""
    source = options.source
    if (route := _route(model, options, source or options.pivot or options.to)) is None:
        if source or options.pivot:
            raise _lacking(model, f"from {source or options.pivot} into {options.to}")
        route = [options.to]  # `possible_sources` has found some
    if options.pivot and not source:
        route = [options.pivot, *route]
    return list(zip([source, *route], route, strict=False))


def require_translator(model: SavedModel) -> None:
    if not model.config.translates:
        advice = " `model.init` can build on it." if not model.config.is_baseline else ""
        raise PolymtError(f"{model} is {model.config.kind}, and cannot translate.{advice}")


def require_plain_search(search: Search) -> None:
    if not search.is_plain:
        raise PolymtError("a baseline has its own search, without sample, mbr, contrast, vote or no_repeat_ngram")
