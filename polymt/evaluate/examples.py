"""The best and worst translations, and where the decoder looked while it wrote them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from polymt.config.languages import medium_of
from polymt.corpus.manifest import MediumLine
from polymt.decode.attention import attention_of
from polymt.decode.searcher import shared_searcher
from polymt.evaluate.job import Evaluation, Route
from polymt.evaluate.translations import Scored
from polymt.parallel import ParallelMap
from polymt.ragged import Ragged
from polymt.text.lines import read_lines

_EACH = 3
_MOST_PIECES = 48


@dataclass(frozen=True)
class Example:
    verdict: str
    route: Route
    line: int
    chrf: float
    texts: dict[str, str]
    source_pieces: list[str]
    attention: list[tuple[str, list[float]]]  # each piece of the output, and its weights on the source's


def _example(job: Evaluation, chosen: tuple[str, Route, float, int]) -> Example:
    (verdict, route, chrf, line), searcher = chosen, shared_searcher(job.model, job.device)
    texts = {
        "source": route.test.lines(route.source)[line],
        "output": list(read_lines(route.path(job.folder)))[line],
        "reference": route.test.lines(route.target)[line],
    }
    if medium_of(route.source):
        texts["source"] = MediumLine.of(texts["source"]).file_name
    if job.model.shape.is_baseline or medium_of(route.source):
        return Example(verdict, route, line + 1, chrf, texts, [], [])
    tokenizer, most = searcher.tokenizer, min(searcher.longest, _MOST_PIECES)
    source, output = (
        tokenizer.encode([texts[x]], code)[0][:most] for x, code in (("source", route.source), ("output", route.target))
    )
    frame = tokenizer.frame(route.source, route.target)
    framed = [*frame.before_source, *source, *frame.after_source]
    (weights,) = attention_of(searcher, Ragged.of([source]), Ragged.of([output]), route.source, route.target)
    rows = [(tokenizer.pieces()[token], own.tolist()) for token, own in zip(output, weights, strict=True)]
    return Example(verdict, route, line + 1, chrf, texts, [tokenizer.pieces()[token] for token in framed], rows)


def pick_examples(job: Evaluation, scored: Sequence[Scored], parallel_map: ParallelMap) -> list[Example]:
    """Each from another direction. Those without bitext come first, since they are what is in doubt."""
    direct = [each for each in scored if not each.route.pivot]
    direct = [each for each in direct if each.row["kind"] != "supervised"] or direct
    best = sorted(direct, key=lambda each: -each.extremes[1][0])[:_EACH]
    worst = sorted(direct, key=lambda each: each.extremes[0][0])[:_EACH]
    chosen = [("best", each.route, *each.extremes[1]) for each in best]
    chosen += [("worst", each.route, *each.extremes[0]) for each in worst]
    return list(parallel_map(partial(_example, job), chosen))
