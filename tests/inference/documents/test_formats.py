"""Only a document's text changes."""

import codecs
from copy import deepcopy
from pathlib import Path

import polib
import pytest
import regex
from hypothesis import given
from hypothesis import strategies as st

from polymt.inference.documents import converter_for, format_of, translate_document
from polymt.inference.documents.base import Job
from polymt.inference.markup.segments import Markup, text_of
from tests.inference.documents.structure import STRUCTURE
from tests.inference.documents.support import converted
from tests.support import polymt, refusal

DOCUMENTS = {
    "film.srt": """1
00:00:01,000 --> 00:00:02,000
<i>Kenya, Peru</i>

2
00:00:02,100 --> 00:00:03,000  X1:10
<i>and Germany.</i>

3
00:00:09,000 --> 00:00:11,000
{\\an8}- March 3, 2021.
- in <b>12
days</b> 🎉
""",
    "film.vtt": """WEBVTT - a title

NOTE in 12 days

STYLE
::cue(.loud) { color: red }

intro
00:01.000 --> 00:02.000 align:start line:10%
<v Ana>March 3, 2021 &amp; <c.loud>Kenya</c>

00:02.000 --> 00:03.000
and <00:02.500>Peru
""",
    "guide.md": """---
title: March
---
# March 3, 2021 #

In **12 days** see [Kenya and `Peru`](https://a.org/x_y "title") or [Germany], and
_Japan_ at <https://b.org> \\* {name}.\x20\x20
Then ![in 3 hours](a.png) and ~~May~~.

> - [x] Kenya and
>   Peru
> 1. in 12 days[^1]

| March | `a\\|b` in May |
|---|---|
| 3 | Kenya |

```sh
in 12 days
```

<p align="center">March 3, 2021</p>

[germany]: https://c.org
""",
    "page.html": """<!DOCTYPE html>
<html><head><title>March 3, 2021</title>
<style>p { color: red }</style><script>if (a < b) go("in 12 days")</script></head>
<body><!-- Kenya --><h1 class=big>Kenya &amp; Peru</h1>
<p>In <b>12 <i>days</i></b>, see <a href="https://a.org/?a=1&amp;b=2" title='in 3 hours'>Germany</a>
   or <code>a &lt; b</code>.<br>March 3<img src=a.png alt=Kenya> <span translate="no">in 12 days</span>
<ul><li><a href=x><i class=icon></i> May</a><li>ana@b.org</ul><pre>in 12 days</pre></body></html>
""",
    "app.po": """# A comment
msgid ""
msgstr ""
"Content-Type: text/plain; charset=CHARSET\\n"

#: a.c:3
#, c-format
msgctxt "when"
msgid "in %d days and %s hours\\n"
msgstr ""

#, python-brace-format
msgid "{count} day"
msgid_plural "{count} days"
msgstr[0] ""
msgstr[1] ""

msgid "Kenya"
msgstr "Mein Kenia"
""",
    "one.xlf": """<?xml version="1.0" encoding="UTF-8"?>
<xliff version="1.2" xmlns="urn:oasis:names:tc:xliff:document:1.2">
<file original="a" source-language="en" datatype="html"><body>
  <trans-unit id="1">
    <source>In <g id="1">12 days</g> <x id="2"/> &amp;\x20\
<bpt id="3">&lt;b&gt;</bpt>Kenya<ept id="3">&lt;/b&gt;</ept></source>
    <note>March</note>
  </trans-unit>
  <trans-unit id="2"><source>March 3, 2021</source><target state="new"/></trans-unit>
  <trans-unit id="3" translate="no"><source>in 3 hours</source></trans-unit>
</body></file></xliff>
""",
    "two.xliff": """<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" version="2.0" srcLang="en">
<file id="f"><unit id="1">
<segment><source><pc id="1">March</pc> 3, 2021 <ph id="2"/></source></segment></unit></file></xliff>
""",
    "film.ass": """[Script Info]
Title: March
ScriptType: v4.00+

[Events]
Format: Layer, Start, End, Style, Name, MarginL, MarginR, MarginV, Effect, Text
Dialogue: 0,0:00:01.00,0:00:03.00,Default,Ana,0,0,0,,{\\an8}March 3, 2021,\\N{\\i1}in 12 days{\\i0}
Comment: 0,0:00:01.00,0:00:03.00,Default,,0,0,0,,in 12 days
Dialogue: 0,0:00:09.00,0:00:10.00,Sign,,0,0,0,,{\\p1}m 0 0 l 9 9{\\p0}
""",
    "en.json": """{
\t"é": {"when": "in {{count}} days", "n": 1.0, "list": ["March 3, 2021", null]},
\t"icu": "in {n, plural, one {# day} other {# days}} for {name}",
\t"key": {"message": "in 12 days \\u00e9", "description": "March"}
}""",
    "en.yml": """# March é
en:
  plain: in 12 days  # a comment
  quoted: &a 'March 3, 2021'
  again: *a
  flow: [Kenya, "in %{n} days", yes, 3]
  literal: |
    in 12 days

    March 3, 2021
  folded: >-
    in 12
    days
  days:
    one: in 1 day
    other: in %{count} days
""",
    "notes.txt": "  March 3, 2021\n\n---\nin {n} days\n",
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("documents")
    for name, text in DOCUMENTS.items():
        (folder / name).write_text(text)
    return [folder / name for name in DOCUMENTS]


@pytest.fixture(scope="module")
def translated(trained_run, originals, tmp_path_factory):
    polymt("translate", trained_run, *originals, "--to", "de", "--out", out := tmp_path_factory.mktemp("german"))
    return out


def assert_same_structure(name, text):
    assert text != DOCUMENTS[name]
    assert STRUCTURE[Path(name).suffix](text) == STRUCTURE[Path(name).suffix](DOCUMENTS[name])


@pytest.mark.parametrize("name", DOCUMENTS)
def test_the_structure_stays_and_the_text_is_translated(name, translated):
    assert_same_structure(name, text := (translated / name).read_text())
    assert "März" in text or "Tag" in text


def test_an_untrained_model_keeps_the_structure_too(untrained_run, originals, tmp_path):
    done = polymt("translate", untrained_run, *originals, "--to", "de", "--out", tmp_path, "--sample")
    assert "stays as it was" not in done.stderr
    for name in DOCUMENTS:
        assert_same_structure(name, (tmp_path / name).read_text())


MARKUP = [
    "<script>",
    "</p>",
    "&amp;",
    "-->",
    "*",
    "__",
    "`",
    "[a](b)",
    "!",
    "# ",
    "1. ",
    "- ",
    "|",
    "\\",
    '"',
    "'",
    "\x0b",
    "]]>",
    "~~",
    "a",
    " ",
    *["{", "}", "{{", "{%", "%", ": ", " #", "\n", "$$", ":::", "\\N", "@", "\ud800"],
]


@pytest.mark.parametrize("name", [name for name in DOCUMENTS if name != "notes.txt"])
@given(st.lists(st.sampled_from(MARKUP), max_size=4).map("".join))
def test_whatever_a_model_writes_stays_text(name, output):
    def translate_all(segments):
        return [
            [
                part if isinstance(part, Markup) or not part.strip() else part.replace(part.strip(), f"{output}x")
                for part in each
            ]
            for each in segments
        ]

    assert_same_structure(
        name, converter_for(format_of(Path(name)))(DOCUMENTS[name], Job(name, "en", "de", translate_all))
    )


@pytest.mark.parametrize("name", [name for name in DOCUMENTS if name != "notes.txt"])
@pytest.mark.parametrize("form", ["utf-8", "utf-16", "mixed line ends"])
def test_a_copy_changes_only_the_language_and_the_marks_for_review(name, form):
    text, encoding = DOCUMENTS[name], "utf-16" if form == "utf-16" else "utf-8"
    text = text.replace("UTF-8", "UTF-16").replace("\n", "\r\n") if form == "utf-16" else text
    text = text.replace("\n", "\r\n", 2) if form == "mixed line ends" and not name.endswith((".po", ".xlf")) else text
    made = translate_document(text.encode(encoding), format_of(Path(name)), Job(name, "en", "de", deepcopy))
    assert without_marks(made.decode(encoding)) == without_marks(text)
    assert form != "utf-16" or made.startswith(codecs.BOM_UTF16)


def without_marks(text):
    added = (
        r"""\s*<target[^>]*/>|\s*<target.*?</target>| (lang|trgLang|target-language|state|subState)="[^"]*"| fuzzy,"""
    )
    added += r"""|(?<=^msgstr\S* ).*|^"(Language|Plural-Forms):.*\n|(?<=charset=)[\w-]+|^(en|de):"""
    return regex.sub(added, "", text, flags=regex.MULTILINE)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.md", '## ‹Head› {#the-id}\n\n‹See› \\(a_1 + b_1\\), [‹it›]({{< ref "a_b" >}})\n$$\na_1 * b_2\n$$\n‹now›\n'),
        ("a.md", "{{< highlight go >}}\nfunc main()\n{{< /highlight >}}\n\n{{% note %}}\n‹Look›\n{{% /note %}}\n"),
        ("a.md", '=== "‹One›"\n\n    ‹Text›\n\n??? tip\n    ‹More›\n\n:::{note} ‹Title›\n:class: wide\n‹Body›\n:::\n'),
        ("a.md", "- ‹One›\n  <div>‹Two›</div>\n\n‹Term›\n: ‹Meaning›[^a]\n\n[^a]: ‹First›\n\n    ‹Second›\n"),
        ("a.html", '<a href="{{ url("a") }}" {% if x > 1 %}id=b{% endif %} title="{{ t }} ‹is›">‹go›</a><%= a<b %>'),
        ("a.html", '<script>"{{"</script><p>‹Next› }}</p><p lang=fr>Oui<p>‹Yes› <q lang="la">vade mecum</q>'),
        ("a.json", '["‹Use› -v ‹or› --all ‹in› /usr/share", "‹car› | ‹cars›", "‹See› @:a.b ‹and› $t(c) <0>‹now›</0>"]'),
        (
            "a.vtt",
            "WEBVTT\n\n00:00.000 --> 00:02.000\n \n‹so›<00:01.000><c> ‹it›</c>\n\n"
            "00:02.000 --> 00:03.000\n‹so it›\n‹goes›<00:02.500><c> ‹on›</c>\n",
        ),
    ],
)
def test_all_that_is_marked_as_prose_is_translated_and_nothing_else(name, text):
    expected = regex.sub("‹(.*?)›", lambda prose: prose[1].upper(), text)
    assert converted(name, regex.sub("[‹›]", "", text)) == expected


