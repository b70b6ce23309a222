"""Every compiled region, through Inductor's CUDA backend without a GPU."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

from tests.support import ROOT, slow

pytestmark = [
    slow,
    pytest.mark.skipif(not shutil.which("c++"), reason="the fake GPU needs a C++ compiler"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU, for `make gpu-check`"),
]
MOST_BYTES = 0.75 * 277.1e9  # of what tools/count_traffic.py finds for the release d789326, outside its matmuls


def findings(what, capability):
    command = [sys.executable, "-m", "tests.gpu.inductor_findings", what, str(capability)]
    return json.loads(subprocess.check_output(command, cwd=ROOT))


@pytest.mark.parametrize("capability", [80, 90])
def test_training_compiles_once_for_all_sizes_moves_few_bytes_and_is_checked_within_the_plan(capability):
    found = findings("of_training", capability)
    assert found["compilations"] == 8, "four kinds of branch, forward and backward"
    assert found["recompilations"] == found["compiled_by_check"] == 0
    assert found["bytes"] < MOST_BYTES and found["kernels"] < 1350
    assert found["check_passes"] and found["check_bytes"] < found["planned_bytes"]


@pytest.mark.parametrize("capability", [80, 90])
def test_the_other_regions_compile_once_and_wholly_for_the_gpu(capability):
    found = findings("of_other_regions", capability)
    assert found["recompilations"] == found["on_the_host"] == 0
    assert found["of_consistency"] == found["of_search"] == 1 and found["kernels_in_search"] < 85


def test_planted_faults_are_found():
    found = findings("with_faults", 90)
    assert found["recompilations"] > 0 and found["bytes"] > MOST_BYTES
