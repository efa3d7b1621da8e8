"""What drafters gain on real weights: tokens a step, and time, for three kinds of task.

python -m bench.drafting [--model MODEL] [--draft-model MODEL] [--only ngram draft_model]
python -m bench.drafting --count --device cpu   # tokens a step alone, in one batch and with the most drafts
python -m bench.drafting --model smollm2-360m --only ngram --replay bench/results/drafting-SmolLM2-360M-Instruct.json

Each prompt is answered alone and greedily. Only the time from the first token on is counted. `--replay` times lookup
without the weights: a shape is made to give the answers that `--count` has saved, and lookup sees only those tokens.
"""

from __future__ import annotations

import inspect
import json
import textwrap
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from bench.forced_acceptance import force_tokens
from bench.results import save
from bench.suite import argument_parser, prepared
from tmcy import GenerationConfig, RequestOutput, TurboMind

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


def figures_of(outputs: Iterable[RequestOutput], *, timed: bool) -> dict[str, Any]:
    later = accepted = microseconds = 0
    for output in outputs:
        output.wait()
        if output.error:
            raise RuntimeError(output.error)
        metrics = output.metrics
        later, accepted = later + len(output.token_ids) - 1, accepted + metrics.accepted_tokens
        microseconds += metrics.finish_time - metrics.first_token_time
    figures = {"tokens": later, "tokens_per_step": round(later / (later - accepted), 2)}
    return figures | ({"ms_per_token": round(microseconds / later / 1e3, 4)} if timed else {})


def count(ask: Callable[[list[int]], RequestOutput], prompts: dict[str, list[list[int]]]) -> dict[str, Any]:
    """The figures of each task, with the ids of its prompts and answers."""
    outputs = {task: list(map(ask, prompts[task])) for task in prompts}
    figures = {task: figures_of(outputs[task], timed=False) for task in prompts}
    for task in prompts:
        pairs = zip(prompts[task], outputs[task], strict=True)
        figures[task]["ids"] = [json.dumps([prompt, output.token_ids]) for prompt, output in pairs]
    return figures


def answerer(engine: TurboMind, tokens: int) -> Callable[[list[int]], RequestOutput]:
    return lambda prompt: engine.create_request().forward(prompt, GenerationConfig(max_new_tokens=tokens))


def replayer(engine: TurboMind) -> Callable[[Any], RequestOutput]:
    """Takes a prompt with its answer."""
    set_script = force_tokens(engine)

    def ask(pair: list[list[int]]) -> RequestOutput:
        prompt, answer = pair
        set_script(prompt + answer)
        return engine.create_request().forward(prompt, GenerationConfig(max_new_tokens=len(answer), ignore_eos=True))

    return ask


def main(argv: Sequence[str] | None = None) -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=["ngram", "draft_model"], default=["ngram", "draft_model"])
    parser.add_argument("--tokens", type=int, default=256, help="the most in an answer")
    parser.add_argument("--count", action="store_true", help="measure no time, and save the answers")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="the results of --count")
    arguments = parser.parse_args(argv)
    if arguments.replay and (arguments.count or arguments.only != ["ngram"]):
        parser.error("--replay needs --only ngram, and does not go with --count")
    drafters = {
        "ngram": {"method": "ngram", "adaptive": not arguments.count},
        "draft_model": {"method": "draft_model", "model": arguments.draft_model, "adaptive": False},
    }
    with prepared(arguments.model, arguments) as model:
        if arguments.replay:
            saved = json.loads(arguments.replay.read_text())["figures"]["ngram"]
            prompts = {task: list(map(json.loads, saved[task]["ids"])) for task in saved}
        else:
            prompts = chat_prompts(model.directory)
        for name in ["plain"] * (not arguments.count) + arguments.only:
            with model.open(session_len=2048, speculative_config=drafters.get(name)) as engine:
                ask = replayer(engine) if arguments.replay else answerer(engine, arguments.tokens)
                if arguments.count:
                    figures = count(ask, prompts)
                else:
                    for _ in range(arguments.runs or 2):  # the runs before the last capture the graphs
                        figures = {task: figures_of(map(ask, prompts[task]), timed=True) for task in prompts}
                for task, cell in figures.items():
                    print(f"{name:12}{task:12}", {key: cell[key] for key in cell if key != "ids"}, flush=True)
                save(arguments, f"drafting-{model.name}", engine.device.name, {name: figures})


if __name__ == "__main__":
    main()
