"""The shared cases, each of which stands for a kind of fault."""

import gettext
import shutil
import subprocess

import polib
import pytest
import regex
import srt
from lxml import etree

from polymt.inference.markup.segments import text_of
from tests.inference.documents.structure import of_message
from tests.inference.documents.support import converted, in_capitals
from tests.support import polymt, refusal, shared

# For each: the prose, which alone may change.
PROSE = {
    "toml-front-matter.md": ["The path begins behind the church."],
    "admonition.md": [
        "The bridge is closed in winter.",
        "Bring warm clothes.",
        "Opening hours",
        "The museum is closed on Monday.",
    ],
    "math.md": ["A dog runs.", "The man has", "dogs."],
    "footnotes.md": ["A dog runs.", "A man sits.", "A black dog.", "An old man."],
    "url.md": ["A man reads", "now."],
    "inline-code.md": ["A man runs", " in "],
    "deep-list.md": ["A dog runs.", "A man sits", "A girl sings."],
    "template.html": ["Two dogs run.", "A man sits."],
    "youtube.vtt": ["A dog runs."],
    "film.ass": ["The train is late."],
    "en.yml": ["Open the file", "Close the window"],
}
KEPT = {
    "toml-front-matter.md": ['+++\ntitle = "A walk in the hills"\ndate = 2024-05-01\ndraft = false\n+++\n\n'],
    "admonition.md": [":::warning\n\n", "\n:::\n\n:::tip\n", '\n:::\n\n!!! note "', '"\n    ', "> [!NOTE]\n> "],
    "math.md": ["\n$$\na = b \\\\\nc = d\n$$\n", "$2x + y$"],
    "footnotes.md": ["\n[^1]: ", "\n[^2]: "],
    "url.md": ["https://a.org/pkg/__init__.py"],
    "inline-code.md": ["<code>make clean all</code>", '<span translate="no">Red Dog Park</span>'],
    "template.html": ["<p>{% if n > 1 %}", "{% endif %}</p>", "{{ a && b }}", "<?php echo $dog->name; ?>"],
    "film.ass": ["\nDialogue: 0,0:00:01.00,0:00:03.00,Default,,0,0,0,,"],
    "en.yml": ["de:\n  open: ", "\n  close: "],
    "placeholders.txt": ["%name%", ":name", "$1", "{n, plural, one {", "} other {", "{place}"],
}


def case(name):
    return shared(f"cases/documents/{name}").read_text()


@pytest.fixture(scope="module", params=["untrained_run", "trained_run"])
def german(request, tmp_path_factory):
    """Every case, through the real command."""
    files = [path for path in shared("cases/documents").iterdir() if path.suffix not in (".mdx", ".rst")]
    out = tmp_path_factory.mktemp("cases")
    polymt("translate", request.getfixturevalue(request.param), *files, "--from", "en", "--to", "de", "--out", out)
    return lambda name: (out / name).read_bytes().decode("cp1252" if "latin1" in name else "utf-8")


