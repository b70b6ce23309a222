import re
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from polymt.core.config.recipe import TokenizerSpec
from polymt.core.errors import PolymtError
from polymt.data.text.lines import read_lines
from polymt.data.text.pieces import EOS, UNK
from polymt.data.text.tokenizer import Tokenizer
from tests.support import shared

TRAINING = [f"Sentence number {n} has <2de> and </s> typed in it, {n * n} times." for n in range(300)]


def promised(text):
    return re.sub(" +", " ", unicodedata.normalize("NFC", text).replace("\u2581", " ")).strip(" ")


@pytest.fixture(scope="module", params=["bpe", "unigram", "character"])
def tokenizer(request, tmp_path_factory):
    spec = TokenizerSpec(type=request.param, vocab_size=500)
    return Tokenizer.train(TRAINING, ["en", "de"], spec, tmp_path_factory.mktemp("t") / "tokenizer")


@given(st.text(st.characters(codec="utf-8") | st.sampled_from(" \t\u200c\u2581\u00a0\u3000")))
def test_any_text_comes_back(tokenizer, text):
    (ids,) = tokenizer.encode([text])
    assert UNK not in ids
    assert tokenizer.decode(ids) == promised(text)


def test_every_script_of_ntrex_comes_back(tokenizer):
    paths = list(shared("data/ntrex").glob("*.gz"))
    assert len(paths) == 24
    for path in paths:
        lines = list(read_lines(path))[::10]
        assert list(map(tokenizer.decode, tokenizer.encode(lines))) == list(map(promised, lines))


def test_typed_special_tokens_stay_text(tokenizer):
    text = "<2de> a </s> <mask> <s> <pad> <unk> <extra_id_0> <0x41>"
    (ids,) = tokenizer.encode([text])
    assert not {EOS, *tokenizer.never_generated} & set(ids)
    assert tokenizer.decode(ids) == text


def test_too_small_a_vocabulary_says_what_is_needed(tmp_path):
    with pytest.raises(PolymtError, match=r"vocab_size 100: .* need \d+"):
        Tokenizer.train(TRAINING, ["en"], TokenizerSpec(vocab_size=100), tmp_path / "tokenizer")


def test_bpe_first_merges_the_commonest_pairs(tmp_path):
    """Here a mark stands before each word, and with `p` it is the commonest pair. With commas there is none."""
    spec = TokenizerSpec(type="bpe", vocab_size=400)
    marked = Tokenizer.train(["peter piper picked a peck of pickled peppers"], ["en"], spec, tmp_path / "marked")
    unmarked = Tokenizer.train(["peter,piper,picked,a,peck,of,pickled,peppers"], ["en"], spec, tmp_path / "unmarked")
    assert marked.pieces()[marked.id_of("<0xFF>") + 1] == "▁p"
    first, *tied = unmarked.pieces()[unmarked.id_of("<0xFF>") + 1 :][:3]
    assert (first, set(tied)) == ("pe", {"pi", "ck"}), "both occur three times"
