"""A program's strings: plurals, directives, people's translations, and their use as training data."""

import json

import polib
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from lxml import etree

import polymt as api
from tests.inference.documents.structure import of_message
from tests.inference.documents.support import converted, writing
from tests.inference.documents.test_cases import assert_msgfmt_accepts
from tests.support import examples_of, polymt, prepare_files, refusal

FORMAT_STRINGS = {
    "c": "Read %-5lu of % d, 9%%, from %s",
    "python": "Read %(n)05.1f of %(all)s",
    "python-brace": "Read {n:>{w}} of {{all}}",
    "java": "It''s {0} of {1,number}",
    "csharp": "Read {0,5:N} of {1}",
    "sh": "Read $n of ${all}",
    "perl-brace": "Read {n} of {all}",
    "qt": "Read %L1 of %2",
    "kde": "Read %1 of %2",
    "php": "Read %2$s of %1$d",
    "scheme": "Read ~a of ~s",
}
SIGNS = st.lists(st.sampled_from([*"%{}$'~#\\\"&|<1sd ", "%1", "{0}", "''"]), max_size=5).map("".join)


@given(SIGNS)
def test_no_output_spoils_a_format_string(signs):
    catalog = "".join(f'#, {flag}-format\nmsgid "{text}"\nmsgstr ""\n\n' for flag, text in FORMAT_STRINGS.items())
    assert_msgfmt_accepts(converted("a.po", catalog, translate_all=writing(f"{signs}x{signs}")))


@given(SIGNS)
def test_no_output_spoils_an_icu_message(signs):
    message = (
        "For {who, select, me {me} other {{n, plural, =0 {no one} one {# of '{'them} other {# of {all}}}}} it's here"
    )
    (made,) = json.loads(converted("a.json", json.dumps([message]), translate_all=writing(f"{signs}x{signs}")))
    assert of_message(made) == of_message(message)


def test_plurals_get_the_forms_of_the_language():
    message = "You have {n, plural, one {one dog} other {# dogs}} here"
    made = json.loads(
        converted("a.json", json.dumps({"a": message, "b_one": "a cat", "b_other": "{{count}} cats"}), "ru")
    )
    branches = [f"{name} {{YOU HAVE # DOGS HERE}}" for name in ("one", "few", "many", "other")]
    assert made.pop("a").startswith(f"{{n, plural, =1 {{YOU HAVE ONE DOG HERE}} {' '.join(branches)}}}")
    assert made == {
        f"b_{name}": f"{{{{count}}}} CATS ({n})" for name, n in {"one": 21, "few": 2, "many": 5, "other": 2}.items()
    }
    rails = "en:\n  dogs:\n    one: a dog\n    other: '%{count} dogs'\n"
    assert list(yaml.safe_load(converted("a.yml", rails, "pl"))["pl"]["dogs"]) == ["one", "few", "many", "other"]
    assert list(yaml.safe_load(converted("a.yml", rails, "no"))) == ["no"]


@pytest.mark.parametrize(
    ("text", "output", "expected"),
    [
        ("_Save as...", "另存为...", "另存为(_S)..."),
        ("&Quit", "Beenden & gehen", "&Beenden && gehen"),
        ("Invalid user_id", "Falsch", "Falsch user_id"),
        ("R&D", "Forschung", "Forschung"),
    ],
)
def test_mnemonics(text, output, expected):
    assert json.loads(converted("a.json", json.dumps([text]), translate_all=writing(output))) == [expected]


def test_an_update_keeps_all_that_the_target_has():
    source = (
        "en:\n  a: Open\n  b:\n    c: Close\n    d: |\n      Two\n      Lines\n  e: Empty\n  n: 2\n  f:\n    g: New\n"
    )
    earlier = "# ours\nde:\n    a: Auf  # sure\n    b:\n        c: Zu # too\n    e:\n    n: 3\n    own: Eigen\n"
    assert converted("a.yml", source, earlier=earlier) == (
        "# ours\nde:\n    a: Auf  # sure\n    b:\n        c: Zu # too\n        d: |\n          TWO\n          LINES\n"
        "    e: EMPTY\n    n: 3\n    own: Eigen\n    f:\n      g: NEW\n"
    )
    made = converted(
        "a.json", '{"a": "Open", "b": {"c": "Close"}, "d": "New"}', earlier='{\r\n "b": {},\r\n "a": "Auf"\r\n}'
    )
    assert made == '{\r\n "b": {"c": "CLOSE"},\r\n "a": "Auf",\r\n "d": "NEW"\r\n}'


def test_an_update_of_a_catalog_loses_no_translation():
    source = '#: a.c:9\nmsgid "Open"\nmsgstr ""\n\nmsgid "New"\nmsgstr ""\n\nmsgid "Back"\nmsgstr ""\n'
    earlier = (
        'msgid ""\nmsgstr "Language: de\\nLast-Translator: x\\n"\n\n# sure\n#: a.c:1\nmsgid "Open"\nmsgstr "Auf"\n\n'
    )
    earlier += 'msgid "Gone"\nmsgstr "Fort"\n\n#~ msgid "Back"\n#~ msgstr "Zurück"\n'
    catalog = polib.pofile(made := converted("a.po", source, earlier=earlier))
    assert [(e.msgstr, e.fuzzy, bool(e.obsolete)) for e in catalog] == [
        ("Auf", False, False),
        ("NEW", True, False),
        ("Zurück", False, False),
        ("Fort", False, True),
    ]
    assert (catalog[0].tcomment, catalog[0].occurrences, catalog.metadata["Last-Translator"]) == (
        "sure",
        [("a.c", "9")],
        "x",
    )
    assert converted("a.po", source, earlier=made) == made
    assert_msgfmt_accepts(made)