def test_a_page_gets_the_language_and_its_direction():
    arabic = converted("a.html", '<html lang="en-US"><p lang=en>Yes', "ar")
    assert arabic == '<html lang="ar" dir="rtl"><p lang="ar" dir="rtl">YES'
    assert converted("a.html", arabic, source="ar").startswith('<html lang="de" dir="ltr">')


def test_plain_lines_keep_their_encoding_and_ends_unless_a_letter_does_not_fit(trained_run, tmp_path):
    (tmp_path / "a.txt").write_bytes(b"March 3, 2021\r\n\nin 12 days")
    command = ["translate", trained_run, tmp_path / "a.txt", "--to", "de", "--overwrite", "--out", tmp_path / "b.txt"]
    polymt(*command, "--encoding", "cp1252")
    assert (tmp_path / "b.txt").read_bytes() == "3. März 2021\r\n\nin 12 Tagen".encode("cp1252")
    assert "is in UTF-8" in polymt(*command, "--encoding", "koi8-r").stderr
    assert "März" in (tmp_path / "b.txt").read_bytes().decode()


def test_a_sentence_that_spans_cues_is_translated_whole(translated):
    seen = []
    converter_for("srt")(
        DOCUMENTS["film.srt"], Job("film", "en", "de", lambda segments: seen.extend(segments) or segments)
    )
    assert [text_of(segment).strip() for segment in seen] == ["Kenya, Peruand Germany.", "March 3, 2021.", "in 12days"]
    cues = (translated / "film.srt").read_text().split("\n\n")
    assert "<i>Kenia" in cues[0] and "Deutschland" in cues[1]


