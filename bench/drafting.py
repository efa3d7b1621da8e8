"""What drafters gain on real weights: tokens a step, and time, for three kinds of task.

python -m bench.drafting [--model MODEL] [--draft-model MODEL] [--only ngram draft_model]

Each prompt is answered alone and greedily. Only the time from the first token on is counted.
"""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from bench.results import save
from bench.suite import argument_parser, prepared
from tmcy import GenerationConfig, TurboMind

_CODE = inspect.getsource(textwrap.TextWrapper._munge_whitespace) + inspect.getsource(textwrap.indent)
_LETTER = (
    "Dear residents,\n\nThe water supply of the building will be shut off on Tuesday from nine until noon, while the "
    "main valve in the cellar is replaced. Please fill a few bottles on Monday evening, and keep all taps closed until "
    "the work is done. The laundry room will stay locked for the whole of Tuesday. If the water looks brown "
    "afterwards, let it run for two minutes. The lift is not affected. The bicycle room can be reached through the "
    "garden door, which will be left open on Tuesday morning.\n\nWith thanks for your patience,\nthe caretaker"
)
_ORDERS = "\n".join(
    f"Order {4100 + 37 * index}: {3 + index} boxes of {goods}, sent to {town} on {index + 2} March."
    for index, (goods, town) in enumerate(
        zip(
            ("copper nails", "green tea", "printer paper", "candles", "garden gloves", "olive oil"),
            ("Lisbon", "Tallinn", "Glasgow", "Porto", "Graz", "Utrecht"),
            strict=True,
        )
    )
)
TASKS = {
    "editing": [
        f"Repeat this letter word for word, but change Tuesday to Friday.\n\n{_LETTER}",
        f"Correct the spelling in this letter, and give the whole letter back.\n\n{_LETTER.replace('ie', 'ei')}",
        f"Rename the variable text to source in this code, and give all of the code back.\n\n```python\n{_CODE}```",
    ],
    "extraction": [
        f"Give these orders as a JSON list with the fields number, boxes, goods and town.\n\n{_ORDERS}",
        f"List everything that this letter asks the residents to do.\n\n{_LETTER}",
    ],
    "open-ended": [
        "Write a short story about a lighthouse keeper who finds a map.",
        "Explain why the seasons change.",
        "What should I think about before I adopt a dog?",
    ],
}


def chat_prompts(directory: Path) -> dict[str, list[list[int]]]:
    from transformers import AutoTokenizer

    template = partial(AutoTokenizer.from_pretrained(directory).apply_chat_template, add_generation_prompt=True)
    return {
        task: [template([{"role": "user", "content": text}], return_dict=False) for text in texts]
        for task, texts in TASKS.items()
    }


def measure(engine: TurboMind, prompts: list[list[int]], tokens: int) -> dict[str, Any]:
    later = accepted = microseconds = 0
    for prompt in prompts:
        output = engine.create_request().forward(prompt, GenerationConfig(max_new_tokens=tokens))
        output.wait()
        if output.error:
            raise RuntimeError(output.error)
        metrics = output.metrics
        later, accepted = later + len(output.token_ids) - 1, accepted + metrics.accepted_tokens
        microseconds += metrics.finish_time - metrics.first_token_time
    return {
        "tokens": later,
        "tokens_per_step": round(later / (later - accepted), 2),
        "ms_per_token": round(microseconds / later / 1e3, 4),
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=["ngram", "draft_model"], default=["ngram", "draft_model"])
    parser.add_argument("--tokens", type=int, default=256, help="the most in an answer")
    arguments = parser.parse_args(argv)
    drafters = {
        "plain": None,
        "ngram": {"method": "ngram"},
        "draft_model": {"method": "draft_model", "model": arguments.draft_model, "adaptive": False},
    }
    with prepared(arguments.model, arguments) as model:
        prompts = chat_prompts(model.directory)
        for name in ["plain", *arguments.only]:
            with model.open(session_len=2048, speculative_config=drafters[name]) as engine:
                for _ in range(arguments.runs or 2):  # the runs before the last capture the graphs
                    figures = {task: measure(engine, prompts[task], arguments.tokens) for task in prompts}
                for task, cell in figures.items():
                    print(f"{name:12}{task:12}{cell}", flush=True)
                save(arguments, f"drafting-{model.name}", engine.device.name, {name: figures})


if __name__ == "__main__":
    main()
