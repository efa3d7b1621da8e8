"""The rollout example and the engine's benchmarks, at a small size. Nothing here is timed."""

from __future__ import annotations

import json
import re
import runpy

from bench import lifecycle, soak
from tests.engine.rig import ROOT
from tests.support.oracle import LOGIT_TOLERANCE
from tests.support.serving import SMALL


def run(benchmark, tiny, device, out, *options):
    benchmark.main([str(tiny.path), f"--device={device}", f"--out={out}", f"--engine={json.dumps(SMALL)}", *options])
    return json.loads(next(out.glob("*.json")).read_text())["figures"]


def test_rollouts_rescore_alike_share_prompts_and_end_equal_to_a_fresh_engine(tiny, device, capsys):
    main = runpy.run_path(str(ROOT / "examples" / "rl_rollout.py"))["main"]
    main(
        [
            str(tiny.path),
            f"--device={device}",
            "--rounds=3",
            "--prompts=4",
            "--samples=3",
            "--tokens=6",
            "--cache-gib=0.01",
        ]
    )
    printed = capsys.readouterr().out
    rounds = re.findall(r"version (\d).* (\d+) prompt tokens cached, rescoring gap (\S+), (\d+) MiB", printed)
    versions, cached, gaps, sizes = zip(*rounds, strict=True)
    assert versions == ("1", "2", "3") and len(set(sizes)) == 1 and min(map(int, cached)) >= 7 * 64
    assert max(map(float, gaps)) <= LOGIT_TOLERANCE[device] and "exactly" in printed


def test_the_soak_accounts_for_every_request(tiny, device, tmp_path):
    figures = run(soak, tiny, device, tmp_path, "--requests=200", "--threads=2", "--depths", "10", "40")
    assert (figures["endings"]["lost"], figures["endings"]["INVALID"], sum(figures["endings"].values())) == (0, 20, 200)
    assert list(figures["host_microseconds_by_depth"]) == ["10", "40"]


def test_the_lifecycle_is_measured(tiny, tmp_path):
    figures = run(lifecycle, tiny, "cpu", tmp_path, "--cycles=3")
    assert (figures["share_returned"], figures["cycles_with_identical_logits"]) == (1, 3)
    assert len(figures["wake"]["runs"]) == 2
