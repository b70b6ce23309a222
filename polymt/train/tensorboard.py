"""The metrics' copy for TensorBoard."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from polymt.config.schema import Config
from polymt.errors import require
from polymt.train.log import Row


@contextmanager
def tensorboard_mirror(config: Config) -> Iterator[Callable[[Row], None]]:
    """Each stage is a run of TensorBoard's, in RUN/tensorboard/STAGE."""
    if not config.tensorboard:
        yield lambda row: None
        return
    require("tensorboard", extra="tensorboard")
    from torch.utils.tensorboard import SummaryWriter

    writers: dict[str, Any] = {}

    def write(row: Row) -> None:
        stage, step = row["stage"], row["step"]
        if stage not in writers:  # after a restart, what was logged beyond the checkpoint is hidden
            folder, first_new = config.run_dir / "tensorboard" / stage, step + ("loss" not in row)
            writers[stage] = cleanup.enter_context(SummaryWriter(folder, purge_step=first_new, flush_secs=10))
        for key, value in row.items():
            if key not in ("stage", "step") and value is not None:
                writers[stage].add_scalar(key, value, step)

    with ExitStack() as cleanup:
        yield write
