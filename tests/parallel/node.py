"""One of the two processes of `test_two_processes`: SCENARIO CHECKPOINT DEVICE FOLDER. It reports in FOLDER."""

from __future__ import annotations

import itertools
import json
import math
import os
import signal
import sys
from functools import partial
from pathlib import Path
from typing import Any

from mpi4py import MPI

from tests.engine.rig import DEADLINE, executor, metrics, together, until
from tests.parallel import workload
from tests.support.oracle import to_numpy
from tests.support.serving import array_module, generate, submit
from tmcy import TurboMind


def serve(engine: TurboMind) -> dict[str, Any]:
    if engine.is_dummy_node():
        refused = submit(engine, [1, 2])
        engine.join()
        return {"status": refused.status.name, "steps": metrics(engine).steps}

    def logits() -> list[float]:
        return to_numpy(generate(engine, [5, 6, 7], 1, output_logits="generation").tensors["logits"])[0].tolist()

    report = {"results": workload.run(engine), "replays": metrics(engine).graph_replays, "before": logits()}
    engine.sleep(0, 2)
    engine.wake_up(0)
    report["woken"] = logits()
    norm = engine.get_weights(0)["model.norm.weight"]
    engine.update_weights({"model.norm.weight": array_module(engine.device.kind).asarray(2 * to_numpy(norm))})
    return report | {"doubled": logits(), "steps": metrics(engine).steps}


def lose(engine: TurboMind, *, victim_is_dummy: bool, how: signal.Signals) -> dict[str, Any]:
    """The victim is struck on its way into a captured step, so its peer waits for it on the device."""
    agree, turns = executor(engine).agree, itertools.count()

    def agree_and_fall(endings: list) -> list:
        endings = agree(endings)
        if next(turns) == 20:
            signal.raise_signal(how)
            os._exit(1)  # Open MPI wakes a stopped process before it kills it
        return endings

    if engine.is_dummy_node() == victim_is_dummy:
        executor(engine).agree = agree_and_fall
    elif engine.device.kind == "cpu" and victim_is_dummy:  # as on a GPU, only the watchdog can end the wait
        group = executor(engine).model.transformer.collectives._group
        group.all_gather = partial(group.all_gather, timeout=math.inf)
    MPI.COMM_WORLD.barrier()
    if engine.is_dummy_node():
        try:
            engine.join()
        except RuntimeError as error:
            return {"error": str(error)}
        return {"error": None}
    with together(engine):
        outputs = [submit(engine, [1, 2], 100, ignore_eos=True) for _ in range(12)]
    statuses = {output.wait(DEADLINE).name for output in outputs}
    until(lambda: engine.failure)
    return {"statuses": sorted(statuses), "error": outputs[-1].error}


SCENARIOS = {
    "serve": serve,
    "freeze-dummy": lambda *arguments: lose(*arguments, victim_is_dummy=True, how=signal.SIGSTOP),
    "freeze-leader": lambda *arguments: lose(*arguments, victim_is_dummy=False, how=signal.SIGSTOP),
    "kill-dummy": lambda *arguments: lose(*arguments, victim_is_dummy=True, how=signal.SIGKILL),
}


def main() -> None:
    scenario, checkpoint, device, folder = sys.argv[1:]
    node = MPI.COMM_WORLD.rank
    # NCCL puts two ranks on one GPU only if it takes them for two hosts, which then talk over loopback.
    os.environ.update(NCCL_HOSTID=f"node{node}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_RAS_ENABLE="0")
    timeout = 60 if scenario == "serve" else 3 if device == "cpu" else 10
    config = workload.SETTINGS | {"device": device, "devices": [0], "tp": 2, "nnodes": 2, "rank_timeout": timeout}
    config["async_"] = scenario == "serve"  # otherwise the survivor would come to the next message first
    MPI.COMM_WORLD.barrier()
    with TurboMind.from_pretrained(checkpoint, config) as engine:
        report = SCENARIOS[scenario](engine)
    Path(folder, f"node{node}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main()
