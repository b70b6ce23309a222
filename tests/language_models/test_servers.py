"""A MODEL that another program runs: llama.cpp's real server, a server that misbehaves, and CTranslate2."""

import json
import shutil
import socket
import subprocess
import threading
import urllib.request
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import polymt as api
from polymt.data.shards.manifest import PreparedData
from polymt.data.shards.synthetic import load_corpora
from polymt.data.text.wording import Wording
from polymt.inference.remote import remote, translation_in
from polymt.models.io.find import find_model
from polymt.pipeline.evaluation.results import saved_scores
from tests.inference.server.test_server import ask, serving
from tests.language_models.conftest import chat_tokenizer, random_model
from tests.support import examples_of, polymt, refusal, saved_as, slow, small_job, wait_for
from tools.gguf_of import write_gguf

KEY = "sk-not-a-real-key"


@pytest.mark.parametrize(
    "reply",
    [
        "Ein Hund.",
        "German: Ein Hund.",
        "**German:**\nEin Hund.\nEnglish:\nA cat.",
        "Sure! Here is the translation:\n\n„Ein Hund.“\n\nNote that Hund is masculine.",
        "<think>\nA dog is: a Hund.\n</think>\n\nEin Hund.",
        "```text\nEin Hund.\n```",
    ],
)
def test_only_the_translation_is_taken_from_a_reply(reply):
    assert translation_in(reply, "A dog.", Wording.of("en", "de"))[0] == "Ein Hund."


def test_what_the_source_has_is_kept():
    for source, reply in [
        ("“A dog.”", "„Ein Hund.“"),
        ("Translation: a dog", "Translation: ein Hund"),
        ("Sure!", "Okay!"),
    ]:
        assert translation_in(reply, source, Wording.of("en", "de"))[0] == reply


class Moody(BaseHTTPRequestHandler):
    """It does what the text says. llama.cpp cannot be made to."""

    def do_POST(self):
        asked, server = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        text = asked["messages"][0]["content"].rpartition("\n")[2]
        if self.headers["Authorization"] != f"Bearer {KEY}":
            return self.answer(401, {"error": {"message": f"Wrong key: {self.headers['Authorization']}"}})
        if "chat_template_kwargs" in asked:
            return self.answer(400, {"error": {"message": "Unknown parameter"}})
        server.seen[text] += 1
        if text == "busy" and server.seen[text] < 3:
            return self.answer(429, {"error": {"message": "Slow down"}})
        if text == "huge":
            return self.answer(400, {"error": {"message": "the request exceeds the available context size"}})
        if text.startswith("together"):
            server.together.wait(10)
        has_room = asked["max_completion_tokens"] > 1000
        content, reason = {
            "nothing": (None, "stop"),
            "forbidden": ("I'm sorry, but I can't help with that.", "stop"),
            "endless": ("la la", "length"),
            "hard": ("<think>hm</think>schwer", "stop") if has_room else ("<think>hm", "length"),
        }.get(text, (text.upper(), "stop"))
        self.answer(200, {"choices": [{"message": {"content": content}, "finish_reason": reason}]})

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "10")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def moody(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 64)
    with ThreadingHTTPServer(("127.0.0.1", 0), Moody) as server:
        server.seen, server.together = Counter(), threading.Barrier(4)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1#some/model"
        server.shutdown()


def test_limits_and_bad_replies_cost_no_other_line(moody):
    lines = ["busy", "nothing", "forbidden", "endless", "hard", "huge", "", *(f"together {x}" for x in "abcd")]
    done = polymt("translate", moody, "--to", "de", stdin="\n".join(lines).encode())
    assert done.stdout.splitlines() == ["BUSY", "", "", "la la", "schwer", "", "", *map(str.upper, lines[-4:])]
    assert all(what in done.stderr for what in ("empty reply", "refused", "cut off", "too long for the server"))


