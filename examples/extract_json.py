"""Extracts a JSON record from each of any number of documents, one to a line.

python examples/extract_json.py examples/reviews.txt records.jsonl

The documents are read as the engine has room, and the instruction that they share is computed once.
Each record is written as it finishes, with its document's line number. Stop the run with Ctrl-C, and
the same command takes it up again.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from tmcy import GenerationConfig, Pipeline, Response, pipeline
from tmcy.core.files import lines_of, read_text

SCHEMA = {
    "type": "object",
    "properties": {
        "product": {"type": "string", "maxLength": 24},
        "sentiment": {"enum": ["positive", "neutral", "negative"]},
        "price": {"$ref": "#/$defs/money"},
    },
    "required": ["product", "sentiment"],
    "additionalProperties": False,
    "$defs": {
        "money": {
            "type": "object",
            "properties": {
                "amount": {"type": "integer", "minimum": 0, "maximum": 9999},
                "currency": {"enum": ["EUR", "USD", "CNY"]},
            },
            "required": ["amount", "currency"],
            "additionalProperties": False,
        }
    },
}

INSTRUCTION = """Read a product review in any language. Answer in JSON: the product, the sentiment, and the price if \
the review gives one.

Review: This chair is very comfortable, and a bargain at 80 USD.
{"product": "chair", "sentiment": "positive", "price": {"amount": 80, "currency": "USD"}}

Review: El paraguas se rompió el primer día.
{"product": "umbrella", "sentiment": "negative"}"""


def finished_lines(records: BinaryIO) -> set[int]:
    """The documents that earlier runs finished. A record that one of them left half written is dropped."""
    records.seek(0)
    done, end = set(), 0
    for record in records:
        if not record.startswith(b'{"line": '[: len(record)]):
            raise ValueError(f"{records.name} is not a file of records from this program")
        if not record.endswith(b"\n"):
            records.truncate(end)
            break
        done.add(json.loads(record)["line"])
        end += len(record)
    return done


def describe(response: Response) -> dict[str, Any]:
    """Only an answer that stopped by itself is whole JSON. One that reached the length limit is kept as text."""
    if response.finish_reason == "error":
        return {"finish_reason": "error", "error": response.error_message}
    content = {"record": json.loads(response.text)} if response.finish_reason == "stop" else {"text": response.text}
    return {"finish_reason": response.finish_reason, **content, "cached_tokens": response.cached_tokens}


def extract(
    pipe: Pipeline, documents: Iterator[tuple[int, str]], instruction: str, max_new_tokens: int, records: BinaryIO
) -> Counter[str]:
    outcomes: Counter[str] = Counter()
    line_of: dict[int, int] = {}  # by the index that the pipeline gives a prompt
    indices = count()

    def write(line: int, result: dict[str, Any]) -> None:
        records.write(json.dumps({"line": line, **result}, ensure_ascii=False).encode() + b"\n")
        records.flush()
        outcomes[result["finish_reason"]] += 1

    def prompts() -> Iterator[list[dict[str, str]]]:
        for line, text in documents:
            if text.strip():
                line_of[next(indices)] = line
                yield [{"role": "system", "content": instruction}, {"role": "user", "content": f"Review: {text}"}]
            else:
                write(line, {"finish_reason": "error", "error": "the document is empty"})

    response_format = {"type": "json_schema", "json_schema": {"name": "review", "schema": SCHEMA}}
    config = GenerationConfig(max_new_tokens=max_new_tokens, response_format=response_format)
    for response in pipe.stream_infer(prompts(), gen_config=config, stream_response=False):
        if pipe.engine.failure is not None:
            raise RuntimeError(f"the engine failed: {pipe.engine.failure}")  # no fault of the document's
        write(line_of.pop(response.index), describe(response))
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("documents", type=Path)
    parser.add_argument("records", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--engine", default="", metavar="JSON", help="TurbomindEngineConfig's fields")
    parser.add_argument("--instruction", type=Path, help="a file to use in place of the built-in instruction")
    parser.add_argument("--max-new-tokens", type=int, default=96)
    arguments = parser.parse_args()
    instruction = read_text(arguments.instruction) if arguments.instruction else INSTRUCTION
    with arguments.documents.open("rb") as source, arguments.records.open("a+b") as records:
        done = finished_lines(records)
        documents = (entry for entry in lines_of(source, source.name) if entry[0] not in done)
        with pipeline(arguments.model, arguments.engine) as pipe:
            outcomes = extract(pipe, documents, instruction, arguments.max_new_tokens, records)
    print(f"{len(done)} documents were done already; now: {dict(outcomes)}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("Interrupted. Run the same command again to continue.")
    except (OSError, ValueError) as error:
        sys.exit(str(error))
