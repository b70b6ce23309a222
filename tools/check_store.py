"""A shortened `configs/multi30k.yaml` with everything in S3, beside the same on disk.

    tools/isolated python -m tools.check_store MULTI30K_FOLDER [--share 0.04] [--kills 4]

The two run at once, on a core each, and SeaweedFS shares the S3 run's core. A third run is then killed at random
moments, and each time goes on with an empty cache.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import median

from polymt.core.config.load import Settings
from polymt.data.store import StoredFolder
from polymt.training.logging.metrics import read_metrics
from tests.pipeline.test_object_store import Seaweed
from tests.support import ROOT, weights

CONFIG = ROOT / "configs/multi30k.yaml"


def shortened(share: float) -> list[str]:
    overrides = ["stages.scores.directions=[en-de]", "train.checkpoint_every=20", "cluster.threads=1"]
    for name, stage in Settings("config").read(CONFIG)["stages"].items():
        overrides += [f"stages.{name}.{key}={round(share * stage[key])}" for key in ("tokens", "lines") if key in stage]
    return [*overrides, "stages.synthetic.filter=false", "stages.renewed.filter=false"]  # so young a model writes badly


def seconds_of(overrides: list[str], core: int, cache: Path, limit: float | None = None) -> float:
    """At the limit, it is killed."""
    command = ["taskset", "-c", str(core), sys.executable, "-m", "polymt", "run", CONFIG, *overrides]
    began = time.monotonic()
    with suppress(subprocess.TimeoutExpired):
        subprocess.run(
            command, env=os.environ | {"POLYMT_CACHE": str(cache)}, timeout=limit, check=True, stdout=subprocess.DEVNULL
        )
    return time.monotonic() - began


def compare(data: Path, folder: Path, server: Seaweed, share: float, kills: int) -> None:
    server.system.put(f"{data}/", "bucket/text", recursive=True)
    on_disk = [*shortened(share), f"data.root={data}", f"run_dir={folder}/local"]
    whole, killed = (
        [*shortened(share), "data.root=s3://bucket/text", f"run_dir=s3://bucket/{name}"] for name in ("whole", "killed")
    )
    with ThreadPoolExecutor() as threads:
        local, stored = threads.map(seconds_of, [on_disk, whole], [1, 0], [folder / "a", folder / "b"])
    (copy := StoredFolder("s3://bucket/whole", folder / "fetched")).fetch()
    rates = [
        median(row["tokens_per_s"] for row in read_metrics(run) if "loss" in row)
        for run in (folder / "local", copy.folder)
    ]
    print(
        f"disk {local:.0f} s, S3 {stored:.0f} s; the median step has {rates[1] / rates[0]:.2f} of the speed",
        flush=True,
    )

    rng = random.Random(1)
    for number in range(kills):
        seconds_of(killed, 0, folder / f"lost-{number}", rng.uniform(0.5, 1) * stored / kills)
    print(f"after {kills} kills, the rest took {seconds_of(killed, 0, folder / 'last'):.0f} s")
    expected = weights(folder / "local")
    for name in ("whole", "killed"):
        made = weights(f"s3://bucket/{name}")
        print(
            f"{name}: {sum(made[key].equal(value) for key, value in expected.items())} of {len(expected)} tensors agree"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("multi30k", type=lambda path: Path(path).resolve())
    parser.add_argument("--share", type=float, default=0.04, help="of the config's tokens and lines")
    parser.add_argument("--kills", type=int, default=4)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as objects:
        server = Seaweed(objects)
        server.command = ["taskset", "-c", "0", *server.command]
        os.environ.update(server.environment, POLYMT_CACHE=f"{folder}/cache")
        try:
            server.start()
            compare(options.multi30k, Path(folder), server, options.share, options.kills)
        finally:
            server.stop()


if __name__ == "__main__":
    main()
