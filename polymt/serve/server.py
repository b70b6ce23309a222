"""Listening, and stopping without dropping a request."""

import asyncio
import gc
import logging
import os
import signal
from ipaddress import ip_address

from aiohttp import web
from aiohttp.http import HttpProcessingError

from polymt.console import say, warn
from polymt.errors import PolymtError
from polymt.serve.api import Api
from polymt.serve.service import Service

_SECONDS_TO_FINISH = 600


async def _serve(service: Service, host: str, port: int, api_key: str | None) -> None:
    application, stopping = Api(service, api_key).application(), asyncio.Event()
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
