"""The Python functions, as a notebook uses them."""

import re

import pytest
import sacrebleu
import transformers

import polymt
from polymt.data.shards.manifest import PreparedData
from polymt.data.text.lines import read_lines
from tests.support import ROOT, examples_of


@pytest.fixture
def lines(toy_recipe):
    return {code: list(read_lines(toy_recipe.parent / f"en-de.{code}"))[:300] for code in ("en", "de")}


def test_the_tutorials_script(lines, tmp_path, monkeypatch, capsys):
    (script,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    assert len(list(filter(None, script.splitlines()))) <= 10
    monkeypatch.chdir(tmp_path)
    names = {"english": lines["en"], "german": lines["de"], "their_german": lines["en"][:100]}
    exec(script.replace("minutes=10", "minutes=0.2"), names)
    assert names["scores"]["chrf"] == pytest.approx(
        sacrebleu.corpus_chrf(names["ours"], [lines["de"][:100]], word_order=2).score
    )
    (row,) = [row for row in names["table"] if row["metric"] == "chrF++"]
    assert row["ours"] > row["theirs"] == pytest.approx(row["copying the source"], abs=0.1) and row["ours p"] < 0.05
    assert transformers.AutoModelForSeq2SeqLM.from_pretrained("exported")


class Records:
    """As a Hugging Face dataset is iterated."""

    def __init__(self, rows):
        self._rows = rows

    def __iter__(self):
        return iter(self._rows)


def test_lists_files_and_records_give_the_same_test_set(lines, trained_run, tmp_path):
    lines = {code: [*text[:4], ""] for code, text in lines.items()}
    for code, text in lines.items():
        (tmp_path / code).write_text("\n".join(text) + "\n")
    pairs = [dict(zip(lines, pair, strict=True)) for pair in zip(*lines.values(), strict=True)]
    forms = [
        lines | {"de": [lines["de"][0].replace(" ", "\n", 1), *lines["de"][1:-1], None]},
        {code: tmp_path / code for code in lines},
        Records([{"id": at, "translation": pair} for at, pair in enumerate(pairs)]),
        [pair | {"id": str(at)} for at, pair in enumerate(pairs)],
    ]
    first, *others = (
        polymt.evaluate(trained_run, test=form, out=tmp_path / str(at), beam=1) for at, form in enumerate(forms)
    )
    assert first[0]["lines"] == 4 and all(rows == first for rows in others)


def test_several_bitexts_and_monolingual_lists(lines, toy_recipe, tmp_path):
    french = {code: toy_recipe.parent / f"en-fr.{code}" for code in ("en", "fr")}
    arguments = {
        "data": [lines, french],
        "out": tmp_path / "run",
        "mono": {"de": ["Ein Otter."]},
        "overrides": ["stages.main.steps=4"],
        "minutes": 0.1,
    }
    data = PreparedData.load(polymt.train(**arguments) / "data")
    assert sorted(corpus.languages for corpus in data.corpora) == [["de"], ["de", "en"], ["en", "fr"]]
    assert examples_of(data.corpora[-1], data.tokenizer) == [("Ein Otter.",)]
    assert polymt.train(**arguments) == tmp_path / "run"


def test_several_references():
    one, two = (
        polymt.score(["a b c d"], references, "en")["bleu"] for references in (["a b c e"], [["a b c e"], ["a b c d"]])
    )
    assert one < two == pytest.approx(100)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: polymt.train({"en": ["a", "b"], "de": ["c"]}, "run"), "2 in en, 1 in de"),
        (lambda: polymt.train({"en": ["a", 3], "de": ["c", "d"]}, "run"), "line 2 of the text in en is a int"),
        (lambda: polymt.train({"en": ["a"]}, "run"), "two languages"),
        (lambda: polymt.train("missing.tmx", "run"), "is not a file"),
        (lambda: polymt.score("A sentence.", ["Ein Satz."], "de"), "Give sentences as a list"),
        (lambda: polymt.score(["a"], ["a", "b"], "de"), "cannot score 1 lines"),
        (lambda: polymt.evaluate(test={"en": ["a"], "de": ["b"]}, out="out"), "either a model"),
        (lambda: polymt.evaluate(output={"en-de": "missing"}, test={"en": ["a"], "de": ["b"]}, out="out"), "missing"),
        (lambda: polymt.compare("nothing"), "neither an evaluation"),
        (lambda: polymt.export("nothing", "out"), "not a run folder"),
    ],
)
def test_every_mistake_is_a_polymt_error(call, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(polymt.PolymtError, match=message):
        call()
