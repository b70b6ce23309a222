"""A feed hands one rank its steps, and makes the next windows meanwhile."""

from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count

from polymt.stream.batch import Split, Step, Steps
from polymt.stream.windows import StreamPlan, Windows

Feed = Generator[Step, None, None]


def prefetched(request: Callable[[int], Future[Steps]], window_steps: int, first_step: int, ahead: int) -> Feed:
    first_window, skip = divmod(first_step, window_steps)
    pending = deque(request(first_window + n) for n in range(ahead))
    for window in count(first_window + ahead):
        steps = pending.popleft().result()
        pending.append(request(window))
        yield from steps.after(skip)
        skip = 0


def local_feed(plan: StreamPlan, split: Split, rank: int, first_step: int) -> Feed:
    windows = Windows(plan, split)
    with ThreadPoolExecutor(1) as thread:

        def request(window: int) -> Future[Steps]:
            return thread.submit(lambda: windows.make(window)[rank])

        yield from prefetched(request, plan.window_steps, first_step, ahead=1)
