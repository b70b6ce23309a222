"""The server beside bulk translation, and its memory over many requests.

    python tools/bench_server.py MODEL FILE SOURCE TARGET [--clients 32] [--requests N]

Each client sends one of FILE's lines at a time. With --requests, they send so many short ones, every fifth of them
bad in some way, and prints the server's memory. The server and the bulk run get one thread.
"""

import argparse
import asyncio
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import aiohttp
import numpy as np
import psutil
import torch
from turns import speed_ratio

from polymt import Translator
from polymt.text.lines import read_lines


async def send(url: str, requests: Iterator[dict], clients: int) -> tuple[list[float], Counter]:
    """Each request's seconds, and the number of each status."""
    seconds, statuses = [], Counter()

    async def client(session: aiohttp.ClientSession) -> None:
        for request in requests:
            began = time.perf_counter()
            async with session.post(url, **request) as response:
                await response.read()
            seconds.append(time.perf_counter() - began)
            statuses[response.status] += 1

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(client(session) for _ in range(clients)))
    return seconds, statuses


def mixed(numbers: range, lines: list[str], asked: dict) -> Iterator[dict]:
    for number in numbers:
        text = f"{' '.join(lines[number % len(lines)].split()[:2])} {number}"
        bad = [{"data": b"{", "headers": {"Content-Type": "application/json"}}, {"json": {"q": text}}]
        bad += [{"json": asked | {"q": text, "target": f"x{number}"}}, {"json": asked | {"q": "a" * 100_001}}]
        good = [{"json": asked | {"q": text}}] * 14 + [{"data": asked | {"q": f"<b>{text}</b>", "format": "html"}}]
        yield [*bad, *good, {"json": asked | {"q": f"{text} {{n}}", "source": "auto"}}][number % 20]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "file", "source", "target"):
        parser.add_argument(name)
    parser.add_argument("--clients", type=int, default=32)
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
        for _ in range(3):
            began = time.perf_counter()
            translator.translate(lines, options.target, source=options.source)
            bulk.append(time.perf_counter() - began)
            latencies += asyncio.run(send(url, ({"json": asked | {"q": line}} for line in lines), options.clients))[0]
            served.append(time.perf_counter() - began - bulk[-1])
        print(f"bulk: {len(lines) / np.median(bulk):.0f} lines a second; server: {speed_ratio(served, bulk)}")
        print("latency: median {:.0f} ms, 99th percentile {:.0f} ms".format(*1000 * np.percentile(latencies, [50, 99])))
    finally:
        server.terminate()


if __name__ == "__main__":
    main()