def xliff(*units, language=""):
    body = "".join(f'<trans-unit id="{at}">{unit}</trans-unit>\n' for at, unit in enumerate(units))
    return f'<xliff version="1.2"><file source-language="en"{language}><body>\n{body}</body></file></xliff>'


def test_the_command_updates_a_file_and_keeps_a_copy_if_a_translation_goes(trained_run, tmp_path):
    source, out = tmp_path / "en.xlf", tmp_path / "de.xlf"
    kept = '<source>May</source><target state="final">Wonnemonat</target><note>sure</note>'
    source.write_text(xliff("<source>May</source>", "<source>in 12 days</source>"))
    out.write_text(before := xliff(kept, "<source>old</source><target>alt</target>", language=' target-language="de"'))
    command = ["translate", trained_run, source, "--to", "de", "--out", out]
    assert "--overwrite" in refusal(*command)
    assert "is in de" in refusal(*command, "--update", "--to", "fr")
    assert "de.xlf.~1~" in polymt(*command, "--update").stderr
    assert kept in out.read_text() and "Tagen" in out.read_text() and (tmp_path / "de.xlf.~1~").read_text() == before
    assert "--memory" in refusal(*command, "--update", "--format", "text")


def test_a_translation_follows_its_source_to_another_id():
    target = '<target x:by="a">Mai</target>'
    earlier = xliff(f"<source>May</source>{target}", language=' target-language="de"').replace(
        "<xliff", '<xliff xmlns:x="x"'
    )
    made = converted("a.xlf", xliff("<source>New</source>", "<source>May</source>"), earlier=earlier)
    assert [found.text for found in etree.fromstring(made).iter("target")] == ["NEW", "Mai"]


def test_an_exact_match_in_a_memory_is_used_as_it_is(trained_run, tmp_path):
    bold = "<bpt i='1'>&lt;b&gt;</bpt>{}<ept i='1'>&lt;/b&gt;</ept>"
    pairs = [("In 12 days.", "Bald, so Gott will."), (f"See {bold.format('Peru')} now", f"{bold.format('Lima')} ruft")]
    pairs += [("Read %s", "Lies ohne"), ("One<ph>&lt;br/&gt;</ph>two", "Eins<ph>&lt;br/&gt;</ph>zwei")]
    units = "".join(
        f'<tu><tuv xml:lang="EN-US"><seg>{a}</seg></tuv><tuv xml:lang="de-DE"><seg>{b}</seg></tuv></tu>'
        for a, b in pairs
    )
    (memory := tmp_path / "a.tmx").write_text(f"<tmx><body>{units}</body></tmx>")
    lines = [" In 12 days.", "In 12 days. March 3, 2021", "See <b>Peru</b> now", "One two", "Read %s"]
    made = api.Translator.load(trained_run).translate(lines, "de", memory=memory)
    assert made[0] == " Bald, so Gott will." and made[1].startswith("Bald, so Gott will. ") and "März" in made[1]
    assert made[2:4] == ["<b>Lima</b> ruft", "Eins zwei"] and "%s" in made[4]

    (tmp_path / "a.po").write_text('msgid "In 12 days."\nmsgstr ""\n\nmsgid "Read %s"\nmsgstr ""\n')
    (tmp_path / "a.srt").write_text("1\n00:00:01,000 --> 00:00:02,000\nIn 12\ndays.\n")
    polymt(
        "translate", trained_run, *tmp_path.glob("a.[ps]*"), "--to", "de", "--memory", memory, "--out", tmp_path / "out"
    )
    remembered, other = polib.pofile(tmp_path / "out/a.po")
    assert (remembered.msgstr, remembered.fuzzy, other.fuzzy) == ("Bald, so Gott will.", False, True)
    assert (tmp_path / "out/a.srt").read_text().endswith("Bald, so\nGott will.\n")
    assert "no translations" in refusal("translate", trained_run, "--to", "fr", "--memory", memory)


def dialogue(*events):
    return "[Events]\n" + "".join(f"Dialogue: 0,0:00:0{at}.00,0:00:09.00,,,0,0,0,,{text}\n" for at, text in events)


@pytest.mark.parametrize(
    ("suffix", "english", "german"),
    [
        ("json", '{"a": "a dog", "b": {"c": "a cat"}, "d": "new"}', '{\n"b": {"c": "eine Katze"},\n"a": "ein Hund"}'),
        ("yml", "en:\n  a: a dog\n  c: a cat\n  d: new\n", "de:\n  c: eine Katze\n  a: ein Hund\n"),
        ("ass", dialogue((1, "a {\\i1}dog"), (2, "new"), (3, "a\\Ncat")), dialogue((1, "ein Hund"), (3, "eine Katze"))),
    ],
    ids=lambda value: value[:4],
)
def test_two_languages_files_are_paired_by_key(tmp_path, suffix, english, german):
    files = {f"en.{suffix}": english.encode(), f"de.{suffix}": german.encode()}
    data = prepare_files(tmp_path, files, corpora=[{"files": f"{{lang}}.{suffix}", "languages": ["en", "de"]}])
    assert examples_of(data.corpora[0], data.tokenizer) == [("ein Hund", "a dog"), ("eine Katze", "a cat")]
    assert data.corpora[0].report["dropped"] == {"missing_language": 1}
