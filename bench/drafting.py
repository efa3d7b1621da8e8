"""What drafters gain on real weights: tokens a step, and time, for three kinds of task.

python -m bench.drafting [--model MODEL] [--draft-model MODEL] [--only ngram draft_model]

Each prompt is answered alone and greedily. Only the time from the first token on is counted.
"""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Sequence
from typing import Any

from bench.results import save
from bench.suite import argument_parser, prepared
from tmcy import GenerationConfig, Pipeline, pipeline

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


def measure(pipe: Pipeline, prompts: Sequence[str], tokens: int, runs: int) -> dict[str, Any]:
    config = GenerationConfig(max_new_tokens=tokens)
    for _ in range(runs):  # the runs before the last capture the graphs
        before = pipe.engine.get_schedule_metrics()
        answers = [pipe(prompt, config) for prompt in prompts]
    metrics = [answer.metrics for answer in answers if answer.metrics]
    later = sum(answer.generate_token_len - 1 for answer in answers)
    seconds = sum(each.finish_time - each.first_token_time for each in metrics) / 1e6
    after = pipe.engine.get_schedule_metrics()
    assert before and after
    steps = later - (after.accepted_tokens - before.accepted_tokens)
    return {
        "tokens": later,
        "tokens_per_step": round(later / steps, 2),
        "ms_per_token": round(1e3 * seconds / later, 4),
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=["ngram", "draft_model"], default=["ngram", "draft_model"])
    parser.add_argument("--tokens", type=int, default=256, help="the most in an answer")
    arguments = parser.parse_args(argv)
    draft_model = {"method": "draft_model", "model": arguments.draft_model, "adaptive": False}
    drafters: dict[str, Any] = {"ngram": {"method": "ngram"}, "draft_model": draft_model}
    with prepared(arguments.model, arguments) as model:
        for name in ["plain", *arguments.only]:
            settings = model.settings | {"session_len": 2048}
            with pipeline(model.directory, settings, speculative_config=drafters.get(name)) as pipe:
                figures = {
                    task: measure(pipe, prompts, arguments.tokens, arguments.runs or 2)
                    for task, prompts in TASKS.items()
                }
                print(name, figures, flush=True)
                save(arguments, f"drafting-{model.name}", pipe.engine.device.name, {name: figures})


if __name__ == "__main__":
    main()
