"""The one error that users see."""

import difflib
from collections.abc import Iterable
from importlib.util import find_spec


class PolymtError(Exception):
    """A problem that the user can fix. The command line prints its message without a traceback."""


class Damaged(PolymtError):
    """A file of polymt's own is not as it was written."""


class UnusableFile(PolymtError):
    """A recording or picture cannot be read. Where it is dropped, it is counted under `rule`."""

    def __init__(self, rule: str, message: str) -> None:
        super().__init__(rule, message)
        self.rule, self.message = rule, message

    def __str__(self) -> str:
        return self.message


class Diverged(PolymtError):
    """Training has ruined the weights. It can go on from the last checkpoint, more gently."""


class WorkersLost(PolymtError):
    """A worker died or hung. The work can start again from its last checkpoint."""


class GpuFailed(PolymtError):
    """This process can no longer use its GPU."""


class OutOfMemory(PolymtError):
    """A worker ran out of memory. The work may succeed in smaller parts."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown `word`: the nearest known one, or else all of them."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"did you mean '{nearest[0]}'?" if nearest else f"choose from: {', '.join(choices)}"


def require(package: str, extra: str = "export") -> None:
    if find_spec(package) is None:
        raise PolymtError(f"this needs {package}. Install it with: pip install 'polymt[{extra}]'")
