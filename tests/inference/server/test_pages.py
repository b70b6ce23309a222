"""The server's page and the report in Chromium, on a phone and on a desk."""

import re
import shutil
import signal
import string
from collections import Counter
from itertools import permutations, product

import pytest
from playwright.sync_api import expect, sync_playwright

import polymt as api
from polymt.core.config.stages import EvaluateStage
from polymt.models.io.find import find_model
from polymt.pipeline.evaluation.job import Evaluation
from polymt.pipeline.evaluation.report import render_report
from polymt.pipeline.evaluation.results import Results, saved_scores
from tests.inference.server.test_server import KEY, serving
from tests.support import slow, small_job

pytestmark = slow
WIDTHS = (390, 1280)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def pages(browser):
    """One for each width. Each step is taken in both, since starting a server takes long."""
    contexts = [browser.new_context(viewport={"width": x, "height": 660}, is_mobile=x < 500) for x in WIDTHS]
    pages, errors = [context.new_page() for context in contexts], []
    for page in pages:
        page.on("pageerror", errors.append)
    yield pages
    for context in contexts:
        context.close()
    assert not errors


def assert_fits(page):
    assert page.evaluate("Math.max(innerWidth, document.documentElement.scrollWidth)") == page.viewport_size["width"]


def translate(page, text=None):
    if text is not None:
        page.get_by_label("Text to translate").fill(text)
    page.get_by_role("button", name="Translate").click()


def expect_message(page, text):
    expect(page.get_by_role("status")).to_contain_text(text, timeout=15_000)
    expect(page.get_by_role("status")).to_be_in_viewport(ratio=1)


def translation(page):
    return page.get_by_label("Translation", exact=True)


def test_the_page_offers_only_what_works_and_says_what_went_wrong(pages, toy_folder, tmp_path):
    run = api.run(small_job(toy_folder, tmp_path / "one-way", stages={"main": {"directions": ["en-de", "fr-en"]}}))
    with serving(run) as server:
        for page in pages:
            page.goto(f"http://127.0.0.1:{server.port}")
            expect(page.get_by_role("heading")).to_have_text("one-way")
            expect(page.locator("#source option")).to_have_text(["Detect the language", "English", "French"])
            page.get_by_label("From").select_option("English")
            expect(page.locator("#target option")).to_have_text(["German"])
            assert_fits(page)
            translate(page, " ")
            expect_message(page, "Type or paste a text first.")

            page.route("**/translate", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"), times=1)
            translate(page, "May")
            expect_message(page, "The server is not available (status 502)")
            warned = {"translatedText": "Mai", "warnings": ["1 lines lost a number"]}
            page.route("**/translate", lambda route, _, warned=warned: route.fulfill(json=warned), times=1)
            translate(page)
            expect_message(page, "Warning: 1 lines lost a number")


def test_the_page_outlives_its_server_and_keeps_the_text(pages, trained_run):
    with serving(trained_run) as server:
        for page in pages:
            page.goto(f"http://127.0.0.1:{server.port}")
            page.get_by_label("Into").select_option("German")
        server.send_signal(signal.SIGSTOP)
        try:
            for page in pages:
                with page.expect_request("**/translate") as first:
                    translate(page, "in May")
                with page.expect_event("requestfailed", lambda request, first=first: request == first.value):
                    translate(page, "in <b>12</b> days")  # which supersedes the first
            for page in pages:
                expect_message(page, "The server does not answer")
        finally:
            server.send_signal(signal.SIGCONT)
    for page in pages:
        translate(page)
        expect_message(page, "The server cannot be reached")
    with serving(trained_run, "--api-key", KEY, "--port", str(server.port)):
        for page in pages:
            translate(page)
            expect_message(page, "This server needs an API key")
            expect(page.get_by_label("API key")).to_be_in_viewport()
            page.reload()
            page.get_by_label("API key").fill(KEY)
            translate(page)
            expect(translation(page)).to_have_value("in <b>12</b> Tagen")


def test_the_report_names_its_extremes_warnings_and_true_line_numbers(pages, trained_run, toy_data, tmp_path):
    texts = {code: ["", "", *toy_data.test[0].lines(code)[:6]] for code in ("en", "de", "fr")}
    rows = [row for row in api.evaluate(trained_run, test=texts, out=tmp_path / "out") if row["method"] == "direct"]
    best, worst = (pick(rows, key=lambda row: row["chrf"]) for pick in (max, min))
    for page in pages:
        page.goto((tmp_path / "out/report.html").as_uri())
        assert_fits(page)
        expect(page.get_by_text("the best direction is")).to_contain_text(f"{best['source']}-{best['target']} with")
        expect(page.get_by_text("the worst is")).to_contain_text(f"with {worst['chrf']:.1f}.")
        expect(page.get_by_label("Warnings")).to_contain_text("left out 2 lines")
        expect(page.locator("figure .key")).to_have_count(page.locator("figure").count())
        labels = page.get_by_role("img", name="loss by step").first.locator("text")
        assert sum(bool(re.fullmatch(r"[\d.]+k?", text)) for text in labels.all_text_contents()) >= 6
        assert labels.first.bounding_box()["height"] >= 11
        directions = set()
        for example in page.locator(".example").all():
            source, target = example.locator("h3").inner_text().split()[-1].split("-")
            number = int(re.search(r"line (\d+)", example.inner_text())[1])
            assert example.locator("dd").first.inner_text() == texts[source][number - 1]
            directions.add("en" in (source, target))
        assert directions == {True, False}


def test_a_hundred_languages_have_a_table_that_sorts_and_filters(pages, trained_run, tmp_path):
    codes = ["q" + "".join(letters) for letters in product(string.ascii_lowercase[:10], repeat=2)]
    row = saved_scores(trained_run / "after")[0]
    rows = [row | {"source": a, "target": b, "chrf": 76.0} for a, b in permutations(codes, 2)]
    rows[5000]["chrf"], rows[7000]["chrf"] = 100.0, 9.0
    job = Evaluation(EvaluateStage(kind="evaluate"), trained_run, find_model(trained_run), "cpu")
    (report := tmp_path / "report.html").write_text(
        render_report("many", job, Results(rows), [Counter(en=3)] * len(rows), [])
    )
    assert report.stat().st_size < 4_000_000
    for page in pages:
        page.goto(report.as_uri())
        assert_fits(page)
        table = page.locator(".directions")
        for at in (5000, 7000):
            table.locator("button", has_text=re.compile(r"^chrF\+\+$")).click()
            expect(table.locator("td").first).to_have_text(f"{rows[at]['source']}-{rows[at]['target']}")
        table.locator("input").fill("qaa- -qb")
        expect(table.locator("output")).to_have_text("10 of 9900")
        shades = [
            page.locator(f"td[title*=': {score}.0']").first.evaluate("x => getComputedStyle(x).backgroundColor")
            for score in (76, 100)
        ]
        assert shades == ["rgba(37, 99, 190, 0.76)", "rgb(37, 99, 190)"]
