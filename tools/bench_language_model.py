"""A language model on Multi30k: its scores by prompt and after LoRA, and its speed beside the peers.

    python tools/bench_language_model.py scores|agreement|translate|lora DATA OUT

DATA has train.en.gz, val.de.gz, test_2016_flickr.fr.gz and so on. Search is greedy. `translate` includes llama.cpp if
llama-server is in PATH.
"""

import argparse
import json
import random
import resource
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
import transformers
from gguf_of import write_gguf
from huggingface_hub import snapshot_download
from tabulate import tabulate

from polymt.convert.from_transformers import named_model
from polymt.convert.vocabulary import their_order
from polymt.core.config.load import config_from_values, to_yaml
from polymt.core.config.schema import Config
from polymt.core.files import write_lines
from polymt.data.batch import BatchPartitioner
from polymt.data.loader.windows import local_feed
from polymt.data.shards.manifest import PreparedData
from polymt.data.text.lines import normalize, read_lines
from polymt.data.text.pieces import EOS
from polymt.inference.backend import numbered
from polymt.inference.compose import first_attempts
from polymt.inference.examples import examples_for
from polymt.inference.options import checked_options
from polymt.inference.search.decoders import ForcedDecoder, Request
from polymt.inference.search.searcher import Searcher
from polymt.pipeline.evaluation.results import saved_scores
from polymt.pipeline.stages.base import StageStart
from polymt.pipeline.stages.train import train_job
from polymt.training.worker import TrainWorker, launch_here

POLYMT = [sys.executable, "-m", "polymt"]
LANGUAGES, TEST = ("en", "de", "fr"), "test_2016_flickr"
PEERS_BATCH, SLOTS, TIMED_STEPS = 32, 16, 6


def files(given, split):
    return {code: str(given.data.resolve() / f"{split}.{code}.gz") for code in LANGUAGES}


def example_files(given):
    """By kind. With only five pairs, every prompt has those."""
    rows = random.Random(1).sample(
        list(zip(*(read_lines(Path(x)) for x in files(given, "train").values()), strict=True)), 5
    )
    for code, lines in zip(LANGUAGES, zip(*rows, strict=True), strict=True):
        write_lines(given.out / f"five.{code}", lines)
    return {"random": {code: str(given.out / f"five.{code}") for code in LANGUAGES}, "similar": files(given, "train")}


def job(given):
    test = {"kind": "evaluate", "lines": given.lines, "directions": ["en-de", "en-fr"], "search": {"beam": 1}}
    with_examples = {
        kind: test | {"search": {"beam": 1, "examples": named}} for kind, named in example_files(given).items()
    }
    train = {"kind": "train", "directions": ["en-de", "en-fr"], "steps": given.steps, "checkpoint_every": given.steps}
    return {
        "run_dir": str(given.out / "run"),
        "data": {"corpora": [{"files": files(given, "train")}], "test": [{"files": files(given, TEST)}]},
        "model": {"init": given.model, "dropout": 0},
        "train": {"lora": {}, "lr": 0.0009, "batch_tokens": 400, "label_smoothing": 0},
        "stages": {"none": test, **with_examples, "tune": train, "lora": test},
    }


def scores(given):
    (given.out / "job.yaml").write_text(to_yaml(job(given)))
    subprocess.run([*POLYMT, "run", given.out / "job.yaml"], check=True)
    keys = ["target", "chrf", "bleu", "off_target"]
    stages = ("none", "random", "similar", "lora")
    rows = [[name, *map(row.get, keys)] for name in stages for row in saved_scores(given.out / "run" / name)]
    print(tabulate(rows, ["prompt", *keys], floatfmt=".1f"))


