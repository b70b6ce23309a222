"""Timing systems in turns, so that a machine's changing speed falls on all alike."""

import time
from collections.abc import Callable, Mapping
from statistics import median


def seconds_in_turns(systems: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {name: [] for name in systems}
    for _ in range(rounds):
        for name, work in systems.items():
            began = time.perf_counter()
            work()
            seconds[name].append(time.perf_counter() - began)
    return seconds


def speed_ratio(own: list[float], other: list[float]) -> str:
    """From each round's seconds: the median, and the range."""
    ratios = [theirs / ours for ours, theirs in zip(own, other, strict=True)]
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
