"""Trains a LoRA adapter with PEFT, pushes it into a running engine, and compares the two sides' logprobs.

    pip install peft
    python examples/train_adapter.py [MODEL] [--rounds 3] [--steps 4]

The engine stays up throughout, and reads the trainer's tensors where they are. Its base model goes on
answering as before.
"""

from __future__ import annotations

import argparse
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tmcy import GenerationConfig, Pipeline, pipeline

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ANSWER = "Arr, that be Paris, matey!"
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def trainer_logprobs(model: Any, prompt: list[int], answer: list[int]) -> Any:
    ids = torch.tensor([prompt + answer], device=model.device)
    logits = model(ids, logits_to_keep=len(answer) + 1).logits[0, :-1]
    return logits.float().log_softmax(-1)[range(len(answer)), answer]


def engine_logprobs(pipe: Pipeline, prompt: list[int], answer: list[int]) -> list[float]:
    scoring = GenerationConfig(max_new_tokens=0, logprob_start_len=len(prompt) - 1)
    scores = pipe(prompt + answer, scoring, adapter_name="pirate").prompt_logprobs
    return [entry[token] for entry, token in zip(scores, answer, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3, help="how often the adapter is pushed")
    parser.add_argument("--steps", type=int, default=4, help="of the optimiser, in each round")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    config = LoraConfig(r=8, lora_alpha=16, target_modules=PROJECTIONS)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32), config)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    optimiser = torch.optim.Adam(trained.values(), lr=1e-3)

    with pipeline(arguments.model, {"session_len": 256, "max_batch_size": 4, "cache_max_entry_count": 16}) as pipe:
        prompt = pipe.chat_template.encode(QUESTION)
        answer = [*pipe.tokenizer.encode(ANSWER, add_special_tokens=False), pipe.engine.eos_ids[0]]
        for number in range(arguments.rounds):
            for _ in range(arguments.steps):
                optimiser.zero_grad()
                (-trainer_logprobs(model, prompt, answer).mean()).backward()
                optimiser.step()
            pipe.engine.load_adapter("pirate", trained, config)
            with torch.no_grad():
                expected = trainer_logprobs(model, prompt, answer).cpu()
            gap = (torch.tensor(engine_logprobs(pipe, prompt, answer)) - expected).abs().max()
            print(f"round {number}: loss {-expected.mean():.3f}, logprobs differ by at most {gap:.5f}")

        names = [None, "pirate"]
        responses = pipe([QUESTION] * 2, GenerationConfig(max_new_tokens=12), adapter_name=names)
        for name, response in zip(names, responses, strict=True):
            print(f"{name or 'base'}: {response.text}")


if __name__ == "__main__":
    main()
