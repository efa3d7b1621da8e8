"""A batch, a stream, a conversation and a constrained answer.

python examples/quick_start.py [MODEL]
"""

import sys

from tmcy import GenerationConfig, TurbomindEngineConfig, pipeline

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
brief = GenerationConfig(max_new_tokens=16)

with pipeline(model, TurbomindEngineConfig(session_len=2048, cache_max_bytes=2**30)) as pipe:
    for response in pipe(["What is the capital of France?", "What is 2 + 2?"], brief):
        print("batch:", response.text)

    print("stream: ", end="")
    sampled = GenerationConfig(max_new_tokens=16, do_sample=True, temperature=0.7, random_seed=1, stop_words=["\n"])
    for piece in pipe.stream_infer("Describe the sea in one line.", gen_config=sampled):
        print(piece.text, end="", flush=True)
    print()

    session = pipe.chat("Name the largest planet.", gen_config=brief)
    session = pipe.chat("And the smallest?", session, brief)
    print("chat:", session.response.text)

    a_date = GenerationConfig(response_format={"type": "regex", "regex": r"\d{4}-\d\d-\d\d"})
    print("regex:", pipe("When did people first land on the Moon?", a_date).text)
