"""Cached, batched search against the training path, which sees whole sequences."""

from collections import Counter
from itertools import chain, product

import pytest
import torch

from polymt.config.schema import Search
from polymt.corpus.ragged import Ragged
from polymt.decode.search import Rules, _best_of_each_row, beam_search, single_path
from polymt.decode.stepper import ContrastiveStepper, Stepper
from polymt.text.pieces import EOS, PAD
from tests.model.test_transformer import random_batch, random_model, transformers_twin
from tools.peer import padded

TAG, WORDS = 4, [10, 11, 12]
BANNED = [id_ for id_ in range(50) if id_ not in (EOS, *WORDS)]


@pytest.fixture(autouse=True, params=["slots", "padded"])
def _each_cache_without_gradients(request, monkeypatch):
    if request.param == "padded":  # as on a GPU, or without a compiler
        monkeypatch.setattr("polymt.decode.caches.kernel", lambda: None)
    with torch.no_grad():
        yield


def stepper(model, sources):
    return Stepper(model, sources, [[EOS, TAG]] * len(sources))


def rules(limits, banned=BANNED):
    return Rules(torch.tensor(banned), torch.tensor(limits))


def log_probabilities(twin, source, tokens):
    return (
        twin(torch.tensor([source]), decoder_input_ids=torch.tensor([[EOS, TAG, *tokens]])).logits[0, 1:].log_softmax(1)
    )


@pytest.mark.parametrize("norm", ["pre", "post"])
def test_greedy_search_equals_transformers_generate(norm):
    model, sources = random_model(norm), random_batch([(n, 1) for n in (3, 20, 7, 41, 9)]).source
    limits, source = [40, 5, 18, 33, 1], padded(sources, PAD)
    found = single_path(stepper(model, sources), rules(limits, [0, 1, 3]), Search(beam=1), torch.Generator())
    opening = torch.tensor([[EOS, TAG]] * 5)
    expected = transformers_twin(model).generate(
        source,
        attention_mask=source != PAD,
        decoder_input_ids=opening,
        decoder_start_token_id=EOS,
        suppress_tokens=[0, 1, 3],
        min_new_tokens=1,
        max_new_tokens=42,
    )
    for hypothesis, row, limit in zip(found, expected[:, 2:].tolist(), limits, strict=True):
        whole = row[: row.index(EOS)]
        assert (hypothesis.tokens, hypothesis.cut_off) == (whole[:limit], len(whole) > limit)


@pytest.mark.parametrize("length_penalty", [0, 1, 2])
def test_a_beam_wide_enough_finds_the_best_of_all_sequences(length_penalty):
    model, sources, limits = random_model(), random_batch([(4, 1), (17, 1), (9, 1)]).source, [3, 2, 3]
    twin = transformers_twin(model)

    def score(source, tokens):
        total = log_probabilities(twin, source, tokens)[range(len(tokens) + 1), [*tokens, EOS]].sum()
        return total / (len(tokens) + 1) ** length_penalty

    found = beam_search(stepper(model, sources), rules(limits), Search(beam=120, length_penalty=length_penalty))
    for hypotheses, source, limit in zip(found, sources.tolist(), limits, strict=True):
        every = [list(tokens) for length in range(1, limit + 1) for tokens in product(WORDS, repeat=length)]
        best = sorted(((float(score(source, tokens)), tokens) for tokens in every), reverse=True)[:5]
        assert [hypothesis.tokens for hypothesis in hypotheses[:5]] == [tokens for _, tokens in best]
        assert [hypothesis.score for hypothesis in hypotheses[:5]] == pytest.approx([s for s, _ in best], abs=1e-3)


def test_a_sentences_beam_does_not_depend_on_its_batch():
    model, sources = random_model(), random_batch([(n, 1) for n in (3, 20, 7, 41)]).source
    limits = [30, 6, 19, 12]
    together = beam_search(stepper(model, sources), rules(limits), Search(beam=3))
    alone = [
        beam_search(stepper(model, sources.slice(n, n + 1)), rules([limits[n]]), Search(beam=3))[0] for n in range(4)
    ]
    assert [[h.tokens for h in own] for own in together] == [[h.tokens for h in own] for own in alone]


@pytest.mark.parametrize("size", [None, 2, 3])
def test_the_guard_against_repetition_holds_in_every_search(size):
    model, sources = random_model(), random_batch([(n, 1) for n in (3, 20, 7, 41)]).source
    limits, search = rules([40] * 4, [0, 1, 2, 3]), Search(beam=3, no_repeat_ngram=size)
    greedy = single_path(stepper(model, sources), limits, search, torch.Generator())
    beams = beam_search(stepper(model, sources), rules([40] * 4, [0, 1, 3]), search)
    width = size or 3
    ngrams = [
        [tuple(h.tokens[at : at + width]) for at in range(len(h.tokens) - width + 1)] for h in chain(greedy, *beams)
    ]
    assert any(len(set(own)) < len(own) for own in ngrams) == (size is None)


@pytest.mark.parametrize("options", [{}, {"temperature": 3}, {"top_k": 2}, {"top_p": 0.5}])
def test_sampling_follows_its_distribution(options):
    model, source, search = random_model(), [TAG, 20, 21, EOS], Search(sample=True, **options)
    banned = [0, 1, 3, TAG]
    drawn = single_path(
        stepper(model, Ragged.of([source] * 6000)), rules([1] * 6000, banned), search, torch.manual_seed(0)
    )
    scores = log_probabilities(transformers_twin(model), source, [])[0].index_fill(
        0, torch.tensor([EOS, *banned]), -torch.inf
    )
    expected, ids = (scores / search.temperature).softmax(0).sort(descending=True)
    kept = search.top_k or int((expected.cumsum(0) < search.top_p).sum()) + 1
    counts = Counter(hypothesis.tokens[0] for hypothesis in drawn)
    assert set(counts) <= set(ids[:kept].tolist())
    shares = [counts[id_] / 6000 for id_ in ids[:kept].tolist()]
    assert shares == pytest.approx((expected[:kept] / expected[:kept].sum()).tolist(), abs=0.025)


def test_the_blocked_top_k_equals_torchs():
    scores = torch.randn(200, 3001, generator=torch.manual_seed(0))
    torch.testing.assert_close(tuple(_best_of_each_row(scores, 4)), tuple(scores.topk(4)))


def test_contrast_subtracts_the_other_languages_probabilities():
    model, source, other = random_model(), [TAG, 20, 21, EOS], [7, 30, EOS]
    twin = transformers_twin(model)
    contrasted = ContrastiveStepper(stepper(model, Ragged.of([source])), [stepper(model, Ragged.of([other]))], 0.1)
    (hypotheses,) = beam_search(contrasted, rules([4]), Search(beam=3, length_penalty=0))
    for each in hypotheses:
        places = range(len(each.tokens) + 1), [*each.tokens, EOS]
        wanted, rival = (log_probabilities(twin, own, each.tokens)[places].exp() for own in (source, other))
        assert each.score == pytest.approx((wanted - 0.1 * rival).log().sum().item(), abs=1e-3)
