"""Dividing a budget among languages of unequal size."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np

Key = TypeVar("Key")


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
