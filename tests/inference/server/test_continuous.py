"""Continuous batching in the real server, and the server on a GPU, whose graphs and faults are emulated."""

import json
import random
import re
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial

import pytest

import polymt as api
from polymt.inference.server.scheduler import ContinuousSearcher
from polymt.inference.server.service import Question, Service
from polymt.models.io.find import find_model
from tests.inference.server.test_server import ASKED, ask
from tests.support import ROOT, small_job, wait_for

PROGRAM = """
import sys, pytest, torch
from polymt.cli import main
from polymt.inference.search import continuous, slots
from polymt.inference.server import service
from tests.gpu.emulated_graphs import emulate_graphs
{}
main()
"""
ON_A_GPU = """
emulate_graphs(pytest.MonkeyPatch(), lambda graph: print("recorded", flush=True))
slots._USUAL_POSITIONS = 40  # so that even this model has sentences that need more
"""
TELLING_WHAT_JOINS = """
add = continuous.GrowingBatch.add
def tell_and_add(self, request):
    print(len(self._pool), len(request), flush=True)
    return add(self, request)
continuous.GrowingBatch.add = tell_and_add
"""
FAILING = """
add = continuous.GrowingBatch.add
def add_or_fail(self, request):
    if len(request) > 8:
        {}
    return add(self, request)
continuous.GrowingBatch.add = add_or_fail
"""


@contextmanager
def changed_server(model, change, folder):
    """`printed()` gives the lines that the change has printed since the last call."""
    out, errors = folder / "out", folder / "errors"
    command = [sys.executable, "-c", PROGRAM.format(change), "serve", model, "--port", "0"]
    with (
        out.open("w") as to_out,
        errors.open("w") as to_errors,
        out.open() as from_out,
        subprocess.Popen(command, stdout=to_out, stderr=to_errors, cwd=ROOT) as server,
    ):
        try:
            ready = wait_for(lambda: re.search(r"Serving at .*:(\d+)\n", errors.read_text()) or server.poll())
            server.port, server.printed, server.errors = int(ready[1]), from_out.readlines, errors.read_text
            yield server
        finally:
            server.terminate()
    assert "Traceback" not in errors.read_text()


def mixed_requests(count, lines):
    draw = random.Random(0)
    texts = [", ".join(draw.choices(lines, k=draw.choice([1, 1, 1, 2, 4]))) for _ in range(3 * count)]
    requests = [{"q": texts[3 * at : 3 * at + draw.choice([1, 1, 1, 3])]} for at in range(count)]
    for request in requests[::25]:
        request |= {"q": [f"<p><b>{text}</b></p>" for text in request["q"]], "format": "html"}
    return [ASKED | request | {"target": draw.choice(["de", "fr"])} for request in requests]


def test_on_a_gpu_500_requests_of_mixed_lengths_record_no_graph(trained_run, toy_recipe, tmp_path):
    lines = (toy_recipe.parent / "test.en").read_text().splitlines()
    requests, translator = mixed_requests(500, lines), api.Translator.load(trained_run)
    with changed_server(trained_run, ON_A_GPU, tmp_path) as server, ThreadPoolExecutor(48) as clients:
        assert len(server.printed()) >= 4, "both kinds of room, each with graphs of several sizes"
        answers = [ask(server.port, "/translate", each) for each in requests[:5]]
        answers += clients.map(lambda each: ask(server.port, "/translate", each), requests[5:])
        assert server.printed() == [] and "warning" not in server.errors()
    assert {status for status, _ in answers} == {200}
    pairs = [
        (r["q"], answer["translatedText"])
        for r, (_, answer) in zip(requests, answers, strict=True)
        if r["target"] == "de"
    ]
    texts, found = ([text for pair in pairs if "<" not in pair[0][0] for text in pair[side]] for side in (0, 1))
    assert found == translator.translate(texts, "de")


def test_without_its_warm_up_that_server_would_record(trained_run, tmp_path):
    with changed_server(trained_run, f"{ON_A_GPU}\nservice.Service._warm_up = lambda self: None", tmp_path) as server:
        assert ask(server.port, "/translate", ASKED)[0] == 200 and server.printed()


