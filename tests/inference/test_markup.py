"""What must survive translation does, from any model."""

import subprocess
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import polymt as api
from polymt.data.text.words import WORD
from polymt.inference.markup.segments import Markup, parse_markup
from tests.support import POLYMT, polymt, refusal

KEPT = ["https://example.org/a_(b)?c=1&d=%20#e", "www.example.org", "example.com/x", "ana.b+c@mail.example.org"]
KEPT += ["`ls -l`", "``a ` b``", "👩‍👩‍👧", "👍🏽", "🇰🇪", "1️⃣"]
KEPT += ["{name}", "{0:>5}", "{{ user.name }}", "${HOME}", "%s", "%1$d", "%(count)d", "%.2f", "%%"]
WORDS = ["May", "3", "in", "days", "Kenya", "and", "hours.", "The", "März,", "日本"]


def tagged(inner):
    return st.tuples(st.sampled_from(['a href="x>y"', "b", "i"]), inner).map(lambda x: f"<{x[0]}>{x[1]}</{x[0][0]}>")


def joined(inner):
    return st.lists(inner, min_size=1, max_size=5).map(" ".join)


LINES = joined(
    st.recursive(st.sampled_from([*WORDS * 3, *KEPT, "<br/>"]), lambda inner: tagged(joined(inner)), max_leaves=6)
)


@pytest.fixture(scope="module", params=["trained_run", "untrained_run"])
def translator(request):
    return api.Translator.load(request.getfixturevalue(request.param))


def marks_of(line):
    return [part for part in parse_markup(line) if isinstance(part, Markup)]


@pytest.mark.parametrize("span", KEPT)
def test_each_kind_is_found_whole(span):
    assert [markup.text for markup in marks_of(f"See {span}, or not.")] == [span]


@pytest.mark.parametrize("text", ["It is 100%ig so", "5 % of a < b > c", "e.g. this, i.e. that", "It costs $5."])
def test_ordinary_text_has_no_marks(text):
    assert parse_markup(text) == [text]


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.sampled_from(["", " ", "\t "]), LINES, st.sampled_from(["", "  "])), min_size=1, max_size=6)
)
def test_spans_tags_and_outer_spaces_survive(translator, parts):
    lines = list(map("".join, parts))
    for (before, _, after), line, output in zip(parts, lines, translator.translate(lines, "de", beam=1), strict=True):
        assert (
            output.startswith(before)
            and output.endswith(after)
            and output.strip() == output[len(before) :][: len(output.strip())]
        )
        for span in [*KEPT, "<br/>", "<b>", "</b>", "<i>", "</i>", '<a href="x>y">', "</a>"]:
            assert output.count(span) == line.count(span)
        found, expected = (Counter(m.role for m in marks_of(text) if m.name) for text in (output, line))
        assert found == expected, "tags are still nested"
        assert "<b></b>" not in output and "<i></i>" not in output


def test_lines_without_letters_come_back_as_they_are(translator):
    lines = ["00:00:01,000 --> 00:00:04,000", "---", "  ", "", "12,5 %", "{name}: %s", "<hr>", " https://a.org/b "]
    assert translator.translate(lines, "de") == lines


def test_placeholders_without_names_keep_their_order(translator):
    (output,) = translator.translate(["%d days and <b>%s hours</b> in %f May"], "de")
    assert [markup.text for markup in marks_of(output) if markup.role == "word"] == ["%d", "%s", "%f"]


def test_a_tag_goes_around_the_words_that_it_marked(trained_run):
    lines = ["<b>March</b> 3, 2021", "Kenya and <i>Germany</i>", "in <b>12</b> days"]
    translator = api.Translator.load(trained_run)
    plain = translator.translate(["March 3, 2021", "Kenya and Germany", "in 12 days"], "de")
    wanted = [
        plain[0].replace("März", "<b>März</b>"),
        plain[1].replace("Deutschland", "<i>Deutschland</i>"),
        plain[2].replace("12", "<b>12</b>"),
    ]
    assert translator.translate(lines, "de") == wanted != plain


TERMS = {"may": "Wonnemond", "Kenya": "Republik Kenia", "days and": "Tage & so", "日本": "Nippon"}


@settings(max_examples=15)
@given(st.lists(LINES, min_size=1, max_size=6), st.sampled_from([None, "fr"]))
def test_a_glossarys_terms_appear(translator, lines, pivot):
    for line, output in zip(lines, translator.translate(lines, "de", beam=1, glossary=TERMS, pivot=pivot), strict=True):
        for term in ("may", "Kenya", "日本"):
            assert output.count(TERMS[term]) >= line.lower().count(term.lower())
            assert term.lower() not in line.lower() or WORD.findall(TERMS[term])[0] in WORD.findall(output)


def test_a_term_replaces_the_models_own_word(trained_run):
    translator = api.Translator.load(trained_run)
    (plain,) = translator.translate(["March 3, 2021"], "de")
    assert (
        translator.translate(["March 3, 2021"], "de", glossary={"march": "Lenz"})
        == [plain.replace("März", "Lenz")]
        != [plain]
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("terms.tsv", b"March\tLenz\n"),
        ("terms.csv", b"\xef\xbb\xbfEN;DE\r\n\r\nMarch;Lenz\r\n;\r\n"),
        ("TERMS.CSV", b'My terms\n\nGerman,note,English\nLenz,"old, poetic",March\n'),
        ("terms.csv", b"source,target\nMarch,Lenz\nMarch,Lenz\n"),
    ],
)
def test_a_glossary_is_read_as_it_was_saved(trained_run, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    done = polymt(
        "translate", trained_run, "--to", "de", "--glossary", tmp_path / name, stdin=b"March 3, 2021\nsource\n"
    )
    assert "Lenz" in done.stdout and "target" not in done.stdout


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("March,Lenz\nMarch,Lenzing\n", "two translations"),
        ("en,fr\nMarch,mars\n", "its header names"),
        ("a,b\nc,d\ne\n", "terms.csv:3"),
        ("", "no terms"),
    ],
)
def test_a_bad_glossary_is_refused(trained_run, tmp_path, content, message):
    (tmp_path / "terms.csv").write_text(content)
    assert message in refusal("translate", trained_run, "--to", "de", "--glossary", tmp_path / "terms.csv")


def test_an_open_pipe_is_answered(trained_run):
    with subprocess.Popen(
        [*POLYMT, "translate", trained_run, "--to", "de"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as process:
        for line, word in ((b"March 3, 2021\n", "März"), (b"in 12 days\n", "Tagen")):
            process.stdin.write(line)
            assert word in process.stdout.readline().decode()
    assert process.returncode == 0
