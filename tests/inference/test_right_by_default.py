"""With no option, a translation takes the best route, and keeps its case, its numbers and all of its text."""

import json
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

import polymt as api
from polymt.data.text.metrics import score
from polymt.models.io.find import find_model
from polymt.pipeline.evaluation.results import saved_scores
from tests.support import POLYMT, from_the_hub, long_test, polymt, refusal, small_job

GERMAN = ["Montag, 3. März 2025", "Deutschland, Frankreich und die Türkei", "vor 12 Wochen und 3 Tagen"]


@pytest.fixture(scope="module")
def centred(trained_run):
    """It has bitext only with English."""
    return api.Translator.load(trained_run / "bitext")


@pytest.fixture(scope="module")
def lines(toy_data):
    return {code: toy_data.test[0].lines(code) for code in ("en", "de", "fr")}


def test_a_direction_without_bitext_goes_through_the_pivot(centred, lines):
    pivoted = centred.translate(lines["de"], "fr", source="de", pivot="en")
    assert centred.translate(lines["de"], "fr", source="de") == pivoted
    assert centred.translate(lines["de"], "fr", source="de", direct=True) != pivoted


def test_each_line_takes_the_route_from_its_own_language(centred):
    english = "Germany, France, and the United States"
    expected = [*centred.translate(GERMAN[:2], "fr", pivot="en"), *centred.translate([english], "fr", source="en")]
    assert centred.translate([*GERMAN[:2], english], "fr") == expected


def test_training_records_the_better_route_and_evaluation_scores_both(trained_run):
    history = json.loads((find_model(trained_run).folder / "model.json").read_text())["trained_on"]
    routes = {(source, to): pivots for source, *pivots, to in history["measured"]}
    assert routes.keys() == {("de", "fr"), ("fr", "de")}
    translator = api.Translator.load(trained_run)
    valid = {code: (trained_run / f"data/valid/cldr/{code}.txt").read_text().splitlines() for code in ("de", "fr")}
    for source, to in routes:
        ways = [{}, {"direct": True}, {"pivot": "en"}]
        taken, direct, pivoted = (translator.translate(valid[source], to, source=source, **way) for way in ways)
        assert taken == (pivoted if routes[source, to] else direct)
    assert {row["method"] for row in saved_scores(trained_run / "after")} == {"direct", "pivot"}


def test_a_direction_that_the_model_lacks_is_refused(toy_folder, tmp_path):
    run = api.run(small_job(toy_folder, tmp_path, stages={"main": {"directions": ["en-de", "en-fr"]}}))
    assert "from de into fr. It has en-de, en-fr." in refusal("translate", run, "--from", "de", "--to", "fr")
    german = "Donnerstag, der vierte März, und drei Stunden\n".encode()
    assert "seems to be in de" in refusal("translate", run, "--to", "fr", stdin=german)
    assert "never trained to translate into en" in refusal("translate", run, "--to", "en")
    assert polymt("translate", run, "--to", "en", "--direct", stdin=b"Mai\n").stdout.count("\n") == 1


def test_a_language_that_the_identifier_lacks_is_told_by_the_model(centred, lines):
    from polymt.inference.detect import _by_model

    for code in ("de", "fr"):
        found = [language for language, _ in _by_model(centred._searcher, lines[code], centred.languages)]
        assert found.count(code) >= 0.9 * len(found)


def test_capitals_are_translated_as_ordinary_text_is(centred, lines):
    for source, to in (("en", "de"), ("de", "en")):
        usual = centred.translate(lines[source], to)
        for change, expected in ((str.upper, [line.upper() for line in usual]), (str.title, usual)):
            assert score(centred.translate(list(map(change, lines[source])), to), [expected], to).chrf > 90


def test_an_acronym_among_letters_without_case_is_not_upper_case(centred):
    (made,) = centred.translate(["मुझे बहुत MARCH पसंद है"], "de", source="en")
    assert not made.isupper()


def test_a_long_line_without_punctuation_keeps_its_text(centred):
    countries = ["Germany", "France", "Spain", "Poland", "Sweden", "Brazil", "Greece", "Egypt", "Norway", "Italy"] * 2
    (made,) = centred.translate([" and ".join(countries)], "de")
    assert sum(word[0].isupper() for word in made.split()) > len(countries) / 2


def test_no_translation_loops_or_ends_at_the_length_limit(toy_folder, lines, tmp_path):
    run = api.run(small_job(toy_folder, tmp_path, train={"lr": 0.01}, stages={"main": {"steps": 25}}))
    text = "".join(f"{line}\n" for line in lines["en"])
    done = polymt("translate", run, "--to", "de", "--beam", 1, stdin=text.encode())
    assert "cut off" not in done.stderr
    for words in map(str.split, done.stdout.splitlines()):
        assert not any(a == b == c == d for a, b, c, d in zip(words, words[1:], words[2:], words[3:], strict=False))


@given(st.lists(st.integers(100, 10**7), min_size=1, max_size=2), st.sampled_from(["{} days", "{:,} meters", "${}"]))
def test_numbers_reach_the_translation(centred, numbers, form):
    (made,) = centred.translate(["in " + " and ".join(map(form.format, numbers))], "de")
    digits = made.replace(",", "").replace(".", "")
    assert all(str(number) in digits for number in numbers) and ("$" in made) == ("$" in form)


@pytest.mark.parametrize(
    ("text", "output", "to", "lost"),
    [
        ("3 dogs, on the 2nd floor", "Drei Hunde im zweiten Stock", "de", set()),
        ("3 men", "15 Männer", "de", {"3"}),
        ("100 dogs", "1 只狗", "zh", {"100"}),
        ("150万", "1.5 million", "en", set()),
        ("7 dogs", "Sechs Hunde", "de", {"7"}),
        ("3,000 people at 5 p.m.", "3 000 personnes à 17 h", "fr", set()),
        ("3,000 people", "3 Menschen", "de", {"3,000"}),
        ("2025年3月4日", "March 4, 2025", "en", set()),
        ("1.5 million", "150万", "zh", set()),
        ("the 1990s", "die 90er", "de", set()),
        ("57 and 100", "٥٧ و ١٠", "ar", {"100"}),
        ("£4 or 600 ¥", "4 € oder 600 €", "de", {"£4", "600 ¥"}),
    ],
)
def test_a_number_may_be_written_in_the_targets_own_way(text, output, to, lost):
    from polymt.inference.markup.backend import lost_numbers

    assert lost_numbers(text, output, None, to) == lost


def test_samples_do_not_depend_on_the_timing_of_a_pipe(trained_run, lines):
    command = [*POLYMT, "translate", trained_run, "--to", "de", "--sample", "--temperature", "2", "--seed", "7"]
    text = [f"{line}\n" for line in [*lines["en"][:10], *lines["en"][:1] * 4]]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as process:
        one_by_one = []
        for line in text:
            process.stdin.write(line)
            one_by_one.append(process.stdout.readline())
    assert "".join(one_by_one) == polymt(*command[3:], stdin="".join(text).encode()).stdout
    assert len(set(one_by_one[-4:])) > 1


@long_test
def test_t5_keeps_what_its_tokenizer_lacks_and_refuses_what_it_cannot_do(tmp_path):
    polymt("import", from_the_hub("google-t5/t5-small"), tmp_path / "t5")
    money, name = api.Translator.load(tmp_path / "t5").translate(["It costs £4 or ¥600.", "Łukasz is here."], "de")
    assert "£" in money and "¥600" in money and "Łukasz" in name
    assert "from de into fr" in refusal("translate", tmp_path / "t5", "--from", "de", "--to", "fr")
