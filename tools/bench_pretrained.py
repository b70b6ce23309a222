"""A pretrained model beside transformers: agreement, decoding speed and fine-tuning speed, in float32 on one thread.

    python tools/bench_pretrained.py MODEL...                                  only the largest difference in a logit
    python tools/bench_pretrained.py google-t5/t5-small --text ENGLISH GERMAN  the rest too, for a model with prompts

The peers get length-sorted batches of their fastest size. In fine-tuning, PEFT adapts the same matrices as polymt, at
the same rank, and dropout is off in both, since T5 has it in more places.
"""

import argparse
import tempfile
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median

import numpy as np
import peft
import torch
import transformers
from bench_decode import fastest, report
from peer import Peer
from turns import seconds_in_turns, speed_ratio

import polymt
from polymt.convert.agreement import check_transformers
from polymt.convert.from_transformers import named_model
from polymt.core.config.load import load_config
from polymt.core.config.schema import Cluster
from polymt.core.files import CONFIG, INITIAL_MODEL
from polymt.data.loader.windows import local_feed
from polymt.data.shards.manifest import PreparedData
from polymt.data.text.lines import read_lines
from polymt.models.io.saved import SavedModel
from polymt.pipeline.stages.base import StageStart
from polymt.pipeline.stages.train import train_job
from polymt.training.planning import partitioner_for
from polymt.training.worker import TrainWorker, launch_here

CLASSES = {"encoder-decoder": "Seq2SeqLM", "encoder-only": "MaskedLM", "decoder-only": "CausalLM"}
PROMPT = "translate English to German: "


def theirs(name: str):
    kind = getattr(transformers, f"AutoModelFor{CLASSES[named_model(name).config.kind]}")
    return kind.from_pretrained(name, dtype=torch.float32).eval(), transformers.AutoTokenizer.from_pretrained(name)


def compare_decoding(name: str, lines: list[str], rounds: int) -> None:
    (model, tokenizer), translator = theirs(name), polymt.Translator.load(named_model(name).folder, device="cpu")

    def generate(lines: list[str], beam: int, size: int) -> list[str]:
        order, output = np.argsort([len(tokenizer(line).input_ids) for line in lines]), {}
        for rows in np.array_split(order, -(-len(lines) // size)):
            inputs = tokenizer([PROMPT + lines[row] for row in rows], padding=True, return_tensors="pt")
            ids = model.generate(**inputs, num_beams=beam, max_new_tokens=200, early_stopping=beam > 1)
            output |= zip(rows, tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True)
        return [output[row] for row in range(len(lines))]

    own = partial(translator.translate, to="de", source="en", split=False)
    same = sum(a == b for a, b in zip(own(lines, beam=1), generate(lines, 1, 32), strict=True))
    print(f"greedy translations: {same} of {len(lines)} are the same")
    for beam, some in ((1, lines), (4, lines[: len(lines) // 2])):
        systems = {"polymt": partial(own, some, beam=beam), "transformers": fastest(generate, some, beam, (25, 50))}
        report(f"beam {beam}", len(some), systems, rounds)


def compare_tuning(name: str, text: list[Path], lora: bool, rounds: int, folder: Path) -> None:
    """The ids mean other pieces to the peer, which costs it nothing."""
    files = {"en": str(text[0].resolve()), "de": str(text[1].resolve())}
    stage = {"kind": "train", "steps": 1000, "batch_tokens": 512, "directions": ["en-de"], "lora": {} if lora else None}
    job = {"run_dir": folder, "data": {"corpora": [{"files": files}]}, "model": {"init": name, "dropout": 0}}
    polymt.run(job | {"stages": {"main": stage}}, only="data")
    config, data = load_config(folder / CONFIG), PreparedData.load(folder / "data")
    start = StageStart(config, data, data.corpora, SavedModel.open(folder / INITIAL_MODEL))
    job = train_job("main", config.stages["main"], start)

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dropout_rate=0.0)
    model.resize_token_embeddings(job.model_config.vocab_size, mean_resizing=False)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")) if lora else model
    peer = Peer(job, model=adapted)
    steps = list(
        islice(local_feed(job.plan, partitioner_for(job.model_config, job.stage, Cluster(), None), 0, 0), rounds + 1)
    )

    def with_buckets(buckets: int) -> float:
        peer.buckets = buckets
        return min(seconds_in_turns({"": partial(peer.train, steps[0], 1)}, 2)[""])

    peer.buckets, later, numbers = min((1, 2, 3), key=with_buckets), iter(steps[1:]), iter(range(1, rounds + 2))
    with launch_here(job, "cpu") as worker_group:

        def own_step() -> None:
            worker_group.start(TrainWorker.train, range(number := next(numbers), number + 1)).wait()

        own_step()
        seconds = seconds_in_turns({"polymt": own_step, "peer": lambda: peer.train(next(later), 1)}, rounds)
    speed = median(step.tokens / each for step, each in zip(steps[1:], seconds["polymt"], strict=True))
    ratio = speed_ratio(seconds["polymt"], seconds["peer"])
    print(f"{'LoRA' if lora else 'full'}: {speed:.0f} target tokens/s; {ratio} times transformers{' with PEFT' * lora}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--text", nargs=2, type=Path)
    parser.add_argument(
        "--parts", nargs="+", choices=["decoding", "full", "lora"], default=["decoding", "full", "lora"]
    )
    parser.add_argument("--lines", type=int, default=200)
    options = parser.parse_args()

    torch.set_num_threads(1)
    for name in options.models:
        print(f"{name}: logits differ by at most {check_transformers(named_model(name), *theirs(name)):.1e}")
        for part in options.parts if options.text else ():
            if part == "decoding":
                compare_decoding(name, list(islice(read_lines(options.text[0]), options.lines)), rounds=3)
                continue
            with tempfile.TemporaryDirectory() as folder:
                compare_tuning(name, options.text, part == "lora", 7, Path(folder))


if __name__ == "__main__":
    main()
