"""The baseline for a finished or prepared run: transformers' MBart, trained on its bitext alone.

    python tools/baseline.py RUN OUT [--tokens N] [--lr 0.003] [--warmup 0.1] [--split test] [--directions PATTERN...]

It has the run's shape, source gain, tokenizer, tags, sampling temperature and AdamW's settings. OUT keeps its weights,
so that another split can be scored without training again. polymt imports and decodes it, so only training differs.
"""

import argparse
from dataclasses import asdict
from pathlib import Path

from peer import Peer

from polymt.convert.from_transformers import import_model
from polymt.convert.library import RECORD, RECORD_FORMAT
from polymt.convert.to_transformers import write_tokenizer
from polymt.core.config.load import load_config
from polymt.core.config.stages import EvaluateStage, TrainStage
from polymt.core.console import progress
from polymt.core.devices import keep_freed_memory
from polymt.core.files import write_json
from polymt.data.batch import BatchPartitioner
from polymt.data.loader.windows import local_feed
from polymt.data.shards.manifest import PreparedData
from polymt.data.text.tokenizer import Tokenizer
from polymt.models.io.saved import SavedModel
from polymt.pipeline.evaluation.job import Evaluation
from polymt.pipeline.stages.base import StageStart
from polymt.pipeline.stages.evaluate import evaluate
from polymt.pipeline.stages.train import train_job


def train(peer: Peer) -> None:
    steps = peer.job.stage.total_steps
    with progress("baseline", steps) as advance:
        for number, step in zip(range(1, steps + 1), local_feed(peer.job.plan, BatchPartitioner(), 0, 0), strict=False):
            advance(note=f"loss {peer.train(step, number):.3f}")


def save(peer: Peer, tokenizer: Tokenizer, folder: Path) -> None:
    """As an export, so that polymt can import it."""
    peer.model.save_pretrained(folder)
    write_tokenizer(tokenizer, peer.job.model_config.max_length, folder)
    record = {"format": RECORD_FORMAT, "scheme": asdict(tokenizer.template), "trained_on": peer.job.history.to_json()}
    write_json(folder / RECORD, record)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--tokens", type=int, help="default: the sum of the run's budgets")
    parser.add_argument("--lr", type=float, help="default: the run's")
    parser.add_argument("--warmup", type=float, help="default: the run's")
    parser.add_argument("--split", choices=["valid", "test"], default="test")
    parser.add_argument("--directions", nargs="+", help="to score; default: all")
    options = parser.parse_args()

    keep_freed_memory()
    config, data = load_config(options.run / "config.yaml"), PreparedData.load(options.run / "data")
    settings = config.train.model_dump()
    settings |= {"lr": options.lr or config.train.lr, "warmup": options.warmup or config.train.warmup}
    tokens = options.tokens or sum(getattr(stage, "tokens", None) or 0 for stage in config.stages.values())
    stage = TrainStage(kind="train", tasks={"translate": 1}, tokens=tokens, **settings)
    peer = Peer(train_job("baseline", stage, StageStart(config, data, data.corpora)))
    out = options.out / f"tokens-{tokens}-lr-{stage.lr}-warmup-{stage.warmup}"
    if not (out / "hf").exists():
        peer.model.model.encoder.layernorm_embedding.weight.data *= config.model.source_gain
        train(peer)
        save(peer, data.tokenizer, out / "hf")
    model = SavedModel.open(out / "model") if (out / "model").exists() else import_model(str(out / "hf"), out / "model")
    sets = getattr(data, options.split)
    job = Evaluation(EvaluateStage(kind="evaluate", directions=options.directions), out / options.split, model, "cpu")
    evaluate("transformers' MBart", job, sets, dict.fromkeys(test.name for test in sets), map)


if __name__ == "__main__":
    main()
