"""The errors that users see, without the passwords and tokens that their URLs may hold."""

import difflib
import errno
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

import regex
import xxhash

HIDDEN = "REDACTED"
_URL = regex.compile(r"(?<=\w://)\S+")
# A password may have a slash, as AWS's keys do. A host's port is followed by one too.
_LOGIN = regex.compile(r"^(?!(?:localhost|[\w-]+\.[\w.-]+):\d+/)[^/:@]*:[^?]*(?=@)|^[^/]*(?=@)")
_PARAMETER = regex.compile(r"""(?<=[?&#])(?<name>[^=&#]*=)?(?<value>[^&#]*[^&#'":,.)])""")
_SECRET_NAME = regex.compile(r"(?i)token|key|sig|secret|pass|pwd|auth|credential|session|policy|jwt|^code=")
_PLAIN_VALUE = regex.compile(
    rf"[\w{{}}*-]{{1,6}}|\{{\w+\}}|[\w/{{}}*.-]+\.[a-z\d{{}}]{{2,7}}|{HIDDEN}.*"
)  # or a file's name


def _parameter(found: regex.Match[str]) -> str:
    name, value = found["name"] or "", found["value"]
    if _SECRET_NAME.search(name):
        return f"{name}{HIDDEN}"
    if _PLAIN_VALUE.fullmatch(value):
        return f"{name}{value}"
    # It may be a file's id, so a short hash stays to tell files apart.
    return f"{name}{HIDDEN}-{xxhash.xxh32_hexdigest(value.encode(errors='replace'))[:4]}"


def _url(found: regex.Match[str]) -> str:
    return str(_PARAMETER.sub(_parameter, _LOGIN.sub(HIDDEN, found[0], count=1)))


def redacted(value: Any) -> Any:
    """A text, or lists and dicts of them, without any URL's login, or the parameters that may be secret."""
    if isinstance(value, dict):
        return {redacted(key): redacted(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(redacted, value))
    return _URL.sub(_url, value) if isinstance(value, str) and "://" in value else value


class PolymtError(Exception):
    """A problem that the user can fix. The command line prints its message without a traceback."""

    def __init__(self, *parts: object) -> None:
        super().__init__(*map(redacted, parts))


class Damaged(PolymtError):
    """A file of polymt's own is not as it was written."""


class UnusableFile(PolymtError):
    """A file that a corpus names cannot be read. Where it is dropped, it is counted under `rule`."""

    def __init__(self, rule: str, message: str) -> None:
        super().__init__(rule, message)
        self.rule, self.message = self.args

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


def is_out_of_memory(error: Exception) -> bool:
    """torch has a type for only some of the ways."""
    signs = (
        "out of memory",
        "CUBLAS_STATUS_ALLOC_FAILED",
        "can't allocate memory",
        "bad_alloc",
        "Cannot allocate memory",
    )
    is_named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return is_named or (isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs))


def described(error: OSError) -> str:
    advice = ". Free some space and run it again to continue." if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
    reason = error.strerror or " ".join(map(str, error.args)) or type(error).__name__
    return f"{error.filename or 'input or output failed'}: {reason}{advice}"


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown `word`: the nearest known one, or else all of them."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"did you mean '{nearest[0]}'?" if nearest else f"choose from: {', '.join(choices)}"


def require(package: str, extra: str = "export") -> None:
    if find_spec(package) is None:
        raise PolymtError(f"this needs {package}. Install it with: pip install 'polymt[{extra}]'")
