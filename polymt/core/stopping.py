"""Ctrl-C, TERM and USR1 all mean: save what can be saved, and stop with KeyboardInterrupt."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


@contextmanager
def _handling(handler: Callable[[int, Any], None] | None) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # only it may set handlers
        yield
        return
    before = {number: signal.getsignal(number) for number in _SIGNALS}
    try:
        if handler:
            for number in _SIGNALS:
                signal.signal(number, handler)
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous or signal.SIG_DFL)


@contextmanager
def handlers_kept() -> Iterator[None]:
    """Undo whatever handlers a library installs within the block."""
    with _handling(None):
        yield


@contextmanager
def stop_at_once() -> Iterator[None]:
    """For work that is committed piece by piece. Only the first signal interrupts, so that cleaning up can finish."""
    received: list[int] = []

    def interrupt(number: int, _: Any) -> None:
        received.append(number)
        if len(received) == 1 or number == signal.SIGINT:
            raise KeyboardInterrupt

    def interrupt_again(lost: Any) -> None:
        # Python discards an exception that a finalizer raises, and a signal can arrive in one.
        if lost.exc_type is KeyboardInterrupt:
            threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGINT)).start()
        else:
            previous_hook(lost)

    previous_hook, sys.unraisablehook = sys.unraisablehook, interrupt_again
    try:
        with _handling(interrupt):
            yield
    finally:
        sys.unraisablehook = previous_hook


@contextmanager
def stop_when_ready() -> Iterator[Callable[[], bool]]:
    """Yield a test of whether a signal has come, and interrupt after the block. A second Ctrl-C does not wait."""
    received: list[int] = []

    def note(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    with _handling(note):
        yield lambda: bool(received)
    if received:
        signal.raise_signal(received[0])
