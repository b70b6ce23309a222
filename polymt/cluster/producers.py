"""The feed on Ray. Producers take turns at windows, and hold no state that a replacement would miss."""

from collections.abc import Sequence
from typing import Any

from polymt.cluster.actors import Slot
from polymt.stream.batch import Split
from polymt.stream.feed import Feed, prefetched
from polymt.stream.windows import StreamPlan, Windows


def start_producers(count: int, plan: StreamPlan, split: Split, max_restarts: int) -> list[Any]:
    # They claim no CPU, so that they fit beside ranks that have claimed them all.
    options = {"num_cpus": 0, "max_restarts": -1, "max_task_retries": max_restarts}
    return [Slot(threads=1).start(Windows, plan, split, **options) for _ in range(count)]


def ray_feed(producers: Sequence[Any], plan: StreamPlan, data_rank: int, first_step: int) -> Feed:
    return prefetched(
        lambda window: producers[window % len(producers)].steps.remote(window, data_rank).future(),
        plan.window_steps,
        first_step,
        ahead=len(producers),
    )
