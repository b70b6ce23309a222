"""Search on a GPU that is old or short of memory, here on a CPU."""

from types import SimpleNamespace

import pytest
import torch

import polymt as api
from polymt.core.devices import pick_dtype
from polymt.inference.search import searcher
from polymt.models.io.find import find_model
from polymt.models.io.saved import SavedModel
from polymt.models.kernels import options as kernel_options
from polymt.models.transformer.kv_cache import TransformerDecoder
from tests.training.test_fast_paths import Operators

CUDA, LINES = torch.device("cuda"), [f"in {days} days" for days in range(2, 42)]


def test_without_bf16_t5_gets_float32(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    assert [pick_dtype("auto", CUDA, is_t5) for is_t5 in (False, True)] == [torch.float16, torch.float32]


def test_a_model_that_overflows_fp16_is_searched_again_in_float32(trained_run, monkeypatch, capsys):
    expected, weights = api.Translator.load(trained_run).translate(LINES[:3], "de"), find_model(trained_run).weights
    # The scores of attention stay as they are, since the keys grow as the queries shrink.
    factors = {"decoder_0.cross_q.": 2.0**-20, "decoder_0.cross_kv.": torch.tensor([2.0**20] * 64 + [1] * 64)}

    def rescaled(name):
        factor = next((factor for start, factor in factors.items() if name.startswith(start)), 1)
        return (weights(name).t() * factor).t()

    rescaled.verify = weights.verify
    monkeypatch.setattr(SavedModel, "weights", staticmethod(rescaled))
    monkeypatch.setattr(searcher, "pick_dtype", lambda *_: torch.float16)
    assert api.Translator.load(trained_run).translate(LINES[:3], "de") == expected
    assert capsys.readouterr().err.count("overflows in fp16") == 1


def test_no_matrix_reaches_the_device_in_float32(trained_run):
    with Operators() as operators:
        model = find_model(trained_run).load(torch.device("meta"), torch.bfloat16)
    sent = [given[0] for name, given in operators.calls if name == "_to_copy" and given[0].dim() == 2]
    matrices = [weight for name, weight in model.weights().items() if weight.dim() == 2 and "positions" not in name]
    assert all(weight.is_meta and weight.dtype == torch.bfloat16 for weight in matrices)
    assert not any(x.is_meta for x in sent), "or it would be cast there"
    assert model.head.weight_copy.untyped_storage() is model.embedding.weight.untyped_storage()


def test_search_that_runs_out_of_memory_goes_on_in_smaller_batches(trained_run, monkeypatch, capsys):
    translator, read, most = api.Translator.load(trained_run), TransformerDecoder.read, 12
    expected = translator.translate(LINES, "de")

    def read_on_a_small_device(self, sources, prefixes):
        torch.empty(1 << 50 if len(sources) > most else 0)
        read(self, sources, prefixes)

    monkeypatch.setattr(TransformerDecoder, "read", read_on_a_small_device)
    assert translator.translate(LINES, "de") == expected and "half the size" in capsys.readouterr().err
    most = 0
    with pytest.raises(api.PolymtError, match="search ran out of memory"):
        translator.translate(LINES, "de")


@pytest.mark.parametrize(
    ("name", "major", "architecture", "is_covered"),
    [
        ("V100", 7, "", False),
        ("B200", 10, "", True),
        ("MI300X", 9, "gfx942:xnack-", True),
        ("RX 7900", 11, "gfx1100", False),
    ],
)
def test_a_gpu_that_the_kernels_do_not_cover_is_named(name, major, architecture, is_covered, monkeypatch, capsys):
    properties = SimpleNamespace(name=name, major=major, gcnArchName=architecture)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.version, "hip", architecture and "7.0")
    assert kernel_options._kernels_cover.__wrapped__(CUDA) == is_covered
    assert (name in capsys.readouterr().err) != is_covered
