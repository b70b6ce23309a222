"""Real files' faults, each through the command that met it."""

import json
import unicodedata

import pytest
import sacrebleu

from polymt.data.prepare.cleaning import placeholders_in
from polymt.data.shards.manifest import PreparedData
from polymt.data.text.lines import read_lines
from tests.support import examples_of, polymt, prepare_files, refusal, saved_as, shared


def prepared(case, tmp_path):
    done = polymt("prepare", shared(f"cases/{case}/r.yaml"), tmp_path)
    data = PreparedData.load(tmp_path)
    return data, examples_of(data.corpora[0], data.tokenizer), done.stdout + done.stderr


def scored(folder, *arguments):
    return json.loads(polymt("score", *arguments, "--json", cwd=folder).stdout)


def ntrex(code, count=200):
    return list(read_lines(shared(f"data/ntrex/newstest2019.{code}.txt.gz")))[:count]


def test_row_numbers_are_not_indonesian(tmp_path):
    assert prepared("id-column", tmp_path)[1][0] == ("A dog runs.", "Seekor anjing berlari.")


def test_a_spreadsheets_quotes_leave_the_references(tmp_path):
    assert prepared("quoted-tsv", tmp_path)[0].test[0].lines("en")[0] == 'She said: "The baker opens the door."'


def test_regional_codes_are_merged_and_shown(tmp_path):
    _, examples, said = prepared("tmx-mixed-regions", tmp_path)
    assert len(examples) == 20 and "de-AT and de-DE are read as de" in said and "en-GB and en-US" in said


def test_a_control_character_loses_only_its_unit(tmp_path):
    data, examples, _ = prepared("tmx-control-character", tmp_path)
    assert len(examples) == 19 and data.corpora[0].report["dropped"] == {"malformed": 1}


def test_wmts_xml_is_unescaped(tmp_path):
    (test,) = prepared("wmt-xml", tmp_path)[0].test
    assert (test.lines("en"), test.lines("de")[0]) == (
        ["Salt & pepper are here.", "It rains."],
        "Salz & Pfeffer sind da.",
    )


def test_a_placeholder_is_dropped_and_reported(tmp_path):
    data, examples, said = prepared("verse-range-marker", tmp_path)
    assert data.corpora[0].report["dropped"]["placeholder"] == 3 and "<range>" in said
    assert all("<range>" not in example for example in examples)


def test_without_cleaning_the_validation_set_can_be_trained_on(tmp_path):
    _, examples, said = prepared("overfit-refused", tmp_path)
    assert len(examples) == 20 and "occur in the training data" in said


def test_the_language_filter_keeps_bosnian(tmp_path):
    _, examples, said = prepared("language-filter-close", tmp_path)
    assert len(examples) == 8 and "warning" not in said


def test_sgm_is_scored_by_its_segments():
    found = scored(shared("cases/sgm-scored-as-text"), "t.en.sgm", "t.de.sgm", "--lang", "de")
    assert found["lines"] == 4 and found["bleu"] < 5 and found["off_target"] == 100


def test_a_blank_reference_is_a_missing_one():
    folder = shared("cases/score-blank-reference")
    made, first, second = (list(read_lines(folder / f"{name}.txt")) for name in ("hyp", "ref1", "ref2"))
    expected = sacrebleu.corpus_bleu(made, [first, [line or None for line in second]]).score
    assert scored(folder, "hyp.txt", "ref1.txt", "ref2.txt", "--lang", "de")["bleu"] == pytest.approx(expected)
    assert expected < sacrebleu.corpus_bleu(made, [first, second]).score - 10
    assert scored(folder, "hyp.txt", "ref2.txt", "--lang", "de")["lines"] == 1


def test_simplified_chinese_is_off_target_for_traditional():
    folder = shared("cases/wrong-script")
    rates = [scored(folder, name, "ref.txt", "--lang", "zh-Hant")["off_target"] for name in ("hyp.txt", "ref.txt")]
    assert rates == [100, 0]