def test_what_is_not_text_stays_as_it_was_written(translated):
    page = (translated / "page.html").read_text()
    for kept in (
        'go("in 12 days")',
        "<h1 class=big>",
        '<span translate="no">in 12 days</span>',
        "<pre>in 12 days</pre>",
    ):
        assert kept in page
    assert "title='in 3 Stunden'" in page
    catalog = polib.pofile(translated / "app.po")
    assert catalog.metadata["Language"] == "de" and catalog.find("Kenya").msgstr == "Mein Kenia"
    assert catalog[0].msgstr.endswith("\n") and len(catalog[1].msgstr_plural) == 2
    assert (translated / "one.xlf").read_text().count("<target") == 2


def test_line_ends_and_letter_case_change_nothing_else(trained_run, originals, translated, tmp_path):
    for path in originals:
        (tmp_path / path.name.upper()).write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    polymt("translate", trained_run, *tmp_path.iterdir(), "--to", "de", "--out", tmp_path / "out")
    for name in DOCUMENTS:
        content = (tmp_path / "out" / name.upper()).read_bytes().removeprefix(b"\xef\xbb\xbf")
        assert content == (translated / name).read_bytes().replace(b"\n", b"\r\n")


def test_ray_workers_give_the_same_documents(trained_run, originals, translated, tmp_path):
    polymt("translate", trained_run, *originals, "--to", "de", "--out", tmp_path, "--workers", 2)
    assert all((tmp_path / name).read_bytes() == (translated / name).read_bytes() for name in DOCUMENTS)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.srt", "1\n00:00:01,000 --> 00:00:02,000\nMay\n\n2\n00:00:03,000 -> 4\nMay\n", "a.srt:6"),
        ("a.srt", "Just text\n", "no subtitles"),
        ("a.po", 'msgid "a"\nmsgstr ""\nnonsense\n', "a.po:3"),
        ("a.xlf", "<xliff>\n<file></xliff>", "a.xlf:2"),
        ("a.xlf", '<!DOCTYPE x [<!ENTITY e "a">]><xliff>&e;</xliff>', "entity"),
        ("a.md", "a\n\udce4", "a.md:2"),
        ("a.json", '{\n"a": "b",\n}', "a.json:"),
        ("a.yml", "a: b\n c: d\n", "a.yml:2"),
        ("a.ass", "[Events]\nDialogue: 0,May\n", "a.ass:2"),
        ("a.docx", "May", "cannot be read as .docx"),
        ("a.json", "[" * 100_000, "100 levels"),
        ("a.yml", "[" * 100_000, "100 levels"),
        ("a.xlf", "<xliff>" * 100_000, "100 levels"),
        ("a.md", "> " * 100_000 + "May", "100 levels"),
        ("a.txt", "{n, select, other {" * 10_000, "100 levels"),
        ("a.ts", "export default {}", "unsupported format .ts"),
        ("a.properties", "key=May", "--format text"),
    ],
    ids=lambda value: value[:20].encode(errors="replace").decode(),
)
def test_a_broken_document_gives_one_error_and_no_file(trained_run, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content.encode(errors="surrogateescape"))
    assert message in refusal("translate", trained_run, tmp_path / name, "--to", "de", "--out", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_an_input_is_never_overwritten(trained_run, originals):
    assert "an input" in refusal("translate", trained_run, *originals, "--to", "de", "--out", originals[0].parent)


@pytest.mark.parametrize("ending", ["<a " * 50_000, "<!-- May", "<code>May", "<![x]>"], ids=lambda ending: ending[:6])
def test_a_page_that_ends_badly_loses_nothing(ending, capsys):
    page = converter_for("html")(
        f"<p>May</p>{ending}", Job("a", "en", "de", lambda segments: [["Mai"]] * len(segments))
    )
    assert page == f"<p>Mai</p>{ending}"
    assert ("never closed" in capsys.readouterr().err) == (ending != "<![x]>")


def test_arb_is_flutters_strings_or_arabic_lines_in_any_encoding(trained_run, tmp_path):
    (tmp_path / "a.arb").write_text('{"key": "in 12 days"}')
    (tmp_path / "b.arb").write_bytes("في 12\n".encode("cp1256"))
    done = polymt("translate", trained_run, tmp_path / "a.arb", "--to", "de")
    assert done.stdout == '{"key": "in 12 Tagen"}'
    done = polymt("translate", trained_run, tmp_path / "b.arb", "--from", "en", "--to", "de", "--encoding", "cp1256")
    assert done.stdout.count("\n") == 1