def test_a_server_is_scored_and_served_and_its_key_is_never_shown(moody, tmp_path, monkeypatch):
    (tmp_path / "t.en").write_text("a dog runs\nthe cat sleeps\n")
    (tmp_path / "t.de").write_text("A DOG RUNS\nTHE CAT SLEEPS\n")
    polymt("evaluate", moody, "--test", "en=t.en", "de=t.de", "--directions", "en-de", "--out", "out", cwd=tmp_path)
    assert saved_scores(tmp_path / "out")[0]["chrf"] == pytest.approx(100)
    assert not any(KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    with serving(moody) as server:
        _, answer = ask(
            server.port, "/translate", {"q": "<b>a</b> dog", "source": "en", "target": "de", "format": "html"}
        )
    assert answer == {"translatedText": "<b>A</b> DOG"}

    assert "cannot rate" in refusal("rate", moody, "en=t.en", "de=t.de", cwd=tmp_path)
    assert "no `mbr`" in refusal("translate", moody, "--to", "de", "--mbr", 4)
    assert "v1#NAME" in refusal("translate", moody.partition("#")[0], "--to", "de")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-another")
    remote.cache_clear()
    error = refusal("translate", moody, "--to", "de", stdin=b"a dog\n")
    assert "OPENAI_API_KEY" in error and "sk-another" not in error


@contextmanager
def llama_server(model):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # The model is random, so a grammar ends its replies.
    options = ["--port", str(port), "--threads", "1", "--grammar", 'root ::= [a-z]{3,6} " " [a-z]{3,6}']

    def is_ready():
        assert server.poll() is None
        with suppress(OSError):
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/health")

    with subprocess.Popen(["llama-server", "--model", model, *options], stderr=subprocess.DEVNULL) as server:
        try:
            wait_for(is_ready)
            yield f"http://127.0.0.1:{port}/v1#tiny"
        finally:
            server.kill()


@slow
@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp's llama-server")
def test_a_student_is_distilled_through_a_kill_of_both(toy_recipe, toy_folder, start, tmp_path):
    tokenizer = chat_tokenizer(toy_recipe)
    random_model("llama", len(tokenizer), hidden_size=64).save_pretrained(tmp_path / "theirs")
    tokenizer.save_pretrained(tmp_path / "theirs")
    model, job = write_gguf(tmp_path / "theirs", tmp_path / "tiny.gguf"), small_job(toy_folder, tmp_path / "run")
    taught = {"kind": "distill", "directions": ["fr-de"], "corpora": ["fr"], "filter": False}

    def config(address):
        return saved_as(
            tmp_path / "job.yaml", job | {"stages": {"taught": taught | {"teacher": address}} | job["stages"]}
        )

    with llama_server(model) as address:
        process = start("run", config(address))
        wait_for(lambda: list(tmp_path.glob("run/taught/chunks/[!.]*")), pause=0.005)
        process.kill()
    assert not (tmp_path / "run/taught/manifest.json").exists()
    with llama_server(model) as address:  # on another port
        done = polymt("run", config(address))
    data, (made,) = PreparedData.load(toy_folder), load_corpora(tmp_path / "run/taught")
    (real,) = [corpus for corpus in data.corpora if corpus.name == "fr"]
    pairs = examples_of(made, data.tokenizer)
    assert [source for source, *_ in pairs] == [text for (text,) in examples_of(real, data.tokenizer)], done.stderr
    assert all(len(target.split()) == 2 for _, target, _ in pairs)
    assert ("fr", "de") in find_model(tmp_path / "run").history.synthetic


def test_an_export_to_ctranslate2_is_a_model(trained_run, toy_recipe, tmp_path):
    polymt("export", trained_run, tmp_path / "fast", "--format", "ctranslate2")
    lines = ["March 3, 2021", "in <b>12</b> days", "", "MONDAY, APRIL 5, 2004"]
    exported, own = (api.Translator.load(model) for model in (tmp_path / "fast", trained_run))
    assert exported.translate(lines, "de") == own.translate(lines, "de")
    pairs = ["March 3, 2021"] * 2, ["3. März 2021", "Ukraine"]
    assert exported.rate(*pairs, "de", source="en") == pytest.approx(own.rate(*pairs, "de", source="en"), abs=1e-3)
    test = [f"{code}={toy_recipe.parent}/valid.{code}" for code in ("en", "de")]
    polymt("evaluate", tmp_path / "fast", "--test", *test, "--beam", 1, "--out", tmp_path / "scores")
    assert min(row["chrf"] for row in saved_scores(tmp_path / "scores")) > 80
    with serving(tmp_path / "fast") as server:
        assert (
            ask(server.port, "/translate", {"q": lines[0], "source": "auto", "target": "de"})[1]["translatedText"]
            == "3. März 2021"
        )
    assert "no `sample`" in refusal("translate", tmp_path / "fast", "--to", "de", "--sample")
