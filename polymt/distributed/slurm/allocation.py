"""A Ray cluster on one SLURM job's nodes. SLURM starts one task on each, and the first also does the job's work.

They meet through files, and never call SLURM, whose commands are absent inside containers.
"""

import json
import os
import secrets
import signal
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from polymt.core.console import say
from polymt.core.errors import PolymtError
from polymt.core.files import write_json, write_lines
from polymt.core.stopping import stop_at_once
from polymt.distributed.ray.node import ray_node, use_private_cluster

_SECONDS_TO_GATHER = 900
_POLL_SECONDS = 0.25


def _own_address(interface: str | None, nodes: int) -> str:
    if nodes == 1:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        return "127.0.0.1"
    if interface:
        os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
        for address in psutil.net_if_addrs().get(interface, []):
            if address.family == socket.AF_INET:
                return address.address
        raise PolymtError(f"{socket.gethostname()} has no IPv4 address on the interface '{interface}'")
    address_here = socket.gethostbyname(socket.gethostname())
    if address_here.startswith("127."):
        raise PolymtError(f"the name {socket.gethostname()} means loopback here; set `interface` in the site file")
    return address_here


def _wait_until(condition: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + _SECONDS_TO_GATHER
    while not condition():
        if time.monotonic() > deadline:
            raise PolymtError(f"{what} did not come up within {_SECONDS_TO_GATHER} seconds")
        time.sleep(_POLL_SECONDS)


def _signal_when_asked_to_stop(meeting: Path) -> None:
    while not (meeting / "stop").exists():
        time.sleep(_POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGUSR1)


def _lead(meeting: Path, address: str, nodes: int, cpus: int, work: Callable[[str], None]) -> None:
    token = secrets.token_hex(32)
    use_private_cluster(token)
    outcome = "failed"
    with stop_at_once():
        threading.Thread(target=_signal_when_asked_to_stop, args=(meeting,), daemon=True).start()
        try:
            with ray_node(address, cpus, head=None) as node:
                write_json(meeting / "head.json", {"address": node.address, "token": token})
                _wait_until(lambda: len(list(meeting.glob("node-*"))) == nodes - 1, "some nodes")
                work(node.address)
                outcome = "finished"
        except KeyboardInterrupt:
            outcome = "finished" if outcome == "finished" else "stopped"
            say("Stopped by a signal, with the work so far saved.")
        finally:
            write_lines(meeting / "outcome", [outcome])


def _follow(meeting: Path, address: str, number: int, cpus: int) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # this node is needed until the checkpoint is written
    _wait_until(lambda: (meeting / "head.json").exists() or (meeting / "outcome").exists(), "the first node")
    if (meeting / "outcome").exists():
        return
    head = json.loads((meeting / "head.json").read_bytes())
    use_private_cluster(head["token"])
    with ray_node(address, cpus, head["address"]):
        (meeting / f"node-{number}").touch()
        while meeting.exists() and not (meeting / "outcome").exists():
            time.sleep(_POLL_SECONDS)


def run_task(meeting: Path, interface: str | None, work: Callable[[str], None]) -> None:
    """On the first node, call `work` with the cluster's address."""
    try:
        number, nodes, cpus = (int(os.environ[f"SLURM_{name}"]) for name in ("PROCID", "NTASKS", "CPUS_PER_TASK"))
    except KeyError as missing:
        raise PolymtError(f"{missing} is not set. The launcher must pass SLURM's variables on.") from None
    address = _own_address(interface, nodes)
    if number == 0:
        _lead(meeting, address, nodes, cpus, work)
    else:
        _follow(meeting, address, number, cpus)
