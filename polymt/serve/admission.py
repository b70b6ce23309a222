"""The requests that have been accepted. Each has a thread for its text, and waits there for the model."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from polymt.serve.service import Answer, Question

MOST_WAITING_REQUESTS, MOST_WAITING_CHARACTERS = 512, 500_000


class Full(Exception):
    pass


class Admission:
    def __init__(self, answer: Callable[[Question, threading.Event], Answer]) -> None:
        self._answer, self._threads = answer, ThreadPoolExecutor(MOST_WAITING_REQUESTS)
        self.waiting = self._characters = 0

    async def ask(self, question: Question) -> Answer:
        if self.waiting >= MOST_WAITING_REQUESTS or self._characters + question.size > MOST_WAITING_CHARACTERS:
            raise Full
        self.waiting, self._characters = self.waiting + 1, self._characters + question.size
        client_has_gone = threading.Event()
        try:
            return await asyncio.get_running_loop().run_in_executor(
                self._threads, self._answer, question, client_has_gone
            )
        finally:
            client_has_gone.set()  # aiohttp cancels the handler of a connection that has closed
            self.waiting, self._characters = self.waiting - 1, self._characters - question.size
