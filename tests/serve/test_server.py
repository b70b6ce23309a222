"""The real server, with a real client and a real browser."""

import http.client
import json
import re
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from libretranslatepy import LibreTranslateAPI
from playwright.sync_api import expect, sync_playwright

import polymt as api
from polymt.serve.api import MOST_BYTES, MOST_CHARACTERS
from tests.support import POLYMT, refusal, slow, wait_for

KEY = "sésame"
ASKED = {"q": "March 3, 2021", "source": "en", "target": "de", "api_key": KEY}


@contextmanager
def serving(model, *options):
    with subprocess.Popen(
        [*POLYMT, "serve", model, "--port", "0", *options], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            process.port = int(re.fullmatch(r"Serving at http://127\.0\.0\.1:(\d+)\n", process.stderr.readline())[1])
            yield process
        finally:
            process.terminate()
        assert "Traceback" not in process.stderr.read()


@pytest.fixture(scope="module")
def port(trained_run):
    with serving(trained_run, "--api-key", KEY) as process:
        yield process.port


def ask(port, path, body=None, headers=None):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    content = json.dumps(body) if isinstance(body, dict) else body
    connection.request(
        "GET" if body is None else "POST", path, content, {"Content-Type": "application/json"} | (headers or {})
    )
    response = connection.getresponse()
    return response.status, json.load(response)


def test_a_libretranslate_client_works(port, trained_run):
    client = LibreTranslateAPI(f"http://127.0.0.1:{port}", api_key=KEY)
    assert [client.translate("March 3, 2021", "en", "de")] == api.Translator.load(trained_run).translate(
        ["March 3, 2021"], "de"
    )
    assert {"code": "de", "name": "German", "targets": ["de", "en", "fr"]} in client.languages()
    assert client.detect("Donnerstag, 4. März, und drei Stunden")[0]["language"] == "de"


def test_lists_pages_detection_and_alternatives(port):
    _, one = ask(port, "/translate", ASKED | {"target": "de-AT", "alternatives": 2})
    assert "März" in one["translatedText"] and 1 <= len(one["alternatives"]) <= 2
    _, many = ask(port, "/translate", ASKED | {"q": ["March 3, 2021\n\nin 12 days", ""], "source": "auto"})
    assert many["translatedText"] == [f"{one['translatedText']}\n\nin 12 Tagen", ""]
    assert many["detectedLanguage"][0]["language"] == "en"
    _, page = ask(port, "/translate", ASKED | {"q": "<p>in <b>12</b> days</p><pre>in May</pre>", "format": "html"})
    assert page == {"translatedText": "<p>in <b>12</b> Tagen</p><pre>in May</pre>"}


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (ASKED | {"api_key": None}, 403),
        (ASKED | {"api_key": "\ud800"}, 403),
        *((ASKED | {key: value}, 400) for key in ("q", "source", "target") for value in (None, 7, {}, [7], "\ud800")),
        (ASKED | {"target": "sw"}, 400),
        (ASKED | {"format": "pdf"}, 400),
        (ASKED | {"alternatives": -1}, 400),
        (ASKED | {"q": "a" * (MOST_CHARACTERS + 1)}, 413),
        *((body, 400) for body in (b"{", b"[1]", b"\xff", b"[" * 100_000)),
    ],
    ids=lambda given: ascii(given)[:60],
)
def test_a_bad_request_is_refused(port, body, status):
    found, answer = ask(port, "/translate", body)
    assert (found, list(answer)) == (status, ["error"])


def test_a_large_body_is_refused_before_it_is_sent(port):
    assert ask(port, "/translate", b"", {"Content-Length": str(MOST_BYTES + 1)})[0] == 413


def test_concurrent_requests_get_their_own_answers(port, trained_run):
    lines, translator = [f"in {number} days" for number in range(2, 34)], api.Translator.load(trained_run)
    questions = [ASKED | {"q": line, "target": target} for line in lines for target in ("de", "fr")]
    with ThreadPoolExecutor(32) as clients:
        answers = [
            answer["translatedText"] for _, answer in clients.map(lambda each: ask(port, "/translate", each), questions)
        ]
    assert (answers[::2], answers[1::2]) == (translator.translate(lines, "de"), translator.translate(lines, "fr"))


def test_a_full_queue_refuses_and_term_finishes_what_was_accepted(trained_run):
    large = ASKED | {"q": ["in 12 days" + " " * 480] * 200}
    with serving(trained_run) as process, ThreadPoolExecutor(12) as clients:
        calls = [clients.submit(ask, process.port, "/translate", large) for _ in range(12)]
        wait_for(
            lambda: (
                sum(call.done() and call.result()[0] == 429 for call in calls) >= 5
                and ask(process.port, "/health")[1]["waiting"]
            )
        )
        process.send_signal(signal.SIGTERM)
        accepted = [answer for status, answer in (call.result() for call in calls) if status != 429]
        assert len(accepted) >= 4 and all(len(answer["translatedText"]) == 200 for answer in accepted)
        assert process.wait() == 0


def test_a_port_that_is_taken_is_named(port, trained_run):
    assert f"port {port}: Address already in use" in refusal("serve", trained_run, "--port", port)


@slow
def test_the_page_translates_in_a_browser(port):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.goto(f"http://127.0.0.1:{port}")
        page.get_by_label("Text to translate").fill("in <b>12</b> days")
        page.get_by_label("Into").select_option("German")
        page.get_by_role("button").click()
        expect(page.get_by_role("status")).to_have_text("This server needs an API key")
        page.get_by_label("API key").fill(KEY)
        page.get_by_label("From").select_option("English")
        page.get_by_role("button").click()
        expect(page.get_by_label("Translation", exact=True)).to_have_value("in <b>12</b> Tagen")
