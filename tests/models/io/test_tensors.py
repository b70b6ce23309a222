import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from polymt.core.errors import Damaged
from polymt.models.io.tensors import TensorReader, write_tensors
from polymt.training.engines.plain import even_shard

SIZES = st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=3), min_size=1, max_size=5)


def written_by(ranks, tensors, folder):
    shares = [even_shard(tensors, rank, ranks) for rank in range(ranks)]
    return {
        name: file for n, share in enumerate(shares) for name, file in write_tensors(folder / f"{n}", share).items()
    }


@given(SIZES, st.integers(1, 12), st.data())
def test_slices_by_any_number_of_ranks_read_as_the_whole_or_any_part(sizes, ranks, data):
    tensors = {f"weight{n}": torch.randn(size) for n, size in enumerate(sizes)}
    with tempfile.TemporaryDirectory() as folder:
        read = TensorReader(Path(folder), written_by(ranks, tensors, Path(folder)))
        assert sorted(name for names in read.names_by_file().values() for name in names) == sorted(tensors)
        for name, tensor in tensors.items():
            start = data.draw(st.integers(0, tensor.numel() - 1))
            stop = data.draw(st.integers(start + 1, tensor.numel()))
            assert torch.equal(read(name), tensor)
            assert torch.equal(read.entries(name, start, stop), tensor.flatten()[start:stop])


@pytest.mark.parametrize("lost", "012")
def test_a_missing_slice_is_an_error(lost, tmp_path):
    files = written_by(3, {"weight": torch.ones(3, 4)}, tmp_path)
    del files[lost]
    with pytest.raises(Damaged, match="lacks a part of weight"):
        TensorReader(tmp_path, files)("weight")
