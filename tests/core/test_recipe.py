import pytest

from polymt.core.config.load import load_recipe
from polymt.core.errors import PolymtError


def load(folder, text):
    (folder / "recipe.yaml").write_text(text)
    return load_recipe(folder / "recipe.yaml")


def test_one_entry_stands_for_many_sets_and_files_keep_the_codes_as_written(tmp_path):
    text = 'corpora: [{name: web, files: "{pair}/{lang}.txt", each_pair: [DE-EN, pt-BR-de, zh-Hant-eng_Latn]}]'
    assert [(s.name, s.languages, s.files) for s in load(tmp_path, text).sets["corpora"]] == [
        ("web.DE-EN", ["de", "en"], ["DE-EN/DE.txt", "DE-EN/EN.txt"]),
        ("web.pt-BR-de", ["de", "pt-BR"], ["pt-BR-de/de.txt", "pt-BR-de/pt-BR.txt"]),
        ("web.zh-Hant-eng_Latn", ["en", "zh-Hant"], ["zh-Hant-eng_Latn/eng_Latn.txt", "zh-Hant-eng_Latn/zh-Hant.txt"]),
    ]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{files: a, languages: [en, de]}", "two languages have the same file"),
        ("{files: {de: a, deu: b}}", "two of de, deu are the same language"),
        ("{file: a.tsv}", "name the languages once"),
        ("{file: a, files: {en: a}}", "give either `files`"),
        ("{file: a, each_pair: [english-de]}", "not a pair of language codes"),
        ("{files: {en: a}, encoding: base64}", "no text encoding"),
        ("{files: {en: a}, columns: {de: x}}", "none of this entry's languages"),
        ("{files: {en: a, de: b}, documents: {column: doc}}", "a `column` beside one `file`"),
    ],
)
def test_a_wrong_entry_is_named_with_its_line_also_in_an_included_recipe(tmp_path, entry, message):
    (tmp_path / "other.yaml").write_text(f"corpora:\n  - {{files: {{fr: a}}}}\n  - {entry}\n")
    with pytest.raises(PolymtError, match=f"other.yaml:3: .*{message}"):
        load(tmp_path, "corpora: [{files: {cs: a}}]\ninclude: [other.yaml]")
