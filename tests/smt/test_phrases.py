"""The parts of the phrase system, against plain enumeration."""

import math
from itertools import permutations, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from polymt.core.migrations import upgrade_ngrams
from polymt.core.ragged import Ragged
from polymt.smt import alignment
from polymt.smt.alignment import Links, by_hmm
from polymt.smt.decoder import FEATURES, QUICK, THOROUGH, Lattice, translations
from polymt.smt.ngrams import END, NGrams
from polymt.smt.options import OptionFinder
from polymt.smt.phrases import consistent_spans, phrase_table
from polymt.smt.tuning import USUAL_WEIGHTS, tuned

SENTENCES = st.lists(st.lists(st.sampled_from("abcd"), max_size=6), min_size=1, max_size=8)
WORDS = {
    "maison": "house", "voiture": "car", "jardin": "garden", "fenêtre": "window", "rouge": "red", "grande": "big",
    "verte": "green", "une": "a", "près": "near", "voici": "here",
}  # fmt: skip


def test_forward_backward_sums_over_all_alignments():
    rng, null = np.random.default_rng(0), alignment._CHANCE_OF_NOTHING
    odds, jumps = rng.random((1, 4, 5)), rng.random(15)
    found, _ = by_hmm(odds, np.arange(4)[None] < 3, np.arange(5)[None] < 4, jumps)
    expected, total = np.zeros((4, 5)), 0
    for partners in product([None, 0, 1, 2], repeat=4):
        chance, place = 1.0, 0
        for j, i in enumerate(partners):
            if i is None:
                chance *= null
            else:
                chance *= (1 - null) * odds[0, i, j] * jumps[7 + i - place] / jumps[7 - place : 10 - place].sum()
                place = i
        total += chance
        for j, i in enumerate(partners):
            if i is not None:
                expected[i, j] += chance
    assert found[0] == pytest.approx(expected / total)


def chances_after(model, past, words):
    _, context = model.continued(np.array([model.first_context]), model.numbers(past)[None])
    return np.exp(model.after(context.repeat(len(words)), np.array(words))[0])


@given(SENTENCES, st.integers(1, 4), st.lists(st.sampled_from("abce"), max_size=5))
def test_an_ngram_models_probabilities_sum_to_1(sentences, order, past):
    model = NGrams.train(sentences, order, vocabulary=6)
    assert chances_after(model, past, [*model.numbers("abcde"), END]).sum() == pytest.approx(1, abs=1e-4)


def test_a_model_of_order_k_forgets_what_came_earlier():
    for order, tells_apart in ((2, False), (3, True)):
        model = NGrams.train([list("axb"), list("cxd")] * 3, order, 6)
        first, second = (chances_after(model, past, model.numbers("b")) for past in ("ax", "cx"))
        assert (first != second) == tells_apart


def test_a_uniform_models_perplexity_is_the_vocabularys_size():
    assert math.exp(-NGrams.train([], 3, 77).log_probability(["abcd"]) / 5) == pytest.approx(77)


def test_an_ngram_model_in_json_gives_its_probabilities():
    chances = {"a": -1, "b": -2, "</s>": -4, "<s> a": -0.5, "a b": -0.25}
    saved = {"vocabulary": 4, "log_probabilities": chances, "backoffs": {"": -8, "<s>": -16, "a": -32}}
    model = NGrams(**upgrade_ngrams(saved))
    assert model.log_probability(["ab"]) == -0.5 - 0.25 - 4
    assert model.log_probability(["bax"]) == pytest.approx((-16 - 2) - 1 + (-32 - 8 - math.log(4)) - 4)


@given(st.sets(st.tuples(st.integers(0, 6), st.integers(0, 6)), max_size=6))
def test_phrase_pairs_are_those_that_no_link_leaves(links):
    spans = [(a, b) for a in range(7) for b in range(a + 1, min(a + 5, 7) + 1)]
    expected = [
        [a + 2, b + 2, c + 2, d + 2]
        for (a, b), (c, d) in product(spans, spans)
        if any(a <= i < b for i, _ in links) and all((a <= i < b) == (c <= j < d) for i, j in links)
    ]
    side, (sources, targets) = Ragged.of([[0] * 2, [0] * 7, [0] * 3]), np.array(list(links), int).reshape(-1, 2).T + 2
    found = np.concatenate(list(consistent_spans(side, side, Links(sources, targets, np.ones(len(links))))), 1)
    assert sorted(found.T.tolist()) == expected


