"""Answers a file of prompts, one to a line, with an engine on each GPU of a Ray cluster.

python examples/ray_batch.py examples/reviews.txt answers/ [--address auto]

Without --address it starts a Ray of its own on this machine. The answers are JSON Lines files, in no order.
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from unittest.mock import patch

from tmcy import GenerationConfig
from tmcy.core.files import read_text


def start_private_ray() -> None:
    """A Ray that keeps to loopback. Call it before anything imports ray."""
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
    import ray

    # Its dashboard process asks cloud metadata services where it is, even with statistics and the dashboard off.
    with patch("ray._private.node.Node.start_api_server"):
        ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=2**28)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("answers", type=Path, help="a new folder, which every node can reach")
    parser.add_argument("--address", help='of a running Ray cluster, or "auto"')
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--engine", default="", metavar="JSON", help="TurbomindEngineConfig's fields")
    parser.add_argument("--actors", type=int, help="default: one for each GPU")
    parser.add_argument("--batch-size", type=int, default=1024)
    parser.add_argument("--max-new-tokens", type=int, default=32)
    arguments = parser.parse_args()
    if arguments.answers.exists():
        parser.error(f"{arguments.answers} exists, and its files would be mixed with the new ones")
    lines = enumerate(read_text(arguments.prompts).split("\n"), 1)
    rows = [{"line": number, "prompt": line} for number, line in lines if line.strip()]

    if arguments.address is None:
        start_private_ray()
    import ray

    from tmcy.ray_data import generate

    if arguments.address is not None:
        ray.init(arguments.address)
    config = GenerationConfig(max_new_tokens=arguments.max_new_tokens)
    sizes = {"actors": arguments.actors, "batch_size": arguments.batch_size}
    answers = generate(ray.data.from_items(rows), arguments.model, arguments.engine, config, **sizes)
    answers.write_json(str(arguments.answers.resolve()), force_ascii=False)
    print(f"The answers to {len(rows)} prompts are in {arguments.answers}")


if __name__ == "__main__":
    main()
