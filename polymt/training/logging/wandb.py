"""Rows reach wandb through a process of their own, so that a slow or unreachable server never holds up training."""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from polymt.core.config.schema import Config
from polymt.core.console import warn
from polymt.core.errors import redacted

_SECONDS_TO_CONNECT = 10
_SECONDS_TO_FINISH = 30


def _pump(messages: queue.SimpleQueue[Any], pipe: IO[str]) -> None:
    with suppress(BrokenPipeError), pipe:
        while (message := messages.get()) is not None:
            print(json.dumps(message), file=pipe, flush=True)


@contextmanager
def wandb_mirror(config: Config, run_id: str) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yield a function that takes rows of metrics. `run_id` makes restarts continue one wandb run."""
    if config.wandb.mode == "off":
        yield lambda row: None
        return
    command = [sys.executable, "-m", __name__]
    relay = subprocess.Popen(command, stdin=subprocess.PIPE, text=True, start_new_session=True)
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_pump, args=(messages, relay.stdin), daemon=True).start()
    folder = Path(config.run_dir)
    messages.put(
        config.wandb.model_dump()
        | {"id": run_id, "name": folder.name, "dir": str(folder), "config": redacted(config.resolved())}
    )
    try:
        yield messages.put
    finally:
        messages.put(None)
        try:
            relay.wait(_SECONDS_TO_FINISH)
        except subprocess.TimeoutExpired:
            os.killpg(relay.pid, signal.SIGKILL)
            relay.wait()
            warn(f"wandb had not finished uploading. `wandb sync` can send the rest from {folder / 'wandb'}")


def _relay() -> None:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    options = json.loads(sys.stdin.readline())
    # The machine's description is left out: collecting it asks cloud metadata addresses.
    settings = wandb.Settings(init_timeout=_SECONDS_TO_CONNECT, silent=True, console="off", x_disable_machine_info=True)
    try:  # offline too, `resume` is recorded, or syncing one restart's rows would replace those before
        run = wandb.init(**options, resume="allow", settings=settings)
    except wandb.Error as error:
        warn(f"wandb cannot be used online, so it logs offline, for `wandb sync` to send later: {error}")
        wandb.teardown()
        run = wandb.init(**options | {"mode": "offline"}, resume="allow", settings=settings)
    stages = set()
    for line in sys.stdin:
        row = json.loads(line)
        stage = row.pop("stage")
        if stage not in stages:  # each stage is drawn against its own steps, which a restart may repeat
            stages.add(stage)
            run.define_metric(f"{stage}/*", step_metric=f"{stage}/step")
        run.log({f"{stage}/{key}": value for key, value in row.items()})
    run.finish()


if __name__ == "__main__":
    _relay()
