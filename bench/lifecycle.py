"""Sleep, wake and weight updates: their times, and how much memory comes back.

python -m bench.lifecycle [MODEL] [--cycles 20]
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

from bench.results import save
from bench.suite import Model, argument_parser, prepared
from bench.timing import Timing
from tmcy import GenerationConfig, Status, TurboMind
from tmcy.backend.interface import Device


def measure(model: Model, cycles: int = 20) -> dict[str, Any]:
    """The first sleep also pins its host copy, so it is reported apart."""
    engine = TurboMind(model.directory, model.settings)
    device = engine.device
    before = free_bytes(device)
    with engine:
        for step in (engine.create_weights, engine.process_weights, engine.create_engine):
            step(0)
        first, awake = _logits(engine), free_bytes(device)
        sleeps, wakes, identical = [], [], 0
        for _ in range(cycles):
            sleeps.append(_seconds(lambda: engine.sleep(0, 1)))
            asleep = free_bytes(device)
            wakes.append(_seconds(lambda: engine.wake_up(0, ["default"])))
            identical += _logits(engine) == first
        return {
            "card": device.name,
            "engine_gib": round((before - awake) / 2**30, 2),
            "share_returned": round((asleep - awake) / (before - awake), 4),
            "first_sleep": round(sleeps[0], 4),
            "sleep": Timing(sleeps[1:]).record(),
            "wake": Timing(wakes[1:]).record(),
            "cycles": cycles,
            "cycles_with_identical_logits": identical,
            "update": _time_updates(engine).record(),
        }


def _time_updates(engine: TurboMind) -> Timing:
    """As in training: the KV cache sleeps, and the new weights are on the same device."""
    engine.sleep(0, 1)
    engine.wake_up(0, ["weights"])
    device, new = engine.device, {}
    with device.activate():
        for name, array in engine.get_weights(0).items():
            new[name] = device.empty(array.shape, array.dtype)
            device.copy(array, out=new[name])
    engine.update_weights(new)
    return Timing([_seconds(lambda: engine.update_weights(new)) for _ in range(5)])


def _logits(engine: TurboMind) -> bytes:
    config = GenerationConfig(max_new_tokens=4, ignore_eos=True, output_logits="generation")
    output = engine.create_request().forward(list(range(100)), config)
    if output.wait() != Status.FINISH:
        raise RuntimeError(output.error)
    with engine.device.activate():
        return engine.device.to_host(output.tensors["logits"]).tobytes()


def free_bytes(device: Device) -> int:
    with device.activate():
        return device.free_bytes()


def _seconds(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main(argv: Sequence[str] | None = None) -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("model", nargs="?", default="llama-3.1-8b", help="a shape, a directory or a hub id")
    parser.add_argument("--cycles", type=int, default=20, help="of sleep and wake; at least 2")
    arguments = parser.parse_args(argv)
    if arguments.cycles < 2:
        parser.error("--cycles must be at least 2")
    with prepared(arguments.model, arguments) as model:
        figures = measure(model, arguments.cycles)
    print(f"sleep returns {figures['share_returned']:.1%} of {figures['engine_gib']} GiB")
    print(f"first sleep: {figures['first_sleep']:.3f} s")
    for name in ("sleep", "wake", "update"):
        print(f"{name}: median {figures[name]['seconds']:.3f} s, slowest {max(figures[name]['runs']):.3f} s")
    print(f"identical logits after {figures['cycles_with_identical_logits']} of {figures['cycles']} cycles")
    save(arguments, f"lifecycle-{model.name}", figures.pop("card"), figures)


if __name__ == "__main__":
    main()