class Prompts:
    """polymt's own for the test lines, in transformers' ids, so that every system reads the same."""

    def __init__(self, given, examples):
        self.searcher = Searcher(named_model(given.model), "cpu")
        self.searcher.load()
        tokenizer = self.searcher.tokenizer
        self.lines = list(map(normalize, read_lines(Path(files(given, TEST)["en"]))))[: given.lines]
        self.options = checked_options(self.searcher.saved, "de", source="en", beam=1, split=False, examples=examples)
        self.order, special, store = (
            their_order(tokenizer),
            tokenizer.special_tokens("en", "de"),
            examples_for(examples, "en", "de"),
        )
        self.theirs, self.ours, self.limits = {id_: at for at, id_ in enumerate(self.order)}, [], []
        for line, ids in zip(self.lines, tokenizer.encode(self.lines), strict=True):
            pairs = [tuple(tokenizer.encode(pair)) for pair in (store.for_text(line, 5) if store else ())]
            shown = special.pairs(pairs, room=self.searcher.max_length)
            self.ours.append([*special.before_source, *shown, *ids, *special.after_source, *special.decoder_prefix])
            self.limits.append(int(self.searcher.limits(np.array([len(ids)]), "en", "de")[0]))
        self.ids = [[self.theirs[id_] for id_ in prompt] for prompt in self.ours]
        self.stops = [self.theirs[id_] for id_ in (EOS, *tokenizer.never_generated) if id_ in self.theirs]

    def by_polymt(self):
        return [one.best.strip() for one in first_attempts(self.searcher).translate(numbered(self.lines), self.options)]

    def by_transformers(self, model, tokenizer):
        """In batches of similar length."""
        order, found = sorted(range(len(self.ids)), key=lambda row: len(self.ids[row])), {}
        for rows in (order[at : at + PEERS_BATCH] for at in range(0, len(order), PEERS_BATCH)):
            batch = tokenizer.pad(
                {"input_ids": [self.ids[row] for row in rows]}, padding_side="left", return_tensors="pt"
            )
            width, limits = batch.input_ids.shape[1], torch.tensor([self.limits[row] for row in rows])
            at_limit = [lambda ids, scores, width=width, limits=limits, **_: ids.shape[1] - width >= limits]
            output = model.generate(
                **batch,
                do_sample=False,
                min_new_tokens=1,
                max_new_tokens=int(limits.max()),
                eos_token_id=self.stops,
                stopping_criteria=transformers.StoppingCriteriaList(at_limit),
            )
            found.update(zip(rows, tokenizer.batch_decode(output[:, width:], skip_special_tokens=True), strict=True))
        return [found[row].partition("\n")[0].strip() for row in range(len(order))]

    def by_llama_cpp(self, address):
        def complete(ids, limit):
            body = {"prompt": ids, "n_predict": limit, "temperature": 0, "stop": ["\n"], "cache_prompt": True}
            request = urllib.request.Request(
                f"{address}/completion", json.dumps(body).encode(), {"Content-Type": "application/json"}
            )
            return json.load(urllib.request.urlopen(request))["content"].strip()

        with ThreadPoolExecutor(SLOTS) as threads:
            return list(threads.map(complete, self.ids, self.limits))


def theirs(given):
    model = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(given.model)


@torch.inference_mode()
def agreement(given):
    prompts, (model, tokenizer), gap = Prompts(given, {}), theirs(given), 0.0
    for ours, ids in list(zip(prompts.ours, prompts.ids, strict=True))[:10]:
        logits = ForcedDecoder(prompts.searcher.model, Request.of_one(ours[:-5], ours[-5:-4], 5)).logits(
            [*ours[-4:], EOS]
        )
        gap = max(gap, float((logits[:, prompts.order] - model(torch.tensor([ids])).logits[0, -5:]).abs().max()))
    same = sum(a == b for a, b in zip(prompts.by_polymt(), prompts.by_transformers(model, tokenizer), strict=True))
    print(f"The logits differ by at most {gap:.1e}, and {same} of {given.lines} translations are the same.")


