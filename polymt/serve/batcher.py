"""Requests that arrive together are translated together, on one thread beside the server's."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from polymt.serve.service import Answer, Question

MOST_WAITING_REQUESTS, MOST_WAITING_CHARACTERS = 512, 500_000
_CHARACTERS_AT_ONCE = 30_000
# Clients that were just answered ask again within moments, and one large batch is faster than two small ones.
_QUIET, _LONGEST_WAIT = 0.005, 0.05


class Full(Exception):
    pass


class Batcher:
    def __init__(self, answer: Callable[[Sequence[Question]], list[Answer]]) -> None:
        self._answer, self._thread = answer, ThreadPoolExecutor(1)
        self._waiting = deque[tuple[Question, asyncio.Future[Answer]]]()
        self._characters, self._has_work = 0, asyncio.Event()
        self._expected = 0  # how many will be waiting, once the last batch's clients are back

    def __len__(self) -> int:
        return len(self._waiting)

    def ask(self, question: Question) -> asyncio.Future[Answer]:
        if len(self) >= MOST_WAITING_REQUESTS or self._characters + question.size > MOST_WAITING_CHARACTERS:
            raise Full
        self._waiting.append((question, future := asyncio.get_running_loop().create_future()))
        self._characters += question.size
        self._has_work.set()
        return future

    async def _next_batch(self) -> list[tuple[Question, asyncio.Future[Answer]]]:
        await self._has_work.wait()
        deadline = time.monotonic() + _LONGEST_WAIT
        with suppress(TimeoutError):
            while len(self) < self._expected and time.monotonic() < deadline:
                self._has_work.clear()
                await asyncio.wait_for(self._has_work.wait(), _QUIET)
        batch, before = [], self._characters
        while self._waiting and before - self._characters < _CHARACTERS_AT_ONCE:
            question, future = self._waiting.popleft()
            self._characters -= question.size
            if not future.cancelled():  # its client has gone
                batch.append((question, future))
        (self._has_work.set if self._waiting else self._has_work.clear)()
        return batch

    async def run(self) -> None:
        while True:
            batch = await self._next_batch()
            questions = [question for question, _ in batch]
            answers = await asyncio.get_running_loop().run_in_executor(self._thread, self._answer, questions)
            self._expected = len(self) + len(batch)
            for (_, future), answer in zip(batch, answers, strict=True):
                if not future.cancelled():
                    future.set_result(answer)