def noun_phrases(count, seed):
    """The adjective follows its noun in the source, and comes before it in the target."""
    rng, french, pairs = np.random.default_rng(seed), list(WORDS), []
    for _ in range(count):
        source, target = [], []
        for opening in ["voici", "près", "près"][: rng.integers(1, 4)]:
            noun, adjectives = french[rng.integers(4)], [french[rng.integers(4, 7)]][: rng.integers(2)]
            source += [opening, "une", noun, *adjectives]
            target += [WORDS[word] for word in (opening, "une", *adjectives, noun)]
        pairs.append((source, target))
    return [list(side) for side in zip(*pairs, strict=True)]


@pytest.fixture(scope="module")
def finder():
    sources, targets = noun_phrases(200, 0)
    return OptionFinder(phrase_table(sources, targets), [NGrams.train(targets, 3)], "fr")


def test_the_search_finds_the_best_of_all_derivations(finder):
    weights = np.array([USUAL_WEIGHTS[name] for name in FEATURES])
    for sentence in (["une", "maison", "rouge"], ["verte", "Zork", "jardin"], ["rouge", "une", "voici"]):
        ((_, options),) = finder.in_batches([sentence])
        lattice, scores = Lattice(options, finder.models, weights), []
        for length in (1, 2, 3):
            for path in permutations(range(1, len(options.starts)), length):
                if sorted(at for row in path for at in range(options.starts[row], options.stops[row])) == [0, 1, 2]:
                    rows = np.array([0, *path])
                    words = options.words[options.targets[rows][options.targets[rows] >= 0]]
                    of_order = lattice._order_features(rows[:-1], rows[1:]).sum(0)
                    fluency = finder.models[0].log_probability([words])
                    scores.append(np.dot([*options.features[rows].sum(0), *of_order, fluency, 0], weights))
        paths = lattice.paths(30)
        assert paths.features[0, 0] @ weights == pytest.approx(max(scores), abs=1e-4)
        assert all(np.isclose(scores, score, atol=1e-4).any() for score in paths.features[0] @ weights)


def best_translations(finder, weights, sentences):
    return [best for (best,) in translations(finder, weights, sentences, THOROUGH, 1)]


@pytest.mark.parametrize("pruning", [THOROUGH, QUICK])
def test_a_translation_and_its_samples_do_not_depend_on_their_neighbours(finder, pruning):
    rng = np.random.default_rng(0)
    sentences = [list(rng.choice([*WORDS, "Zork", "7"], rng.integers(0, 20))) for _ in range(30)]
    alone = [translations(finder, USUAL_WEIGHTS, [sentence], pruning, 4)[0] for sentence in sentences]
    assert translations(finder, USUAL_WEIGHTS, sentences, pruning, 4) == alone


@given(st.lists(st.tuples(*[st.lists(st.sampled_from("abcd"), max_size=30)] * 2), min_size=1, max_size=4))
def test_any_small_corpus_gives_a_system_that_translates(pairs):
    sources, targets = zip(*pairs, strict=True)
    finder = OptionFinder(phrase_table(sources, targets), [NGrams.train(targets, 2)], "fr")
    ((words, score),) = best_translations(finder, USUAL_WEIGHTS, [["a", "Zork", "abcde"]])
    assert "Zork" in words and math.isfinite(score)


def test_an_unknown_form_is_guessed_and_a_name_is_copied(finder):
    sentences = [["voici", "une", word] for word in ("fenetre", "voitures", "Voitures", "xyzzy")]
    found = [words[-1] for words, _ in best_translations(finder, USUAL_WEIGHTS, sentences)]
    assert found == ["window", "car", "Voitures", "xyzzy"]


def test_tuning_learns_what_the_references_prefer(finder):
    """Here they keep unknown forms as they are."""
    sources, references = ([[*sentence, "voitures"] for sentence in side] for side in noun_phrases(300, 1))

    def kept(weights):
        return sum("voitures" in words for words, _ in best_translations(finder, weights, sources[200:]))

    assert kept(USUAL_WEIGHTS) < 30 and kept(tuned(finder, sources[:200], references[:200])) > 70
    assert tuned(finder, sources[:9], references[:9]) == USUAL_WEIGHTS