def _llama_server(given):
    folder = Path(
        given.model
        if Path(given.model).exists()
        else snapshot_download(given.model, allow_patterns=["*.json", "*.safetensors"])
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--port {port} --threads {torch.get_num_threads()} --parallel {SLOTS} --ctx-size {1024 * SLOTS}"
    command = ["llama-server", "--model", write_gguf(folder, given.out / "model.gguf"), *options.split()]
    server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while server.poll() is None:
        with suppress(OSError):
            urllib.request.urlopen(f"http://127.0.0.1:{port}/health")
            break
        time.sleep(0.2)
    return server, f"http://127.0.0.1:{port}"


def translate(given):
    server, address = _llama_server(given) if shutil.which("llama-server") else (None, None)
    try:
        for kind in given.prompts:
            prompts = Prompts(given, example_files(given)[kind])
            systems = {"polymt": prompts.by_polymt, "transformers": partial(prompts.by_transformers, *theirs(given))}
            systems |= {"llama.cpp": partial(prompts.by_llama_cpp, address)} if server else {}
            results = {}
            for name, system in systems.items():
                began = time.perf_counter()
                results[name] = system(), time.perf_counter() - began
                (ours, our_seconds), (made, seconds) = results["polymt"], results[name]
                same = sum(a == b for a, b in zip(ours, made, strict=True))
                print(
                    f"{kind}, {name}: {seconds:.0f} s, {seconds / our_seconds:.2f} times polymt's; {same} lines agree",
                    flush=True,
                )
    finally:
        if server:
            server.terminate()


def _timed(step):
    """Seconds, after one step that is not counted; and the process's peak memory in MiB."""
    step(1)
    began = time.perf_counter()
    for number in range(2, 2 + TIMED_STEPS):
        step(number)
    return time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def _lora_by_polymt(of_stage):
    with launch_here(of_stage, "cpu") as workers:
        return _timed(lambda number: workers.start(TrainWorker.train, range(number, number + 1)).wait())


def _lora_by_peft(given, of_stage):
    """On the same examples. Each step is sorted by length and halved, to pad little, and only targets get logits."""
    import peft

    model, tokenizer = theirs(given)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 0.0009, fused=True)
    their_ids = {id_: at for at, id_ in enumerate(their_order(of_stage.init.tokenizer))}
    feed = local_feed(of_stage.plan, BatchPartitioner(), 0, 0)

    def step(_):
        (batch,) = next(feed).micro_batches
        whole = batch.prompted()
        pairs = sorted(
            zip(whole.decoder_input.tolist(), whole.labels.tolist(), strict=True), key=lambda pair: len(pair[0])
        )
        for some in (pairs[: len(pairs) // 2], pairs[len(pairs) // 2 :]):
            inputs = tokenizer.pad(
                {"input_ids": [[their_ids[id_] for id_ in ids] for ids, _ in some]}, return_tensors="pt"
            )
            labels = [torch.tensor([their_ids.get(id_, -100) for id_ in of_pair]) for _, of_pair in some]
            labels = torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=-100)
            hidden = model.base_model.model.model(**inputs, use_cache=False).last_hidden_state[labels >= 0]
            loss = torch.nn.functional.cross_entropy(model.lm_head(hidden), labels[labels >= 0], reduction="sum")
            (loss / batch.target_tokens.sum()).backward()
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return _timed(step)


def lora(given):
    (given.out / "job.yaml").write_text(to_yaml(values := job(given)))
    subprocess.run([*POLYMT, "run", given.out / "job.yaml", "--only", "data"], check=True)
    config, data = config_from_values(values).check(Config), PreparedData.load(given.out / "run" / "data")
    of_stage = train_job(
        "tune", config.stages["tune"], StageStart(config, data, data.corpora, named_model(given.model))
    )
    rows = []
    for name, work in (
        ("polymt", partial(_lora_by_polymt, of_stage)),
        ("PEFT", partial(_lora_by_peft, given, of_stage)),
    ):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            rows.append([name, *process.submit(work).result()])
    print(
        tabulate(
            [[*row, row[1] / rows[0][1]] for row in rows], ["", "seconds", "MiB", "to polymt's time"], floatfmt=".2f"
        )
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = {part.__name__: part for part in (scores, agreement, translate, lora)}
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=lambda name: Path(name).resolve())
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lines", type=int, default=200)
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--prompts", nargs="+", choices=["random", "similar"], default=["random", "similar"])
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    parts[arguments.part](arguments)
