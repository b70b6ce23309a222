"""LibreTranslate's routes, and stopping without dropping a request."""

import asyncio
import gc
import hmac
import logging
import os
import secrets
import signal
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import regex
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler
from cachetools import TTLCache
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.aiohttp import make_aiohttp_handler

from polymt.core.console import say, warn
from polymt.core.errors import GpuFailed, OutOfMemory, PolymtError
from polymt.inference.documents import FORMATS, format_named
from polymt.inference.server.service import Question, Service, Upload

MOST_WAITING_REQUESTS, MOST_WAITING_CHARACTERS = 512, 500_000

MOST_BYTES, MOST_CHARACTERS, MOST_TEXTS = 1 << 20, 100_000, 1000  # of a request
MOST_BYTES_OF_FILE = 16 << 20
_KEPT_BYTES, _KEPT_SECONDS = 512 << 20, 1800  # of translated files, until they are fetched
_SUFFIXES = ["txt", "arb", *(suffix for format_ in FORMATS.values() for suffix in format_.suffixes.split())]
_PAGE = Path(__file__).with_name("page.html")
_GPU_FAILED = "The GPU has failed, and the server must be restarted"
_NO_TEXT = regex.compile(r"[\0\p{Surrogate}]")
_FROM_ANY_SITE = {"Access-Control-Allow-Origin": "*", "Access-Control-Allow-Headers": "Authorization, Content-Type"}

_SECONDS_TO_FINISH = 600
_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)  # seconds


Result = TypeVar("Result")


class Full(Exception):
    pass


class Admission:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(MOST_WAITING_REQUESTS)
        self.waiting = self._characters = 0

    async def ask(self, answer: Callable[[threading.Event], Result], size: int) -> Result:
        if self.waiting >= MOST_WAITING_REQUESTS or self._characters + size > MOST_WAITING_CHARACTERS:
            raise Full
        self.waiting, self._characters = self.waiting + 1, self._characters + size
        client_has_gone = threading.Event()
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, answer, client_has_gone)
        except PolymtError:
            raise
        except Exception as error:
            warn(f"a translation failed: {error!r}")
            raise Refusal(500, "Cannot translate this text") from None
        finally:
            client_has_gone.set()  # aiohttp cancels the handler of a connection that has closed
            self.waiting, self._characters = self.waiting - 1, self._characters - size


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
    return response


@web.middleware
async def _for_any_site(request: web.Request, handler: Handler) -> web.StreamResponse:
    response = await handler(request)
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


def _detected(guess: tuple[str, float]) -> dict[str, Any]:
    return {"confidence": round(100 * guess[1], 1), "language": guess[0]}


