"""Documents as context, on a text in which only the sentence before decides a pronoun."""

import random

import pytest
from hypothesis import given, strategies

import polymt as api
from polymt.core.config.stages import Search
from polymt.core.files import write_lines
from polymt.core.ragged import Ragged
from polymt.data.shards.manifest import CorpusReader
from polymt.data.text.lines import read_lines
from polymt.data.text.pieces import EOS
from polymt.inference.backend import Line, Translation
from polymt.inference.context import WithPairs
from polymt.inference.options import TranslateOptions
from polymt.models.io.find import find_model
from tests.support import SMALL_MODEL, polymt, prepare_files, refusal, shared

NOUNS = {
    "table": "Der Tisch",
    "spoon": "Der Löffel",
    "lamp": "Die Lampe",
    "door": "Die Tür",
    "book": "Das Buch",
    "bed": "Das Bett",
}
PRONOUNS = {"Der": "Er", "Die": "Sie", "Das": "Es"}
PLACES = {"here": "hier", "there": "dort", "above": "oben", "below": "unten", "outside": "draußen", "inside": "drinnen"}
TRAITS = {"old": "alt", "new": "neu", "red": "rot", "small": "klein", "cheap": "billig", "clean": "sauber"}


def stories(count, seed, days):
    """Each is a document of two pairs. `days` keeps the test's sentences apart from the training text's."""
    rng = random.Random(seed)
    for number in range(count):
        noun, place, trait = list(NOUNS)[number % len(NOUNS)], rng.choice(list(PLACES)), rng.choice(list(TRAITS))
        first, second = rng.choice(days), rng.choice(days)
        yield [
            (f"The {noun} is {place} on {first}.", f"{NOUNS[noun]} ist am {first} {PLACES[place]}."),
            (f"It is {trait} on {second}.", f"{PRONOUNS[NOUNS[noun][:3]]} ist am {second} {TRAITS[trait]}."),
        ]


def write_stories(folder, name, documents):
    for side, code in enumerate(("en", "de")):
        write_lines(
            folder / f"{name}.{code}", (line for pairs in documents for line in [*(pair[side] for pair in pairs), ""])
        )


@pytest.fixture(scope="session")
def pronouns(once):
    def make(folder):
        days = [f"{a} {b}" for a in range(10) for b in range(10)]
        write_stories(folder, "train", list(stories(2000, 1, [day for at, day in enumerate(days) if at % 7])))
        write_stories(folder, "test", list(stories(120, 2, days[::7])))
        corpus, test = (
            {"files": f"{name}.{{lang}}", "languages": ["en", "de"], "documents": "blank_lines"}
            for name in ("train", "test")
        )
        for context in (0, 1):
            scored = {"kind": "evaluate", "directions": ["en-de"], "context": context, "search": {"beam": 1}}
            job = {
                "run_dir": str(folder / f"context-{context}"),
                "data": {
                    "root": str(folder),
                    "corpora": [corpus],
                    "valid": [test],
                    "test": [test],
                    "tokenizer": {"vocab_size": 520},
                },
                "model": SMALL_MODEL
                | {"encoder_layers": 1, "decoder_layers": 1, "width": 48, "heads": 4, "dropout": 0},
                "train": {"batch_tokens": 300, "lr": 0.01, "context": context},
                "stages": {"main": {"kind": "train", "steps": 300, "directions": ["en-de"]}, "test": scored},
            }
            api.run(job)

    return once("pronouns", make)


def share_right(made, references):
    assert len(made) == len(references)
    pairs = [(a.split()[0], b.split()[0]) for a, b in zip(made, references, strict=True) if b[:2] in ("Er", "Si", "Es")]
    return sum(a == b for a, b in pairs) / len(pairs)


def test_with_context_the_pronouns_are_right_and_without_it_at_chance(pronouns):
    references = list(filter(None, read_lines(pronouns / "test.de")))
    without, with_context = (
        share_right(list(read_lines(pronouns / f"context-{n}/test/translations/en-de/en.to-de.txt")), references)
        for n in (0, 1)
    )
    print(f"without {without:.0%}, with {with_context:.0%}")
    assert with_context > 0.9 and without < 0.45


def test_text_subtitles_and_pages_are_translated_with_it(pronouns, tmp_path):
    model, (english, german) = pronouns / "context-1", (list(read_lines(pronouns / f"test.{x}")) for x in ("en", "de"))
    assert (
        share_right(
            polymt("translate", model, pronouns / "test.en", "--to", "de", "--context", 1).stdout.splitlines(), german
        )
        > 0.9
    )
    english, german = list(filter(None, english)), list(filter(None, german))
    assert share_right(api.Translator.load(model).translate(english, "de", context=1), german) > 0.9

    first, second = "The lamp is here on 1 2.", "It is <i>red</i> on 2 3."
    (tmp_path / "a.srt").write_text(
        f"1\n00:00:01,000 --> 00:00:02,000\n{first}\n\n2\n00:00:03,000 --> 00:00:04,000\n{second}\n"
    )
    (tmp_path / "a.html").write_text(f"<p>{first.replace('lamp', 'table')}</p><p>{second}</p>")
    assert "\nSie ist" in polymt("translate", model, tmp_path / "a.srt", "--to", "de", "--context", 1).stdout
    page = polymt("translate", model, tmp_path / "a.html", "--to", "de", "--context", 1).stdout
    assert "<p>Er ist" in page

    write_lines(tmp_path / "t.en", english)
    write_lines(tmp_path / "t.de", german)
    write_lines(tmp_path / "ids", (f"story {at // 2}" for at in range(len(english))))
    scoring = [
        "evaluate",
        model,
        "--test",
        "en=t.en",
        "de=t.de",
        "--directions",
        "en-de",
        "--context",
        1,
        "--out",
        "out",
    ]
    polymt(*scoring, "--documents", "ids", cwd=tmp_path)
    assert share_right(list(read_lines(tmp_path / "out/translations/test/en.to-de.txt")), german) > 0.9
    assert "another evaluation" in refusal(*scoring, cwd=tmp_path)
    assert "trained with only 1" in refusal("translate", model, "--to", "de", "--context", 2)
    assert "trained without one" in refusal("translate", pronouns / "context-0", "--to", "de", "--context", 1)


