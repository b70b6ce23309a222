"""Cutting the model's layers into a pipeline's parts."""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise

from polymt.model.seams import Layer


def cut_into_parts(layers: Sequence[Layer], count: int) -> list[Sequence[Layer]]:
    """Consecutive runs whose dearest is as cheap as it can be. Cheap layers stay with the block before them."""
    costly = [index for index, layer in enumerate(layers) if layer.cost]
    starts = [0, *costly[1:], len(layers)]
    costs = [layers[index].cost for index in costly]

    @cache
    def best(first: int, parts: int) -> tuple[list[int], list[int]]:
        """The parts' costs, dearest first, and where each begins."""
        if parts == 1:
            return [sum(costs[first:])], [first]
        options = []
        for cut in range(first + 1, len(costs) - parts + 2):
            rest, cuts = best(cut, parts - 1)
            options.append((sorted([sum(costs[first:cut]), *rest], reverse=True), [first, *cuts]))
        return min(options)

    return [layers[starts[a] : starts[b]] for a, b in pairwise([*best(0, count)[1], len(costs)])]
