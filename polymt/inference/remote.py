"""A language model behind an OpenAI-compatible server, as a `Backend`."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from typing import Any

import regex

from polymt.core.config.languages import base_language
from polymt.core.errors import HIDDEN, PolymtError, require
from polymt.core.seeds import derive_seed
from polymt.data.text.wording import Wording
from polymt.data.text.words import text_size
from polymt.inference.backend import CUT_OFF, Line, Translation
from polymt.inference.options import TranslateOptions

KEY = "OPENAI_API_KEY"
EMPTY, REFUSED, TOO_LONG = (
    f"{what}, and are blank"
    for what in ("got an empty reply from the server", "were refused by the server", "were too long for the server")
)
_REQUESTS_AT_ONCE = 16
_RETRIES, _SECONDS = 8, 600  # the client waits ever longer between tries, or as long as a rate limit asks
_ROOM_TO_THINK = 4096  # tokens
_NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}  # vLLM's and llama.cpp's

_THOUGHT = regex.compile(r"(?s)\A.*</think>|<think>.*\Z")
_PREAMBLE = regex.compile(
    r"(?i)(?:```\w*|(?:sure|certainly|of course|okay)\W*|.*\btranslat.*:\W*|here(?:'s| is| are)\b.*:\W*)"
)
_REFUSAL = regex.compile(
    r"(?i)(?:I['’]m sorry|I am sorry|sorry|I apologi[sz]e)?\W*(?:but )?I (?:can['’]?t|cannot|won['’]t|am unable)\b"
)
_QUOTED = regex.compile(r"""["“„«](?<text>[^"“”„«»]*)["”“»]|\*\*(?<text>[^*]*)\*\*""")


def translation_in(reply: str, source: str, wording: Wording) -> tuple[str, bool]:
    """Without thinking, a preamble, a label, quotes or commentary. And whether more followed, so that it is whole."""
    name = regex.escape(wording.target_label.rstrip(":\n"))
    label = regex.compile(rf"(?i)\A\W*(?:{name}(?: translation)?|translation)\W*?:[*\s]*")
    lines = [line.strip() for line in _THOUGHT.sub("", reply).replace("\0", "").splitlines()]
    if ":" not in source:
        lines = [label.sub("", line) for line in lines]
    lines = list(filter(None, lines))
    while len(lines) > 1 and (_PREAMBLE.fullmatch(lines[0]) or lines[0] == wording.target_label.strip()):
        del lines[0]
    quoted = lines and source[:1].isalnum() and _QUOTED.fullmatch(lines[0])
    return quoted["text"] if quoted else "".join(lines[:1]), len(lines) > 1


class Remote:
    def __init__(self, address: str) -> None:
        require("openai", "llm")
        import openai

        self._url, _, self._name = address.partition("#")
        self._key = os.environ.get(KEY, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise PolymtError(f"{KEY} has a character that no key has")
        self._client = openai.OpenAI(
            base_url=self._url, api_key=self._key or "none", max_retries=_RETRIES, timeout=_SECONDS
        )
        self._extra: dict[str, Any] | None = _NO_THINKING

    def _choice(self, **request: Any) -> Any:
        import openai

        create = partial(self._client.chat.completions.create, model=self._name, **request)
        if self._extra:
            with suppress(openai.BadRequestError, openai.UnprocessableEntityError):
                return create(extra_body=self._extra).choices[0]
        choice = create().choices[0]
        self._extra = None  # this server does not know them
        return choice

    def _translation(self, line: Line[str], options: TranslateOptions) -> Translation[str]:
        search, wording = options.search, Wording.of(options.source, options.to)
        request: dict[str, Any] = {"temperature": 0}
        if search.sample:
            seed = derive_seed(*options.key, line.number, line.content) % 2**31
            request = {"temperature": search.temperature, "top_p": search.top_p, "seed": seed}
        request["messages"] = [
            {"role": "user", "content": wording.message(options.pairs.get(line.number, ()), line.content)}
        ]
        limit = 2 * text_size(line.content) + 32
        for tokens in (limit, limit + _ROOM_TO_THINK):
            choice = self._choice(max_completion_tokens=tokens, **request)
            text, is_whole = translation_in(choice.message.content or "", line.content, wording)
            is_whole = is_whole or choice.finish_reason != "length"
            if is_whole or text:  # one that is only cut off loops, and would do so again
                break
        is_in_english = base_language(options.to) == "en"
        apologises = not is_in_english and _REFUSAL.match(text) and not _REFUSAL.match(line.content)
        if choice.message.refusal or choice.finish_reason == "content_filter" or apologises:
            return Translation([("", 0.0)], frozenset([REFUSED]))
        return Translation([(text, 0.0)], frozenset([EMPTY] if not text else [] if is_whole else [CUT_OFF]))

    def _checked(self, line: Line[str], options: TranslateOptions) -> Translation[str]:
        import openai

        try:
            return self._translation(line, options)
        except openai.APIStatusError as error:
            if error.status_code == 400 and regex.search(
                r"context.(?:length|size|window)|content_(?:filter|policy)", error.message
            ):
                return Translation([("", 0.0)], frozenset([TOO_LONG if "context" in error.message else REFUSED]))
            advice = f" Check {KEY}." if error.status_code in (401, 403) else ""
            said = " ".join((error.message.replace(self._key, HIDDEN) if self._key else error.message).split())
            raise PolymtError(f"{self._url} answered: {said[:300]}.{advice}") from None
        except openai.APIConnectionError:
            raise PolymtError(f"{self._url} does not answer. Once it does, run the same command again.") from None
        except (AttributeError, IndexError, TypeError, ValueError):
            raise PolymtError(f"{self._url} does not answer as OpenAI's API does. Most addresses end in /v1.") from None

    def translate(self, lines: Sequence[Line[str]], options: TranslateOptions) -> list[Translation[str]]:
        threads = ThreadPoolExecutor(_REQUESTS_AT_ONCE)
        try:
            return list(threads.map(partial(self._checked, options=options), lines))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)


remote = cache(Remote)  # one client for each address, which keeps its connections
