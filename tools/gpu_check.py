"""Whether polymt is right and fast on this GPU, as one table. It needs no network, and ends within 8 minutes.

    python tools/gpu_check.py [--rehearse] [--keep FOLDER]

The checks run side by side, and then the benchmarks one by one, each in a process of its own. One whose libraries are
not installed is skipped, and one that runs out of time is ended. --rehearse runs it all on the CPU, in miniature.
"""

import argparse
import json
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean, median
from unittest import mock

import bench_train
import psutil
import torch
from turns import seconds_in_turns

import polymt
from polymt.core.config.load import config_from_values
from polymt.core.config.model import ModelSpec
from polymt.core.config.schema import Config
from polymt.core.console import print_table
from polymt.core.devices import upload
from polymt.core.files import write_lines
from polymt.core.ragged import Ragged
from polymt.data.shards.manifest import PreparedData
from polymt.data.text.lines import read_lines
from polymt.inference.server.scheduler import ContinuousSearcher
from polymt.inference.server.service import Question, Service
from polymt.models.batch import pack_sources
from polymt.models.config import ModelConfig
from polymt.models.io.find import find_model
from polymt.models.kernels.attention import LONG_ON_GPU
from polymt.models.kernels.options import GraphRecorder, KernelOptions, has_varlen, require_close
from polymt.models.layers.attention import AttentionPlan
from polymt.pipeline.demo import run_demo, write_demo_corpus
from polymt.pipeline.evaluation.results import saved_scores
from polymt.pipeline.stages.base import StageStart
from polymt.pipeline.stages.train import train_job
from polymt.training.logging.metrics import MetricsLog, read_metrics
from polymt.training.loop import train
from polymt.training.worker import launch_here

SECONDS_IN_ALL, SECONDS_FOR_CHECKS, SECONDS_TO_REHEARSE = 465, 210, 3600
SENTENCE_CHARACTERS = 110
LAYOUTS = {f"ZeRO-{zero}": {"zero": zero} for zero in range(4)} | {"a pipeline": {"pipeline_stages": 2}}
SMALL = {"encoder_layers": 2, "decoder_layers": 2, "width": 64, "feed_forward": 128, "heads": 2, "dropout": 0}

Row = tuple[str, str, str, bool]  # what was measured, its value, what it must reach, and whether it does


@dataclass(frozen=True)
class Setting:
    folder: Path
    device: str

    @property
    def rehearses(self) -> bool:
        return self.device == "cpu"

    def sentences_job(self) -> dict[str, object]:
        corpus = {"files": {"en": "sentences.en", "de": "sentences.de"}, "clean": False}
        return {
            "run_dir": str(self.folder / "sentences"),
            "data": {"root": str(self.folder), "corpora": [corpus], "tokenizer": {"vocab_size": 8000}},
            "model": SMALL if self.rehearses else {"preset": "base"},
            "train": {"batch_tokens": 512 if self.rehearses else 16384, "lr": 0.001},
            "cluster": {"device": self.device},
            "stages": {"main": {"kind": "train", "steps": 30 if self.rehearses else 600}},
        }


def kernels(setting: Setting) -> list[Row]:
    from tests.models.kernels.test_triton import check_all

    check_all(setting.device, torch.float16 if setting.rehearses else torch.bfloat16)  # the interpreter has no bf16
    return [("Triton's kernels against torch", "equal", "equal", True)]


