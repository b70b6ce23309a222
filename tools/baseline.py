"""The baseline for a finished or prepared run: transformers' MBart, trained on its bitext alone.

    python tools/baseline.py RUN OUT [--tokens N] [--lr 0.003] [--split test]

It has the run's shape, tokenizer, tags, sampling temperature and optimizer settings. OUT keeps its weights, so that
another split can be scored without training again.
"""

import argparse
from dataclasses import asdict
from itertools import permutations
from pathlib import Path

import numpy as np
import torch
from peer import Peer, padded

from polymt.config.load import load_config
from polymt.config.schema import TrainStage
from polymt.console import progress
from polymt.corpus.manifest import PreparedData
from polymt.corpus.ragged import Ragged
from polymt.evaluate.table import Results, print_results
from polymt.files import write_json
from polymt.model.devices import keep_freed_memory
from polymt.pipeline.stages import Start, train_job
from polymt.stream.batch import Split
from polymt.stream.feed import local_feed
from polymt.text.metrics import score
from polymt.text.pieces import PAD
from polymt.text.tokenizer import Tokenizer


def train(peer: Peer) -> None:
    steps = peer.job.stage.total_steps
    with progress("baseline", steps) as advance:
        for number, step in zip(range(1, steps + 1), local_feed(peer.job.plan, Split(), 0, 0), strict=False):
            advance(note=f"loss {peer.train(step, number):.3f}")


def translate(peer: Peer, tokenizer: Tokenizer, lines: list[str], to: str) -> list[str]:
    frame, texts = tokenizer.frame(None, to), Ragged.of(tokenizer.encode(lines))
    outputs = {}
    for rows in np.array_split(np.argsort(texts.lengths), -(-len(texts) // 50)):
        source = padded(texts.take(rows).framed(frame.before_source, frame.after_source), PAD)
        generated = peer.model.eval().generate(
            source,
            attention_mask=source != PAD,
            forced_bos_token_id=tokenizer.tags[to],
            num_beams=4,
            early_stopping=True,
            max_length=min(2 * source.shape[1] + 16, peer.job.shape.max_length),
        )
        outputs |= dict(zip(rows, map(tokenizer.decode, generated.tolist()), strict=True))
    return [outputs[row] for row in range(len(lines))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--tokens", type=int, help="default: the sum of the run's budgets")
    parser.add_argument("--lr", type=float, help="default: the run's")
    parser.add_argument("--split", choices=["valid", "test"], default="test")
    options = parser.parse_args()

    keep_freed_memory()
    config, data = load_config(options.run / "config.yaml"), PreparedData.load(options.run / "data")
    settings = config.train.model_dump() | {"lr": options.lr or config.train.lr}
    tokens = options.tokens or sum(getattr(stage, "tokens", None) or 0 for stage in config.stages.values())
    stage = TrainStage(kind="train", tasks={"translate": 1}, tokens=tokens, **settings)
    peer = Peer(train_job("baseline", stage, Start(config, data, data.corpora)))
    weights = options.out / f"tokens-{tokens}-lr-{stage.lr}"
    if not weights.exists():
        train(peer)
        peer.model.save_pretrained(weights)
    peer.model = peer.model.from_pretrained(weights)

    rows = []
    for test in getattr(data, options.split):
        for source, target in permutations(test.languages, 2):
            with torch.inference_mode():
                lines = translate(peer, data.tokenizer, test.lines(source), target)
            row = {"test": test.name, "source": source, "target": target, "method": "direct"}
            row["kind"] = peer.job.history.kind((source, target))
            rows.append(row | asdict(score(lines, [test.lines(target)], target, data.tokenizer.languages)))
    write_json(weights / f"{options.split}-scores.json", rows)
    print_results("transformers' MBart", Results(rows))


if __name__ == "__main__":
    main()
