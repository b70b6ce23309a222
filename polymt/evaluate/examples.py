"""The best and worst translations, and where the decoder looked while it wrote them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from polymt.corpus.ragged import Ragged
from polymt.decode.decoder import shared_decoder
from polymt.decode.stepper import Stepper
from polymt.evaluate.job import Evaluation, Route
from polymt.evaluate.translations import Scored
from polymt.model.transformer import Transformer
from polymt.taskmap import TaskMap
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


class _Watched(Stepper):
    """Keeps the cross-attention of each call, as the mean over heads."""

    def __init__(self, model: Transformer, source: list[int], opening: Sequence[int]) -> None:
        super().__init__(model, Ragged.of([source]), [opening])
        self._tokens, self.weights = len(source), list[Tensor]()

    def _to_source(self, layer: int, query: Tensor) -> Tensor:
        scores = torch.einsum("hw,lhw->hl", query[0, 0], self._sources[layer][: self._tokens, 0]).float()
        self.weights.append((scores / query.shape[3] ** 0.5).softmax(1).mean(0))
        return super()._to_source(layer, query)


def _example(job: Evaluation, chosen: tuple[str, Route, float, int]) -> Example:
    (verdict, route, chrf, line), decoder = chosen, shared_decoder(job.model, job.device)
    texts = {
        "source": route.test.lines(route.source)[line],
        "output": list(read_lines(route.path(job.folder)))[line],
        "reference": route.test.lines(route.target)[line],
    }
    tokenizer, most = decoder.tokenizer, min(decoder.longest, _MOST_PIECES)
    source, output = (ids[:most] for ids in tokenizer.encode([texts["source"], texts["output"]]))
    frame, rows = tokenizer.frame(route.source, route.target), []
    framed = [*frame.before_source, *source, *frame.after_source]
    with decoder.computing():
        stepper = _Watched(decoder.model, framed, frame.opening)
        stepper.open()
        for token in output:
            layer = -min(2, job.model.shape.decoder_layers)  # the last but one aligns best
            rows.append((tokenizer.pieces()[token], stepper.weights[layer].tolist()))
            stepper.step(torch.tensor([token], device=decoder.device))
    return Example(verdict, route, line + 1, chrf, texts, [tokenizer.pieces()[token] for token in framed], rows)


def pick_examples(job: Evaluation, scored: Sequence[Scored], task_map: TaskMap) -> list[Example]:
    """Each from another direction. Those without bitext come first, since they are what is in doubt."""
    direct = [each for each in scored if not each.route.pivot]
    direct = [each for each in direct if each.row["kind"] != "supervised"] or direct
    best = sorted(direct, key=lambda each: -each.extremes[1][0])[:_EACH]
    worst = sorted(direct, key=lambda each: each.extremes[0][0])[:_EACH]
    chosen = [("best", each.route, *each.extremes[1]) for each in best]
    chosen += [("worst", each.route, *each.extremes[0]) for each in worst]
    return list(task_map(partial(_example, job), chosen))