@pytest.mark.parametrize(("language", "rates"), [("sr", [0, 100]), ("sr-Latn", [100, 0]), ("uz-Cyrl", [None, 100])])
def test_scripts_are_told_apart(tmp_path, language, rates):
    (tmp_path / "a").write_text("Деца се после школе играју у парку поред реке.\n")
    (tmp_path / "b").write_text("Deca se posle škole igraju u parku pored reke.\n")
    assert [scored(tmp_path, name, name, "--lang", language)["off_target"] for name in "ab"] == rates


def test_the_report_names_a_wrong_script_and_the_filter_drops_it(tmp_path):
    corpus = {"files": {"zh-Hant": "a"}, "clean": {"language": True}}
    lines = [*ntrex("zho-CN", 30), *read_lines(shared("cases/wrong-script/ref.txt"))]
    report = prepare_files(tmp_path, {"a": lines}, corpora=[corpus]).corpora[0].report
    assert "is in the script Simplified" in report["findings"][0]
    assert report["dropped"]["script"] >= 28 and report["kept"] >= 4


def test_any_unicode_form_encoding_and_format_scores_alike(tmp_path):
    lines = [line.replace("\t", " ") for line in ntrex("yor", 50)]
    (tmp_path / "nfc").write_text("\n".join(unicodedata.normalize("NFC", line) for line in lines), "utf-16")
    records = (json.dumps({"en": "a word", "yo": unicodedata.normalize("NFD", f" {line}")}) for line in lines)
    (tmp_path / "nfd.jsonl").write_text("\r\n".join(records), "utf-16")
    found = scored(tmp_path, "nfc", "nfd.jsonl", "--lang", "yo", "--encoding", "utf-16", "--source", "en=nfd.jsonl")
    assert found["bleu"] == pytest.approx(100) and found["copy_bleu"] == 0
    assert "--encoding" in refusal("score", "nfc", "nfc", "--lang", "yo", cwd=tmp_path)


def test_prepare_takes_an_encoding_for_entries_that_name_none(tmp_path):
    (tmp_path / "a").write_bytes("Grüße".encode("cp1252"))
    recipe = saved_as(tmp_path / "r.yaml", {"corpora": [{"files": {"de": "a"}}], "tokenizer": {"vocab_size": 500}})
    polymt("prepare", recipe, tmp_path / "out", "--encoding", "cp1252")
    data = PreparedData.load(tmp_path / "out")
    assert examples_of(data.corpora[0], data.tokenizer) == [("Grüße",)]


@pytest.mark.parametrize(("marker", "count"), [("-", 3), ("TODO", 4), ("Übersetzung ist nicht verfügbar.", 10)])
def test_placeholders_are_found_among_real_pairs(marker, count):
    rows = list(zip(ntrex("deu", 2000), ntrex("eng", 2000), strict=True))
    assert not placeholders_in(rows, ["de", "en"])
    rows[100 : 100 + 7 * count : 7] = [(marker, english) for _, english in rows[100 : 100 + 7 * count : 7]]
    assert placeholders_in(rows, ["de", "en"]) == {marker}
    assert not placeholders_in(rows, ["de-x-label", "en"])


def test_a_sentence_with_many_right_translations_is_no_placeholder():
    thanks = ["Danke.", "Vielen Dank.", "Danke schön.", "Ich danke Ihnen.", "Besten Dank!", "Merci vielmals."]
    tired = [
        f"{who} heute {how} müde."
        for who in ("Ihr seid", "Du bist", "Sie sind")
        for how in ("sehr", "so", "echt", "arg")
    ]
    rows = [(each, "Thank you.") for each in thanks] + [(each, "You are very tired today.") for each in tired]
    rows += [(each, "[Music]") for each in ("[Musik]", "[Lied]", "[Gesang]")]
    assert not placeholders_in(rows, ["de", "en"])


def test_a_memory_saved_as_utf8_may_still_declare_utf16(tmp_path):
    polymt("prepare", shared("cases/tmx-declared-utf16/r.yaml"), tmp_path)
    assert PreparedData.load(tmp_path).corpora[0].report["read"] == 20