class Metrics:
    """For Prometheus. No label has anything that a client chose freely."""

    def __init__(self, admission: Admission) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter("polymt_requests", "Answered requests", ["route", "status"], registry=registry)
        self._seconds = Histogram(
            "polymt_request_seconds", "The time to answer", ["route"], registry=registry, buckets=_BUCKETS
        )
        self.characters = Counter("polymt_characters", "Translated characters", ["source", "target"], registry=registry)
        Gauge("polymt_waiting_requests", "Accepted and not answered", registry=registry).set_function(
            lambda: admission.waiting
        )

    @web.middleware
    async def count(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        began, response = time.monotonic(), await handler(request)
        route = resource.canonical if (resource := request.match_info.route.resource) else "other"
        self._requests.labels(route, response.status).inc()
        self._seconds.labels(route).observe(time.monotonic() - began)
        return response


class Api:
    def __init__(self, service: Service, api_key: str | None) -> None:
        self._service, self._admission, self._api_key = service, Admission(), api_key
        self._uploads: set[asyncio.Task[Any]] = set()
        self._metrics = Metrics(self._admission)
        self._files: TTLCache[str, bytes] = TTLCache(
            _KEPT_BYTES, _KEPT_SECONDS, getsizeof=lambda content: len(content) + 1000
        )

    async def _fields(self, request: web.Request, most_bytes: int = MOST_BYTES) -> dict[str, Any]:
        """From JSON, a form or the address."""
        if (request.content_length or 0) > most_bytes:
            raise Refusal(413, f"Invalid request: the limit is {most_bytes} bytes")
        request, task = request.clone(client_max_size=most_bytes), asyncio.current_task()
        assert task
        self._uploads.add(task)
        try:
            body = await request.json() if request.content_type == "application/json" else dict(await request.post())
            fields = {**request.query, **body}
        except (ValueError, TypeError, LookupError, RecursionError, AssertionError):
            raise Refusal(400, "Invalid request: the body is neither a JSON object nor a form") from None
        finally:
            self._uploads.discard(task)
        key = str(fields.get("api_key") or request.headers.get("Authorization", "").removeprefix("Bearer "))
        if self._api_key and not hmac.compare_digest(key.encode(errors="replace"), self._api_key.encode()):
            raise Refusal(403, "Invalid API key" if key else "This server needs an API key")
        return fields

    async def translate(self, request: web.Request) -> web.Response:
        fields, service = await self._fields(request), self._service
        texts, source, format_ = _texts(fields), _text(fields, "source"), _text(fields, "format", "text")
        if format_ not in ("text", "html"):
            raise Refusal(400, f"{format_[:40]} format is not supported")
        language = None if source == "auto" else service.language(source, is_source=True)
        target = service.language(_text(fields, "target"))
        question = Question(texts, language, target, format_ == "html", _alternatives(fields))
        answer = await self._admission.ask(partial(service.answer, question), question.size)
        found = answer.translations
        for text, (detected, _) in zip(texts, answer.sources, strict=True):
            self._metrics.characters.labels(detected, target).inc(len(text))
        results: dict[str, list[Any]] = {"translatedText": [best for best, *_ in found]}
        if language is None:
            results["detectedLanguage"] = list(map(_detected, answer.sources))
        if question.alternatives:
            results["alternatives"] = [
                [text for text in dict.fromkeys(candidates) if text != candidates[0]] for candidates in found
            ]
        is_list = isinstance(fields["q"], list)
        body = {key: values if is_list else values[0] for key, values in results.items()}
        return web.json_response(body | ({"warnings": answer.warnings} if answer.warnings else {}))

    async def translate_file(self, request: web.Request) -> web.Response:
        fields, service = await self._fields(request, MOST_BYTES_OF_FILE), self._service
        if not isinstance(file := fields.get("file"), web.FileField):
            raise Refusal(400, "Invalid request: missing file parameter")
        with file.file:
            name, content = regex.sub(r".*[/\\]|[^\w .-]", "", file.filename)[-200:], file.file.read()
        if (suffix := Path(name).suffix.lower().removeprefix(".")) not in _SUFFIXES:
            raise Refusal(400, f"{name}: unsupported format. This server takes {', '.join(_SUFFIXES)}")
        source = None if _text(fields, "source") == "auto" else service.language(fields["source"], is_source=True)
        format_ = "json" if suffix == "arb" else format_named(suffix)
        upload = Upload(name, format_, content, source, service.language(_text(fields, "target")))
        made, warnings = await self._admission.ask(partial(service.answer_file, upload), MOST_CHARACTERS)
        # Its address is the only key that a download needs, so no one must be able to guess it.
        key = f"{secrets.token_urlsafe(24)}.{Path(name).stem}_{upload.target}.{suffix}"
        self._files[key] = made
        body = {"translatedFileUrl": str(request.url.origin() / "download_file" / key)}
        return web.json_response(body | ({"warnings": warnings} if warnings else {}))

    async def download_file(self, request: web.Request) -> web.Response:
        """Always as an attachment: a browser must not run an uploaded page as this site's own."""
        if (content := self._files.get(key := request.match_info["name"])) is None:
            raise Refusal(404, f"There is no such file. A translation is kept for {_KEPT_SECONDS // 60} minutes")
        disposition = f"attachment; filename*=UTF-8''{quote(key.partition('.')[2])}"
        headers = {"Content-Disposition": disposition, "X-Content-Type-Options": "nosniff"}
        return web.Response(body=content, content_type="application/octet-stream", headers=headers)

    async def detect(self, request: web.Request) -> web.Response:
        text = " ".join(_texts(await self._fields(request)))
        return web.json_response([_detected(await asyncio.to_thread(self._service.detect, text))])

    def drop_uploads(self) -> None:
        """A request that is still arriving has not been accepted, and a stopping server reads no more of it."""
        for task in self._uploads:
            task.cancel()

    async def languages(self, _: web.Request) -> web.Response:
        return web.json_response(self._service.languages())

    async def health(self, _: web.Request) -> web.Response:
        if self._service.failure:
            return web.json_response({"status": "failed", "error": _GPU_FAILED}, status=503)
        return web.json_response({"status": "ok", "waiting": self._admission.waiting})

    async def settings(self, _: web.Request) -> web.Response:
        has_key = bool(self._api_key)
        features = {
            "suggestions": False,
            "filesTranslation": True,
            "supportedFilesFormat": [f".{suffix}" for suffix in _SUFFIXES],
            "model": self._service.name,
        }
        return web.json_response({"charLimit": MOST_CHARACTERS, "apiKeys": has_key, "keyRequired": has_key, **features})

    async def page(self, _: web.Request) -> web.Response:
        return web.Response(body=_PAGE.read_bytes(), content_type="text/html", charset="utf-8")

    def application(self) -> web.Application:
        # Without a key, any page that the user opens could otherwise read from the model.
        middlewares = [_for_any_site, _errors_as_json] if self._api_key else [_errors_as_json]
        application = web.Application(middlewares=[self._metrics.count, *middlewares], client_max_size=MOST_BYTES)
        application.add_routes(
            [
                web.post("/translate", self.translate),
                web.post("/translate_file", self.translate_file),
                web.get("/download_file/{name}", self.download_file),
                web.post("/detect", self.detect),
                web.get("/languages", self.languages),
                web.post("/languages", self.languages),  # as older clients ask
                web.get("/frontend/settings", self.settings),
                web.get("/health", self.health),
                web.get("/metrics", make_aiohttp_handler(self._metrics.registry)),
                web.get("/", self.page),
            ]
        )
        return application


async def _serve(service: Service, host: str, port: int, api_key: str | None) -> None:
    api, stopping = Api(service, api_key), asyncio.Event()
    application = api.application()

    async def drop_uploads(_: web.Application) -> None:
        api.drop_uploads()

    application.on_shutdown.append(drop_uploads)
    runner = web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=_SECONDS_TO_FINISH)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port, backlog=1024).start()
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise PolymtError(f"cannot listen on {host}, port {port}: {reason}") from None
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)

    address, port = runner.addresses[0][:2]
    if not (api_key or ip_address(address).is_loopback):
        warn("other machines can use this server, and it has no --api-key")
    say(f"Serving at http://{f'[{address}]' if ':' in address else address}:{port}")
    await stopping.wait()
    asyncio.get_running_loop().remove_signal_handler(signal.SIGINT)  # so that Ctrl-C now stops at once
    say("Stopping, once the requests that were accepted have been answered.")
    await runner.cleanup()


def serve(service: Service, host: str, port: int, api_key: str | None) -> None:
    # What is not even HTTP gets its 400, and needs no traceback.
    logging.getLogger("aiohttp.server").addFilter(
        lambda record: (
            not (
                record.exc_info
                and isinstance(record.exc_info[1], HttpProcessingError | ConnectionError | web.RequestPayloadError)
            )
        )
    )
    gc.freeze()  # or each full collection would stop every thread while it looks through torch's objects
    asyncio.run(_serve(service, host, port, api_key))
