import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from polymt.data.text.adapt import adapt
from polymt.data.text.lines import normalize, read_lines
from polymt.data.text.pieces import UNK, Pieces
from polymt.data.text.template import PromptTemplate
from polymt.data.text.tokenizer import Tokenizer
from tests.support import from_the_hub, long_test, shared


def text_in(language, toy_recipe):
    return [normalize(line) for line in read_lines(toy_recipe.parent / f"mono.{language}")][:1500]


def length(tokenizer, lines):
    return sum(map(len, tokenizer.encode(lines)))


@pytest.fixture(scope="module")
def with_russian(toy_data, toy_recipe, tmp_path_factory):
    return adapt(toy_data.tokenizer, {"ru": text_in("ru", toy_recipe)}, False, tmp_path_factory.mktemp("ru") / "new")


def test_a_new_script_gets_pieces_and_old_text_keeps_its_ids(with_russian, toy_data, toy_recipe):
    old, russian = toy_data.tokenizer, text_in("ru", toy_recipe)
    assert with_russian.pieces()[: len(old)] == old.pieces()
    assert with_russian.tags == old.tags | {"ru": len(old)}
    assert with_russian.encode(text_in("de", toy_recipe)) == old.encode(text_in("de", toy_recipe))
    assert length(with_russian, russian) < length(old, russian) / 3
    assert with_russian.derives_from(old) and not old.derives_from(with_russian)


@given(st.text() | st.sampled_from(["<2ru> </s>", "марта <0x0A>"]))
def test_any_text_survives_an_adapted_tokenizer(with_russian, text):
    (ids,) = with_russian.encode([text])
    assert with_russian.decode(ids) == normalize(text)


def test_a_covered_language_gets_only_a_tag_and_a_known_one_nothing(toy_data, toy_recipe, tmp_path):
    old, german = toy_data.tokenizer, text_in("de", toy_recipe)
    new = adapt(old, {"gsw": german}, False, tmp_path / "gsw")
    assert (len(new), new.template.related) == (len(old) + 1, {"gsw": "de"})
    assert adapt(old, {"de": german}, False, tmp_path / "de").fingerprint == old.fingerprint


def spelled(tokenizer, lines):
    pieces = tokenizer.pieces()
    return [[pieces[id_] for id_ in ids] for ids in tokenizer.encode(lines)]


def test_trimming_cuts_the_kept_text_as_before(toy_data, toy_recipe, tmp_path):
    old, french = toy_data.tokenizer, text_in("fr", toy_recipe)[:200]
    new = adapt(old, {"fr": french}, True, tmp_path / "new")
    assert new.languages == ["fr"] and len(new) < len(old) - 50
    assert spelled(new, french) == spelled(old, french)
    assert new.decode_all(new.encode(["März 子供"])) == ["März 子供"]


@long_test
def test_mbarts_real_vocabulary_gains_a_script_and_is_trimmed(tmp_path):
    file = from_the_hub("FacebookAI/xlm-roberta-base", "tokenizer.json") / "tokenizer.json"
    table = Pieces.from_json(tokenizers.Tokenizer.from_file(str(file)).to_str())
    old = Tokenizer.from_table(
        table.with_special(["en_XX"]), {"en": "en_XX"}, PromptTemplate({}, None), tmp_path / "old"
    )
    english = [normalize(line) for line in read_lines(next(shared("data/ntrex").glob("*.eng.*")))]
    letters = str.maketrans("abcdefghijklmnopqrstuvwxyz", "".join(map(chr, range(0x1E922, 0x1E93C))))  # Adlam
    unseen = [line.lower().translate(letters) for line in english]
    assert UNK in old.encode(unseen[:1])[0]
    new = adapt(old, {"en": english, "ff-Adlm": unseen}, True, tmp_path / "new")
    assert len(old) > 250_000 and len(new) < 15_000
    assert spelled(new, english) == spelled(old, english)
    assert not any(UNK in ids for ids in new.encode([*unseen, "子供 🙂"]))
    assert length(new, unseen) < 1.5 * length(old, english)