class Numbering:
    """Its translation shows what it saw."""

    def translate(self, lines, options):
        shown = [" ".join(source for source, _ in options.pairs[number]) for _, number in lines]
        return [Translation([(f"{before}|{text}", 0)]) for before, (text, _) in zip(shown, lines, strict=True)]


@given(strategies.lists(strategies.sampled_from("xxxxxxxxxxx?-"), max_size=90), strategies.integers(1, 3))
def test_each_line_sees_those_before_it_in_its_document(toy_data, kinds, context):
    """A ? is in the document, and is not being translated."""
    texts = ["" if kind == "-" else f"w{at}" for at, kind in enumerate(kinds)]
    lines = [Line(text, at) for at, text in enumerate(texts) if kinds[at] == "x"]
    options = TranslateOptions("en", "de", Search(), context=context).within(texts)
    for (text, at), made in zip(
        lines, WithPairs(Numbering(), toy_data.tokenizer).translate(lines, options), strict=True
    ):
        before = " ".join(line or "/" for line in texts[:at]).rpartition("/")[2].split()
        assert made.best == f"{' '.join(before[-context:])}|{text}"


def test_a_paragraphs_sentences_see_each_other(toy_data):
    options = TranslateOptions("en", "de", Search(), split=True, context=1).within(
        ["One here. Two here.", "Three. Four."]
    )
    found = WithPairs(Numbering(), toy_data.tokenizer).translate([Line("Three.", 1), Line("Four.", 1)], options)
    assert [translation.best for translation in found] == ["Two here.|Three.", "Three.|Four."]


def contexts_in(data):
    (corpus,) = data.corpora
    _, targets, _, before = CorpusReader(corpus, (), range(4)).read(0, corpus.examples)
    decode = data.tokenizer.decode
    return {
        decode(ids): [decode(one) for one in Ragged.of([context]).split_at(EOS)[0].tolist()][:-1]
        for ids, context in zip(targets.tolist(), before.tolist(), strict=True)
    }


def test_blank_lines_a_column_and_a_file_of_ids_give_the_same_documents(tmp_path):
    rows = [
        (document, f"Satz {word}", f"sentence {word}")
        for document, words in (("a", "pqrst"), ("b", "uvwx"))
        for word in words
    ]
    _, german, english = zip(*rows, strict=True)
    table = "Doc;DE;en\r\n" + "".join(f"{'' if de[-1] == 'q' else id_};{de};{en}\r\n" for id_, de, en in rows)
    ways = {
        "blank": (
            {"de": [*german[:5], "", *german[5:]], "en": [*english[:5], " ", *english[5:]]},
            {"files": {"de": "de", "en": "en"}, "documents": "blank_lines"},
        ),
        "ids": (
            {"de": german, "en": english, "ids.tsv": [row[0] for row in rows]},
            {"files": {"de": "de", "en": "en"}, "documents": {"file": "ids.tsv"}},
        ),
        "column": (
            {"t.csv": table.encode("utf-8-sig")},
            {"file": "t.csv", "languages": ["de", "en"], "documents": {"column": "doc"}},
        ),
    }
    expected = {"p": "", "q": "p", "r": "pq", "s": "pqr", "t": "qrs", "u": "", "w": "", "x": "w"}  # v is held out
    for name, (files, entry) in ways.items():
        test = [{"files": {"de": "test.de", "en": "test.en"}}]
        data = prepare_files(
            tmp_path / name, files | {"test.de": ["Satz v"], "test.en": ["other"]}, corpora=[entry], test=test
        )
        assert {text[-1]: "".join(x[-1] for x in before) for text, before in contexts_in(data).items()} == expected, (
            name
        )
        assert data.corpora[0].report["dropped"] == {"held_out": 1}


def test_polymt_train_takes_ntrexs_documents(tmp_path):
    folder = shared("data/ntrex")
    files = [f"{code}={folder}/newstest2019.{name}.txt.gz" for code, name in (("en", "eng"), ("de", "deu"))]
    few = ["stages.main.tokens=4000", "stages.after.lines=2", "--minutes", 1]
    polymt("train", *files, *few, "--context", 2, "--documents", folder / "DOCUMENT_IDS.tsv", "--out", tmp_path / "run")
    assert find_model(tmp_path / "run").history.context == 2
