"""The server beside bulk translation, and its memory over many requests.

    python tools/bench_server.py MODEL FILE SOURCE TARGET [--clients 32] [--requests N]

Each client sends one of FILE's lines at a time. In a last round, every tenth request is only a line's first three
words. Then 200 lines go as one list, of texts and of HTML paragraphs. The server and the bulk run get one thread.

With --requests, the clients send so many short ones, every fifth of them bad in some way, and the server's memory is
printed.
"""

import argparse
import asyncio
import html
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import aiohttp
import numpy as np
import psutil
import torch
from turns import seconds_in_turns, speed_ratio

from polymt import Translator
from polymt.data.text.lines import read_lines


async def send(url: str, requests: Iterator[dict], clients: int) -> tuple[list[float], Counter]:
    """Each request's seconds, in their order, and the number of each status."""
    seconds, statuses, numbered = {}, Counter(), enumerate(requests)

    async def client(session: aiohttp.ClientSession) -> None:
        for number, request in numbered:
            began = time.perf_counter()
            async with session.post(url, **request) as response:
                await response.read()
            seconds[number] = time.perf_counter() - began
            statuses[response.status] += 1

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(client(session) for _ in range(clients)))
    return [seconds[number] for number in sorted(seconds)], statuses


def mixed(numbers: range, lines: list[str], asked: dict) -> Iterator[dict]:
    for number in numbers:
        text = f"{' '.join(lines[number % len(lines)].split()[:2])} {number}"
        bad = [{"data": b"{", "headers": {"Content-Type": "application/json"}}, {"json": {"q": text}}]
        bad += [{"json": asked | {"q": text, "target": f"x{number}"}}, {"json": asked | {"q": "a" * 100_001}}]
        good = [{"json": asked | {"q": text}}] * 14 + [{"data": asked | {"q": f"<b>{text}</b>", "format": "html"}}]
        yield [*bad, *good, {"json": asked | {"q": f"{text} {{n}}", "source": "auto"}}][number % 20]


def print_waits(what: str, seconds: list[float]) -> None:
    median, nearly_all = 1000 * np.percentile(seconds, [50, 99])
    print(f"the wait for {what}: median {median:.0f} ms, 99th percentile {nearly_all:.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "file", "source", "target"):
        parser.add_argument(name)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--requests", type=int)
    options = parser.parse_args()

    lines, asked = list(read_lines(Path(options.file))), {"source": options.source, "target": options.target}
    command = [sys.executable, "-m", "polymt", "serve", options.model, "--port", "0"]
    server = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    try:
        url = f"{server.stderr.readline().split()[-1]}/translate"
        for start in range(0, options.requests or 0, 10_000):
            _, statuses = asyncio.run(send(url, mixed(range(start, start + 10_000), lines, asked), options.clients))
            memory = psutil.Process(server.pid).memory_info().rss >> 20
            print(f"{start + 10_000:,}: {memory} MiB, {dict(statuses)}", flush=True)
        if options.requests:
            return
        torch.set_num_threads(1)
        translator, bulk, served, latencies = Translator.load(options.model), [], [], []
        for _ in range(options.rounds):
            began = time.perf_counter()
            translator.translate(lines, options.target, source=options.source)
            bulk.append(time.perf_counter() - began)
            latencies += asyncio.run(send(url, ({"json": asked | {"q": line}} for line in lines), options.clients))[0]
            served.append(time.perf_counter() - began - bulk[-1])
        print(f"bulk: {len(lines) / np.median(bulk):.0f} lines a second; server: {speed_ratio(served, bulk)}")
        print_waits("a line", latencies)
        some_short = [line if number % 10 else " ".join(line.split()[:3]) for number, line in enumerate(lines)]
        requests = ({"json": asked | {"q": line}} for line in some_short)
        print_waits("three words", asyncio.run(send(url, requests, options.clients))[0][::10])

        def as_list(format_: str, template: str) -> None:
            texts = [template.format(html.escape(line, quote=False)) for line in lines[:200]]
            asyncio.run(send(url, iter([{"json": asked | {"q": texts, "format": format_}}]), 1))

        lists = {"text": partial(as_list, "text", "{}"), "html": partial(as_list, "html", "<p>{}</p>")}
        seconds = seconds_in_turns(lists, options.rounds)
        print(f"a list of HTML: {speed_ratio(seconds['html'], seconds['text'])} of the speed of text")
    finally:
        server.terminate()


if __name__ == "__main__":
    main()
