"""The real server, with a real client and a real browser."""

import http.client
import json
import re
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.request import urlopen

import docx
import pytest
import requests
from libretranslatepy import LibreTranslateAPI
from prometheus_client.parser import text_string_to_metric_families

import polymt as api
from polymt.inference.server.http import MOST_BYTES, MOST_CHARACTERS
from tests.inference.documents.test_formats import DOCUMENTS
from tests.support import POLYMT, polymt, refusal, small_job, wait_for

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


def test_a_file_of_any_format_comes_back_as_the_command_gives_it(port, trained_run, tmp_path):
    def posted(name, content, **more):
        fields = {"source": "en", "target": "de", "api_key": KEY} | more
        return requests.post(f"http://127.0.0.1:{port}/translate_file", fields, files={"file": (name, content)})

    (word := docx.Document()).add_paragraph("March 3, 2021")
    word.save(tmp_path / "a.docx")
    for name, text in DOCUMENTS.items():
        (tmp_path / name).write_text(text)
    files = list(tmp_path.iterdir())
    polymt("translate", trained_run, *files, "--from", "en", "--to", "de", "--out", tmp_path / "out")
    for path in files:
        fetched = requests.get(posted(path.name, path.read_bytes()).json()["translatedFileUrl"])
        assert fetched.content == (tmp_path / "out" / path.name).read_bytes()
        assert fetched.headers["Content-Disposition"].startswith("attachment")
    url = posted("../A b.TXT", "Thursday, March 4, and three hours\n" + "\n" * MOST_BYTES, source="auto").json()[
        "translatedFileUrl"
    ]
    assert "März" in requests.get(url).content.decode() and requests.get(f"{url}x").status_code == 404
    refused = [posted("a.rst", "May"), posted("a.json", "{"), posted("a.txt", "May", api_key="")]
    assert [answer.status_code for answer in refused] == [400, 400, 403] and "a.json:1" in refused[1].text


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


def test_a_glossary_holds_in_its_directions_and_prometheus_can_count(trained_run, tmp_path):
    (tmp_path / "terms.csv").write_text("Deutsch,en\nLenzmond,March\n")
    with serving(trained_run, "--glossary", tmp_path / "terms.csv") as process:
        assert "Lenzmond" in ask(process.port, "/translate", ASKED)[1]["translatedText"]
        assert "Lenzmond" not in ask(process.port, "/translate", ASKED | {"target": "fr"})[1]["translatedText"]
        assert ask(process.port, "/anything-at-all")[0] == 404
        with urlopen(f"http://127.0.0.1:{process.port}/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
    samples = {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}
    assert (
        samples["polymt_requests_total", "/translate", "200"]
        == 2
        == samples["polymt_request_seconds_count", "/translate"]
    )
    assert samples["polymt_requests_total", "other", "404"] == 1
    assert samples["polymt_characters_total", "en", "de"] == len(ASKED["q"])
    (tmp_path / "terms.csv").write_text("March,Lenzmond\n")
    assert "its header must name" in refusal("serve", trained_run, "--glossary", tmp_path / "terms.csv")


def test_each_text_of_a_list_has_its_own_language(port):
    texts = ["Donnerstag, 4. März, und drei Stunden", "Thursday, March 4, 2021", "jeudi 4 février 2021"]
    _, found = ask(port, "/translate", ASKED | {"q": texts, "source": "auto"})
    assert [each["language"] for each in found["detectedLanguage"]] == ["de", "en", "fr"]
    assert found["translatedText"][0] == texts[0] and "Donnerstag" in found["translatedText"][1]


def test_it_offers_only_the_directions_that_the_model_has_and_passes_warnings_on(toy_folder, tmp_path):
    run = api.run(small_job(toy_folder, tmp_path, stages={"main": {"directions": ["en-de", "en-fr"]}}))
    with serving(run) as process:
        targets = {each["code"]: set(each["targets"]) - {each["code"]} for each in ask(process.port, "/languages")[1]}
        assert targets == {"de": set(), "en": {"de", "fr"}, "fr": set()}
        assert ask(process.port, "/translate", ASKED | {"source": "de", "target": "fr"})[0] == 400
        _, short = ask(process.port, "/translate", {"q": "Mai, Juni", "source": "auto", "target": "fr"})
        assert short["detectedLanguage"]["language"] == "en"
        assert (
            "never closed"
            in ask(process.port, "/translate", ASKED | {"q": "May <!-- a", "format": "html"})[1]["warnings"][0]
        )


def test_it_stops_though_an_upload_never_ends(trained_run):
    with serving(trained_run) as process, socket.create_connection(("127.0.0.1", process.port)) as client:
        client.sendall(
            b"POST /translate HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nContent-Length: 99\r\n\r\n{"
        )
        assert ask(process.port, "/health")[0] == 200
        process.terminate()
        try:
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_another_sites_page_may_read_answers_only_if_there_is_a_key(port, trained_run):
    def allows_others(port):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("OPTIONS", "/translate")
        return connection.getresponse().getheader("Access-Control-Allow-Origin")

    with serving(trained_run) as process:
        assert (allows_others(port), allows_others(process.port)) == ("*", None)
