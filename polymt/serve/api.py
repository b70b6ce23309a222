"""LibreTranslate's routes."""

import hmac
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import regex
from aiohttp import web
from aiohttp.typedefs import Handler

from polymt.console import warn
from polymt.errors import GpuFailed, OutOfMemory, PolymtError
from polymt.serve.admission import Admission, Full
from polymt.serve.service import Question, Service

MOST_BYTES, MOST_CHARACTERS, MOST_TEXTS = 1 << 20, 100_000, 1000  # of a request
_PAGE = Path(__file__).with_name("page.html")
_GPU_FAILED = "The GPU has failed, and the server must be restarted"
_NO_TEXT = regex.compile(r"[\0\p{Surrogate}]")
_FROM_ANY_SITE = {"Access-Control-Allow-Origin": "*", "Access-Control-Allow-Headers": "Authorization, Content-Type"}


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        self.status, self.message = status, message


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        response = web.Response() if request.method == "OPTIONS" else await handler(request)
    except Refusal as refusal:
        response = web.json_response({"error": refusal.message}, status=refusal.status)
    except GpuFailed:
        response = web.json_response({"error": _GPU_FAILED}, status=503)
    except OutOfMemory:
        response = web.json_response({"error": "The server is out of memory"}, status=503)
    except PolymtError as error:
        response = web.json_response({"error": str(error)}, status=400)
    except Full:
        response = web.json_response(
            {"error": "Too many requests are waiting"}, status=429, headers={"Retry-After": "1"}
        )
    except web.HTTPException as error:
        response = web.json_response({"error": error.text}, status=error.status)
        error.__traceback__ = None  # it would keep the request, in a cycle
    response.headers.update(_FROM_ANY_SITE)
    return response


def _text(fields: Mapping[str, Any], name: str, default: str | None = None) -> str:
    value = fields.get(name) or default
    if not isinstance(value, str):
        raise Refusal(400, f"Invalid request: {'missing' if value is None else 'invalid'} {name} parameter")
    return value


def _texts(fields: Mapping[str, Any]) -> list[str]:
    if (given := fields.get("q")) is None:
        raise Refusal(400, "Invalid request: missing q parameter")
    texts = given if isinstance(given, list) else [given]
    if not all(isinstance(text, str) for text in texts):
        raise Refusal(400, "Invalid request: q must be a text, or a list of texts")
    if len(texts) > MOST_TEXTS or sum(map(len, texts)) > MOST_CHARACTERS:
        raise Refusal(413, f"Invalid request: the limit is {MOST_TEXTS} texts, and {MOST_CHARACTERS} characters in all")
    if any(map(_NO_TEXT.search, texts)):
        raise Refusal(400, "Invalid request: q is not valid text")
    return texts


def _alternatives(fields: Mapping[str, Any]) -> int:
    if not regex.fullmatch(r"[0-9]{1,4}", given := str(fields.get("alternatives") or 0)):
        raise Refusal(400, "Invalid request: alternatives must be a number")
    return int(given)


class Api:
    def __init__(self, service: Service, api_key: str | None) -> None:
        self._service, self._admission, self._api_key = service, Admission(service.answer), api_key

    async def _fields(self, request: web.Request) -> dict[str, Any]:
        """From JSON, a form or the address."""
        if (request.content_length or 0) > MOST_BYTES:
            raise Refusal(413, f"Invalid request: the limit is {MOST_BYTES} bytes")
        try:
            body = await request.json() if request.content_type == "application/json" else dict(await request.post())
            fields = {**request.query, **body}
        except (ValueError, TypeError, LookupError, RecursionError, AssertionError):
            raise Refusal(400, "Invalid request: the body is neither a JSON object nor a form") from None
        key = str(fields.get("api_key") or request.headers.get("Authorization", "").removeprefix("Bearer "))
        if self._api_key and not hmac.compare_digest(key.encode(errors="replace"), self._api_key.encode()):
            raise Refusal(403, "Invalid API key" if key else "This server needs an API key")
        return fields

    async def translate(self, request: web.Request) -> web.Response:
        fields, service = await self._fields(request), self._service
        texts, source, format_ = _texts(fields), _text(fields, "source"), _text(fields, "format", "text")
        if format_ not in ("text", "html"):
            raise Refusal(400, f"{format_[:40]} format is not supported")
        target, extras = service.language(_text(fields, "target")), {}
        if source == "auto":
            shown = " ".join(texts)[:20_000]
            detected = service.detect(regex.sub(r"<[^<>]*>", " ", shown) if format_ == "html" else shown)
            source, extras["detectedLanguage"] = detected["language"], [detected] * len(texts)
        question = Question(texts, service.language(source), target, format_ == "html", _alternatives(fields))

        try:
            answer = await self._admission.ask(question)
        except (PolymtError, Full):
            raise
        except Exception as error:
            warn(f"a translation failed: {error!r}")
            raise Refusal(500, "Cannot translate this text") from None
        results: dict[str, list[Any]] = {"translatedText": [best for best, *_ in answer], **extras}
        if question.alternatives:
            results["alternatives"] = [[text for text in dict.fromkeys(own) if text != own[0]] for own in answer]
        is_list = isinstance(fields["q"], list)
        return web.json_response({key: values if is_list else values[0] for key, values in results.items()})

    async def detect(self, request: web.Request) -> web.Response:
        return web.json_response([self._service.detect(" ".join(_texts(await self._fields(request))))])

    async def languages(self, _: web.Request) -> web.Response:
        return web.json_response(self._service.languages())

    async def health(self, _: web.Request) -> web.Response:
        if self._service.failure:
            return web.json_response({"status": "failed", "error": _GPU_FAILED}, status=503)
        return web.json_response({"status": "ok", "waiting": self._admission.waiting})

    async def settings(self, _: web.Request) -> web.Response:
        has_key, features = (
            bool(self._api_key),
            {"suggestions": False, "filesTranslation": False, "supportedFilesFormat": []},
        )
        return web.json_response({"charLimit": MOST_CHARACTERS, "apiKeys": has_key, "keyRequired": has_key, **features})

    async def page(self, _: web.Request) -> web.Response:
        return web.Response(body=_PAGE.read_bytes(), content_type="text/html", charset="utf-8")

    def application(self) -> web.Application:
        application = web.Application(middlewares=[_errors_as_json], client_max_size=MOST_BYTES)
        application.add_routes(
            [
                web.post("/translate", self.translate),
                web.post("/detect", self.detect),
                web.get("/languages", self.languages),
                web.post("/languages", self.languages),  # as older clients ask
                web.get("/frontend/settings", self.settings),
                web.get("/health", self.health),
                web.get("/", self.page),
            ]
        )
        return application
