"""Roughened pairs."""

import pytest
import regex

from polymt.core.config.training import Augment
from polymt.core.ragged import Ragged
from polymt.core.seeds import generator
from polymt.data.objectives.augment import augmented

PAIR = "The dog runs over the meadow.", "Der Hund läuft über die Wiese."


def changed(tokenizer, longest=200, **shares):
    sides = tuple(Ragged.of(tokenizer.encode([text] * 300)) for text in PAIR)
    shares = Augment(**dict.fromkeys(Augment.model_fields, 0) | shares)
    results = augmented(sides, ("en", "de"), shares, tokenizer, longest, generator(1))
    return list(zip(*(tokenizer.decode_all(side.tolist()) for side in results), strict=True))


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("upper_case", (PAIR[0].upper(), PAIR[1].upper())),
        ("title_case", (PAIR[0].title(), PAIR[1])),
        ("no_final_punctuation", (PAIR[0][:-1], PAIR[1][:-1])),
    ],
)
def test_each_changes_its_share_of_the_pairs(toy_data, key, expected):
    pairs = changed(toy_data.tokenizer, **{key: 0.3})
    assert set(pairs) == {PAIR, expected} and 70 < pairs.count(expected) < 110


def test_typos_are_only_in_the_source(toy_data):
    sources, targets = zip(*changed(toy_data.tokenizer, typos=1), strict=True)
    assert set(targets) == {PAIR[1]} and len(set(sources)) > 100


def test_both_sides_get_the_same_tokens_to_copy(toy_data):
    for source, target in changed(toy_data.tokenizer, copied_tokens=1):
        assert regex.findall(r"X?\d+", source) == regex.findall(r"X?\d+", target) != []
        assert regex.sub(r"X?\d+ ", "", target) == PAIR[1]


def test_a_pair_that_would_become_too_long_stays(toy_data):
    longest = max(map(len, toy_data.tokenizer.encode(PAIR)))
    assert set(changed(toy_data.tokenizer, longest, copied_tokens=1)) == {PAIR}