def attention(setting: Setting) -> list[Row]:
    """polymt chooses between its own kernel and flash attention by length. This shows whether it chooses well."""
    return [_attention_row(length, setting) for length in (LONG_ON_GPU // 2, LONG_ON_GPU - 32, 2 * LONG_ON_GPU)]


def _attention_row(length: int, setting: Setting) -> Row:
    device, shape = torch.device(setting.device), ModelConfig.of(ModelSpec(preset="large"), 8)
    sources = Ragged.of([[5] * length] * (1 if setting.rehearses else 32768 // length))
    packed, other = pack_sources(sources), KernelOptions(varlen=has_varlen(device, torch.bfloat16, shape.head_width))
    qkv = torch.randn(len(packed.source.ids), 3, shape.heads, shape.head_width, device=device).bfloat16()

    def gradient(kernel_options: KernelOptions) -> torch.Tensor:
        on_device = replace(packed, on_device=upload(packed.on_host, device))
        own = AttentionPlan(on_device, shape, kernel_options).for_encoder.self_attention
        for _ in range(10):
            output = own.attend(qkv.requires_grad_())[: len(sources.tokens)]
            (found,) = torch.autograd.grad(output, qkv, output.detach())
        found[0].cpu()  # waits for the GPU
        return found

    both = {"own": partial(gradient, KernelOptions(kernels=True)), "torch": partial(gradient, other)}
    require_close(both["own"](), both["torch"](), torch.bfloat16, "the gradient")
    seconds = {name: min(each) for name, each in seconds_in_turns(both, 3).items()}
    share = min(seconds.values()) / seconds["torch" if other.varlen and length > LONG_ON_GPU else "own"]
    return f"attention over {length:,} tokens: the chosen kernel", f"{share:.0%} of the faster", "80%", share >= 0.8


def default_run(setting: Setting) -> list[Row]:
    began, shorter = time.monotonic(), ["stages.before=null", "stages.after.lines=20"] * setting.rehearses
    run_demo(setting.folder / "demo", [f"cluster.device={setting.device}", *shorter])
    chrf = fmean(row["chrf"] for row in saved_scores(setting.folder / "demo/after") if row["method"] == "direct")
    return [("the demo, with the defaults", f"{chrf:.1f} chrF++ in {time.monotonic() - began:.0f} s", "97", chrf >= 97)]


def model_to_search_with(setting: Setting) -> list[Row]:
    polymt.run(setting.sentences_job())
    return []


def layout(name: str | None, setting: Setting) -> list[Row]:
    """Twenty steps, for `layout_rows` to compare. Without a name, in one process."""
    values = setting.sentences_job() | {"model": SMALL, "train": {"batch_tokens": 2000, "micro_batch_tokens": 500}}
    values |= {"stages": {"main": {"kind": "train", "steps": 20, "log_every": 1}}}
    config = config_from_values(values | {"cluster": {"workers": 2} | LAYOUTS.get(name, {})}).check(Config)
    data, folder = PreparedData.load(config.run_dir / "data"), setting.folder / str(name)
    job = train_job("main", config.train_stages["main"], StageStart(config, data, data.corpora))
    folder.mkdir()
    if name is None:
        train(job, folder, partial(launch_here, device=setting.device), MetricsLog(folder))
        return []
    from polymt.distributed.ray.node import local_cluster

    with local_cluster(cpus=2, gpus=int(not setting.rehearses)):
        from polymt.distributed.ray.actors import Slot
        from polymt.distributed.ray.train import launch_on_ray

        slot = Slot(threads=1, gpus=0 if setting.rehearses else 0.5)
        train(job, folder, partial(launch_on_ray, cluster=config.cluster, slot=slot), MetricsLog(folder))
    return []


def layout_row(name: str, setting: Setting) -> Row:
    pairs = list(zip(read_metrics(setting.folder / name), read_metrics(setting.folder / "None"), strict=True))
    gap = max(abs(found[key] / expected[key] - 1) for found, expected in pairs for key in ("loss", "grad_norm"))
    return f"two ranks under {name}: loss and gradient norm", f"{gap:.1e} from one process", "1e-02", gap <= 1e-2


def training(title: str, arguments: str, utilisation: float, lead: float, setting: Setting) -> list[Row]:
    smaller = "--preset tiny --vocabulary 8003 --rounds 1 --steps 1 --buckets 2" * setting.rehearses
    overrides = ["train.lr=0.0001", f"train.batch_tokens={512 if setting.rehearses else 32768}"]
    speeds = bench_train.measure(
        [*overrides, "--generated", "--device", setting.device, *f"{arguments} {smaller}".split()]
    )
    own, ratio = speeds["polymt"], speeds["polymt"].tokens_per_second / speeds["transformers"].tokens_per_second
    used = f"{own.utilisation:.0%}" if own.utilisation else "unknown"
    return [
        (
            f"{title}: utilisation",
            f"{used}, {own.tokens_per_second:,.0f} tokens/s",
            f"{utilisation:.0%}",
            (own.utilisation or 0) >= utilisation,
        ),
        (f"{title}: against transformers", f"{ratio:.2f} times", f"{lead:g}", ratio >= lead),
    ]


def search(setting: Setting) -> list[Row]:
    from bench_decode import Peers, fastest

    run, lines = setting.folder / "sentences", list(read_lines(setting.folder / "sentences.de"))
    lines = (lines * 4)[: 20 if setting.rehearses else 10_000]
    own = partial(polymt.Translator.load(run, device=setting.device).translate, to="en", source="de", split=False)
    peers = Peers(run, "de", "en", setting.folder, setting.device)
    contests = {
        "beam 4 in bulk": (len(lines), partial(own, lines), fastest(peers.ctranslate2, lines, 4, (256, 1024))),
        "one sentence at a time": (
            20,
            lambda: [own([line]) for line in lines[:20]],
            lambda: [peers.ctranslate2([line], 4, 1) for line in lines[:20]],
        ),
    }
    rows = []
    for title, (count, ours, theirs) in contests.items():
        ours(), theirs()
        seconds = {name: median(each) for name, each in seconds_in_turns({"ours": ours, "theirs": theirs}, 3).items()}
        ratio = seconds["theirs"] / seconds["ours"]
        rows.append(
            (
                f"{title}: against CTranslate2",
                f"{ratio:.2f} times, {count / seconds['ours']:,.0f} lines/s",
                "1",
                ratio >= 1,
            )
        )
    return rows


def server(setting: Setting) -> list[Row]:
    """Without HTTP, which the GPU has no part in."""
    lines = list(read_lines(setting.folder / "sentences.de"))[: 20 if setting.rehearses else 500]
    texts = [" ".join(line.split()[: 1 + number % 25]) for number, line in enumerate(lines)]
    with closing(ContinuousSearcher(find_model(setting.folder / "sentences"), setting.device)) as searcher:
        service = Service(searcher, {"beam": 4})
        with (
            mock.patch.object(
                GraphRecorder, "run_and_record", autospec=True, side_effect=GraphRecorder.run_and_record
            ) as records,
            ThreadPoolExecutor(32) as clients,
        ):
            list(clients.map(lambda text: service.answer(Question([text], "de", "en"), threading.Event()), texts))
    return [(f"graphs that {len(texts)} requests record", str(records.call_count), "0", not records.call_count)]


@dataclass(frozen=True)
class Job:
    work: Callable[[Setting], list[Row]]
    needs: tuple[str, ...] = ()


CHECKS = {
    "kernels": Job(kernels, ("triton", "pytest")),
    "the demo": Job(default_run),
    "a model to search with": Job(model_to_search_with),
    "one process": Job(partial(layout, None)),
    **{name: Job(partial(layout, name), ("ray", "deepspeed")) for name in LAYOUTS},
}
BASE = f"--preset base --vocabulary 32000 --characters {SENTENCE_CHARACTERS} --buckets 2 4 --rounds 3 --steps 10"
LARGE = "--preset large --vocabulary 250027 --buckets 8 --rounds 3 --steps 4"
BENCHMARKS = {
    "search": Job(search, ("ctranslate2", "transformers")),
    "the server": Job(server),
    "training base": Job(partial(training, "base on sentences", BASE, 0.25, 2), ("transformers",)),
    "training large": Job(partial(training, "large on documents, 250,027 pieces", LARGE, 0.4, 1.5), ("transformers",)),
    "attention": Job(attention, ("triton",)),
}


class Running:
    def __init__(self, name: str, setting: Setting) -> None:
        self._name, self._setting, self._log = name, setting, setting.folder / f"{name}.log"
        self._missing = [package for package in (CHECKS | BENCHMARKS)[name].needs if not find_spec(package)]
        environment = os.environ | ({"TRITON_INTERPRET": "1"} if setting.rehearses else {})
        command = [
            sys.executable,
            __file__,
            "--job",
            name,
            "--keep",
            setting.folder,
            *["--rehearse"] * setting.rehearses,
        ]
        with self._log.open("w") as log:
            self._process = None if self._missing else psutil.Popen(command, stdout=log, stderr=log, env=environment)

    def rows(self, deadline: float) -> list[list[str]]:
        if self._process is None:
            return [[self._name, f"needs {' and '.join(self._missing)}", "", "skipped"]]
        try:
            failed = self._process.wait(max(deadline - time.monotonic(), 0.1))
        except psutil.TimeoutExpired:
            for process in [*self._process.children(recursive=True), self._process]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            return [[self._name, "ran out of time", "", "FAILED"]]
        lines = self._log.read_text(errors="replace").splitlines() or [f"exit status {failed}"]
        if failed:
            return [[self._name, lines[-1][:100], "", "FAILED"]]
        rows = json.loads(self._log.with_suffix(".json").read_text())
        if self._name in LAYOUTS and len(read_metrics(self._setting.folder / "None")) == 20:
            rows.append(layout_row(self._name, self._setting))
        rows += [(self._name, line[:140], "no fast path fails", False) for line in lines if "goes on without" in line]
        missed = "not judged" if self._setting.rehearses and self._name in BENCHMARKS else "MISSED"
        return [[*texts, "ok" if is_met else missed] for *texts, is_met in rows]


def run_all(setting: Setting) -> list[list[str]]:
    began = time.monotonic()
    write_demo_corpus(setting.folder / "text")
    sides = bench_train.joined([setting.folder / f"text/en-de.{code}" for code in ("en", "de")], SENTENCE_CHARACTERS)
    for code, lines in zip(("en", "de"), sides, strict=True):
        write_lines(setting.folder / f"sentences.{code}", lines)
    polymt.run(setting.sentences_job(), only="data")
    for_checks, in_all = [SECONDS_TO_REHEARSE] * 2 if setting.rehearses else (SECONDS_FOR_CHECKS, SECONDS_IN_ALL)
    rows = [row for each in [Running(name, setting) for name in CHECKS] for row in each.rows(began + for_checks)]
    return rows + [row for name in BENCHMARKS for row in Running(name, setting).rows(began + in_all)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--keep", type=Path, help="a new folder for the runs and each process's log")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not (options.rehearse or torch.cuda.is_available()):
        sys.exit("torch finds no GPU here")

    with nullcontext(options.keep) if options.keep else tempfile.TemporaryDirectory() as folder:
        setting = Setting(Path(folder).resolve(), "cpu" if options.rehearse else "cuda")
        if options.job:
            rows = (CHECKS | BENCHMARKS)[options.job].work(setting)
            (setting.folder / f"{options.job}.json").write_text(json.dumps([(*row[:3], bool(row[3])) for row in rows]))
            return
        rows = run_all(setting)
    title = "A rehearsal on the CPU" if options.rehearse else torch.cuda.get_device_name()
    print_table(f"{title}. The speeds to reach are an H100's.", ["", "found", "must reach", ""], rows, text_columns=4)
    sys.exit(any(row[3] in ("FAILED", "MISSED") for row in rows))


if __name__ == "__main__":
    main()