@pytest.fixture(scope="module")
def watched(trained_run, tmp_path_factory):
    with changed_server(trained_run, TELLING_WHAT_JOINS, tmp_path_factory.mktemp("watched")) as server:
        yield server


def joined(server):
    """For each admission: the sentences that were running, and those that were offered."""
    return [tuple(map(int, line.split())) for line in server.printed()]


def test_a_short_request_joins_a_long_one_and_a_client_that_has_gone_is_dropped(watched, toy_recipe):
    lines = [line for line in (toy_recipe.parent / "mono.en").read_text().splitlines() if len(line) < 24] * 10
    texts = ["\n\n".join(lines[at : at + 4]) for at in range(0, 4000, 4)]
    body, _ = json.dumps(ASKED | {"q": texts}).encode(), joined(watched)
    head = (
        f"POST /translate HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", watched.port)) as client:
        client.sendall(head.encode() + body)
        admissions = wait_for(lambda: joined(watched), pause=0.001)
        assert "März" in ask(watched.port, "/translate", ASKED)[1]["translatedText"]
        assert ask(watched.port, "/health")[1]["waiting"] == 1, "the long one"
    wait_for(lambda: ask(watched.port, "/health")[1]["waiting"] == 0)
    assert ask(watched.port, "/translate", ASKED)[0] == 200
    admissions += joined(watched)
    assert any(running for running, _ in admissions) and sum(offered for _, offered in admissions) < 4000 / 2


def test_a_list_of_pages_is_searched_together(watched):
    pages, _ = [f'<p title="in {days} days">in <b>{days}</b> days</p>' for days in range(2, 32)], joined(watched)
    _, answer = ask(watched.port, "/translate", ASKED | {"q": pages, "format": "html"})
    assert answer["translatedText"][10] == '<p title="in 12 Tagen">in <b>12</b> Tagen</p>'
    assert joined(watched) == [(0, 30), (0, 30)], "the attributes, and the texts"


@pytest.mark.parametrize(
    ("model", "search"), [({"architecture": "lstm"}, {}), ({"max_length": 300, "window": 8}, {}), ({}, {"int8": True})]
)
def test_other_kinds_of_search_answer_many_threads_as_they_would_one(model, search, toy_folder, tmp_path):
    run = api.run(small_job(toy_folder, tmp_path / "run", model=model))
    texts = [*(f"in {days} days" for days in range(2, 10)), "in 3 days " * 30]
    with closing(ContinuousSearcher(find_model(run), "cpu")) as searcher, ThreadPoolExecutor(4) as clients:
        answer = partial(Service(searcher, {"beam": 2, **search}).answer, client_has_gone=threading.Event())
        found = [
            own.translations[0][0] for own in clients.map(answer, (Question([text], "en", "de") for text in texts))
        ]
    assert found == api.Translator.load(run).translate(texts, "de", source="en", beam=2, **search)


MANY = ASKED | {"q": [f"in {days} days" for days in range(2, 32)]}


def test_running_out_of_memory_costs_no_request(trained_run, tmp_path):
    with changed_server(trained_run, FAILING.format("torch.empty(1 << 50)"), tmp_path) as server:
        expected = api.Translator.load(trained_run).translate(MANY["q"], "de")
        assert ask(server.port, "/translate", MANY) == (200, {"translatedText": expected})
        assert "half the size" in server.errors() and ask(server.port, "/health")[0] == 200


def test_after_a_kernel_crashes_the_server_says_so(trained_run, tmp_path):
    crash = "raise torch.AcceleratorError('CUDA error: an illegal memory access was encountered')"
    with changed_server(trained_run, FAILING.format(crash), tmp_path) as server:
        assert ask(server.port, "/health") == (200, {"status": "ok", "waiting": 0})
        assert [ask(server.port, "/translate", each)[0] for each in (ASKED, MANY, ASKED)] == [200, 503, 503]
        status, health = ask(server.port, "/health")
        assert (status, health["status"]) == (503, "failed") and server.errors().count("POLYMT_PLAIN=1") == 1