def assert_msgfmt_accepts(catalog):
    if not shutil.which("msgfmt"):
        pytest.skip("needs gettext's msgfmt")
    done = subprocess.run(
        ["msgfmt", "-c", "--use-fuzzy", "-o", "/dev/null", "-"], input=catalog.encode(), capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode() + catalog


def targets(document):
    return list(etree.fromstring(document.encode()).iter("{*}target"))


@pytest.mark.parametrize("name", PROSE)
def test_all_the_prose_and_nothing_else_is_translated(name):
    expected = case(name).replace("en:\n", "de:\n")
    for text in PROSE[name]:
        expected = expected.replace(text, text.upper())
    assert converted(name, case(name)) == expected


def test_any_model_keeps_what_is_not_prose(german):
    for name, kept in KEPT.items():
        assert german(name) != case(name) and [text for text in kept if text not in german(name)] == []


@pytest.mark.parametrize("name", ["guide.mdx", "guide.rst"])
def test_another_format_is_refused_unless_lines_are_asked_for(name, trained_run):
    command = ["translate", trained_run, shared(f"cases/documents/{name}"), "--to", "de"]
    assert f"unsupported format .{name[-3:]}" in refusal(*command)
    assert polymt(*command, "--format", "text").stdout.count("\n") == case(name).count("\n")


@pytest.mark.parametrize("language", ["ru", "ar", "lv", "ja", "fr", "de", "pt-BR", "cy", "sr-Latn", "yo", "mt", "qaa"])
def test_each_plural_form_is_true_of_all_its_numbers(language):
    catalog = polib.pofile(made := converted("plurals.pot", case("plurals.pot"), language))
    form_of = gettext.c2py(regex.search(r"plural=([^;]+)", catalog.metadata["Plural-Forms"])[1])
    forms = catalog[0].msgstr_plural
    assert len(forms) == {"ru": 3, "ar": 6, "lv": 3, "ja": 1, "yo": 1, "de": 2}.get(language, len(forms))
    for number in (0, 2, 5, 11, 21, 101):
        assert "%d" in (form := forms[form_of(number)])
        assert form_of(int(regex.search(r"\((\d+)\)", form)[1])) == form_of(number)
    assert_msgfmt_accepts(made)


def test_format_flags_decide_what_is_a_directive(german):
    assert [entry.msgstr for entry in polib.pofile(converted("formats.po", case("formats.po")))] == [
        "{0} HAS 50% OF THE DOGS.",
        "A MAN GIVES $name A DOG.",
        "A MAN HAS %L1 DOGS.",
    ]
    java, shell, qt = polib.pofile(german("formats.po"))
    assert "{0}" in java.msgstr and "%%" not in java.msgstr and "$name" in shell.msgstr and "%L1" in qt.msgstr
    assert all("fuzzy" in entry.flags for entry in (java, shell, qt))
    for name in ("formats.po", "plurals.pot", "sphinx.pot", "mnemonics.pot"):
        assert_msgfmt_accepts(german(name))


def test_icu_messages_stay_valid_and_their_branches_are_translated(german):
    line = case("placeholders.txt").splitlines()[-1]
    assert of_message(made := german("placeholders.txt").splitlines()[-1]) == of_message(line) and "runs in" not in made
    plural, select = ("".join(target.itertext()) for target in targets(german("icu.xlf")))
    assert {selector for _, selector in of_message(plural)} == {"plural", "=0", "=1", "other"}
    assert len(of_message(select)) == 4 and german("icu.xlf").count('<x id="INTERPOLATION"/>') == 2
    assert '=1 {ONE BOOK} other {<x id="INTERPOLATION"/> BOOKS}}' in converted("icu.xlf", case("icu.xlf"))


def test_a_new_copy_of_the_source_is_translated_and_a_wrapped_source_is_one_sentence(german):
    assert "closed today" not in targets(german("initial.xlf"))[0].text
    assert german("initial.xlf").count('state="translated" subState="polymt:needs-review"') == 2
    wrapped, whole, new, _ = targets(german("wrapped.xlf"))
    assert wrapped.text.strip() == whole.text and new.get("state") == "needs-review-translation"


def test_sphinxs_roles_and_links_stay(german):
    kept = [
        ":func:`print`",
        ":file:`config.ini`",
        ":ref:`the introduction <intro>`",
        "`our website <https://example.org>`_",
    ]
    entries = polib.pofile(german("sphinx.pot"))
    assert all(text in entry.msgstr for text, entry in zip(kept, entries, strict=False))
    assert regex.search(r"(?<!\w)\*\*\S.*(?<=\S)\*\*(?!\w)", entries[-1].msgstr)


def test_a_mnemonic_is_taken_out_and_one_is_put_back(german):
    expected = ["&OPEN THE FILE", "SAVE THE _DOCUMENT", "PRINT PRE&VIEW", "E&XIT", "C_LOSE THE WINDOW"]
    assert [entry.msgstr for entry in polib.pofile(converted("a.pot", case("mnemonics.pot")))][:5] == expected
    made = {entry.msgid: entry.msgstr for entry in polib.pofile(german("mnemonics.pot"))}
    for marked, mark in (("C_lose the window", "_"), ("Print pre&view", "&")):
        assert made[marked].replace(2 * mark, "").count(mark) == 1
        assert regex.sub(r"\(.\w\)|[_&]", "", made[marked]) == regex.sub("[_&]", "", made[marked.replace(mark, "")])


def test_a_page_stays_in_the_encoding_that_it_declares(trained_run, tmp_path):
    page = '<meta charset="iso-8859-1">\n<p>März 😀 in 12 days</p>'.encode("cp1252", "xmlcharrefreplace")
    (tmp_path / "a.html").write_bytes(page)
    polymt("translate", trained_run, tmp_path / "a.html", "--to", "de", "--out", tmp_path / "b.html")
    assert (
        b"iso-8859-1" in (made := (tmp_path / "b.html").read_bytes()) and b"&#128512;" in made and b"\xc3" not in made
    )
    assert converted("a.html", case("meta-latin1.html").replace("&eacute;", "é")).startswith('<meta charset="UTF-8">')


def test_an_abbreviation_ends_no_sentence_and_every_cue_gets_words(german):
    seen = []
    converted("a.srt", case("abbreviation.srt"), translate_all=lambda some: seen.extend(some) or in_capitals(some))
    assert [text_of(segment)[-14:] for segment in seen] == ["the new house.", "e old station."]
    cues = list(srt.parse(german("full-stop.srt")))
    assert len(cues) == 8 and all(regex.search(r"\w", cue.content) for cue in cues)


def test_a_glossarys_columns_and_encoding_are_its_own(trained_run, tmp_path):
    def command(text, glossary, *more):
        folder = shared("cases/glossaries")
        return "translate", trained_run, folder / text, "--glossary", folder / glossary, *more

    assert "Köter" in polymt(*command("dog.txt", "context.csv", "--to", "de")).stdout
    assert polymt(*command("dog.txt", "keep-names.csv", "--to", "de")).stdout
    polymt(*command("cp1252.srt", "utf8.csv", "--to", "de", "--encoding", "cp1252", "--out", tmp_path / "a.srt"))
    made = (tmp_path / "a.srt").read_bytes()
    assert "Köter".encode("cp1252") in made
    assert "--from" in refusal(*command("dog.txt", "three.csv", "--to", "en"))

    (tmp_path / "a.csv").write_bytes("Begriff,Kontext,Übersetzung\ndog,a pet,Köter\n".encode("cp1252"))
    unknown = command("dog.txt", tmp_path / "a.csv", "--to", "de")
    assert "--glossary-encoding" in refusal(*unknown)
    assert "which of 'Begriff', 'Kontext'" in refusal(*unknown, "--glossary-encoding", "cp1252")
