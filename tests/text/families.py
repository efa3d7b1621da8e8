"""Small chat templates that write calls as each family's own does, and a byte-level tokenizer for them."""

import json
import re
from dataclasses import dataclass

import numpy as np
import tokenizers

from tmcy.text.chat_template import ChatTemplate, ChatTemplateConfig
from tmcy.text.grammar import GrammarCompiler
from tmcy.text.parsing import ChatFormat, Message
from tmcy.text.tokenizer import Tokenizer

EOS, VOCAB = 256, 352

_TAGS = (
    "<tool_call> </tool_call> <think> </think> <arg_key> </arg_key> <arg_value> </arg_value> <|python_tag|> "
    "[TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK] <|action_start|> <|plugin|> <|action_end|> <|tool_call> "
    '<tool_call|> <|"|> <|channel> <channel|> <｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> <｜tool▁sep｜> '
    "<｜tool▁call▁end｜> <｜tool▁calls▁end｜> ｜DSML｜ <|start|> <|channel|> <|message|> <|constrain|> <|end|> <|eom|> "
    "<|tool_call|> <|/tool_call|> <function_calls> </function_calls>"
)
TAGS = _TAGS.split()


@dataclass(frozen=True)
class Family:
    """`call` is Jinja for one call `f`, whose arguments are `a`. `member` is Jinja for the argument `k`, `v`."""

    parser: str
    call: str
    member: str = ""
    comma: str = ""
    begin: str = ""
    between: str = ""
    end: str = ""
    think: tuple[str, str] = ("<think>", "</think>")
    header: str = "[assistant]\n"
    answer: str = ""
    has_one_call: bool = False

    @property
    def template(self):
        loop = (
            "{% for k, v in a|items %}"
            + self.member
            + "{% if not loop.last %}"
            + self.comma
            + "{% endif %}{% endfor %}"
        )
        calls = "m.tool_calls[:1]" if self.has_one_call else "m.tool_calls"
        text = (
            "{% macro g(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
            "{% for k, x in v|dictsort %}{{ k }}:{{ g(x) }}{{ '' if loop.last else ',' }}{% endfor %}}"
            "{% elif v is sequence %}[{% for x in v %}{{ g(x) }}{{ '' if loop.last else ',' }}{% endfor %}]"
            "{% else %}{{ v|tojson }}{% endif %}{% endmacro %}"
            "{{ tools|tojson }}{% for m in messages %}"
            "{% if m.role != 'assistant' %}[{{ m.role }}]{{ m.content }}{% else %}" + self.header + ""
            "{% if m.reasoning_content %}" + "{{ m.reasoning_content }}".join(self.think) + "{% endif %}"
            "{% if m.tool_calls %}" + self.begin + "{% for c in " + calls + " %}"
            "{% set f = c.function %}{% set a = f.arguments %}" + self.call.replace("MEMBERS", loop) + ""
            "{% if not loop.last %}" + self.between + "{% endif %}{% endfor %}" + self.end + ""
            "{% else %}" + self.answer + "{{ m.content }}{% endif %}<eos>{% endif %}{% endfor %}"
            "{% if add_generation_prompt %}" + self.header + "{% endif %}"
        )
        return text.replace("\n", "{{ '\\n' }}")


NAME, JSON, RAW = "{{ f.name }}", "{{ a|tojson }}", "{{ v if v is string else v|tojson }}"
OBJECT = "{{ {'name': f.name, 'arguments': a}|tojson }}"
PARAMETERS = OBJECT.replace("arguments", "parameters")
SHORT_ID = "{{ c.id if c.id|length == 9 else raise_exception('an id has 9 characters') }}"
MISTRAL = {"think": ("[THINK]", "[/THINK]"), "header": "[/INST]"}
DEEPSEEK = {"begin": "<｜tool▁calls▁begin｜>", "end": "<｜tool▁calls▁end｜>"}
NEXT = "<|start|>assistant"

FAMILIES = {
    "hermes": Family("hermes", f"<tool_call>\n{OBJECT}\n</tool_call>", between="\n"),
    "qwen3.5": Family(
        "qwen_xml",
        f"<tool_call>\n<function={NAME}>\nMEMBERS</function>\n</tool_call>",
        "<parameter={{ k }}>\n" + RAW + "\n</parameter>\n",
        between="\n",
    ),
    "glm-4.5": Family(
        "glm",
        f"\n<tool_call>{NAME}\nMEMBERS</tool_call>",
        "<arg_key>{{ k }}</arg_key>\n<arg_value>" + RAW + "</arg_value>\n",
    ),
    "glm-4.7": Family(
        "glm", f"<tool_call>{NAME}MEMBERS</tool_call>", "<arg_key>{{ k }}</arg_key><arg_value>" + RAW + "</arg_value>"
    ),
    "llama3": Family("llama3", PARAMETERS, has_one_call=True),
    "mistral-nemo": Family("mistral", OBJECT, begin="[TOOL_CALLS][", between=", ", end="]", **MISTRAL),
    "mistral-3.2": Family("mistral", f"[TOOL_CALLS]{NAME}[CALL_ID]{SHORT_ID}[ARGS]{JSON}", **MISTRAL),
    "ministral-3": Family("mistral", f"[TOOL_CALLS]{NAME}[ARGS]{JSON}", **MISTRAL),
    "internlm": Family("internlm", f"<|action_start|><|plugin|>\n{PARAMETERS}<|action_end|>"),
    "gemma4": Family(
        "gemma4", "<|tool_call>call:" + NAME + "{{ g(a) }}<tool_call|>", think=("<|channel>thought\n", "\n<channel|>")
    ),
    "deepseek-r1": Family(
        "deepseek",
        f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{NAME}\n```json\n{JSON}\n```<｜tool▁call▁end｜>",
        between="\n",
        **DEEPSEEK,
    ),
    "deepseek-v3.1": Family(
        "deepseek", f"<｜tool▁call▁begin｜>{NAME}<｜tool▁sep｜>{JSON}<｜tool▁call▁end｜>", **DEEPSEEK
    ),
    "deepseek-v3.2": Family(
        "deepseek",
        f'<｜DSML｜invoke name="{NAME}">\nMEMBERS</｜DSML｜invoke>\n',
        '<｜DSML｜parameter name="{{ k }}" string="{{ (v is string)|tojson }}">' + RAW + "</｜DSML｜parameter>\n",
        begin="\n\n<｜DSML｜function_calls>\n",
        end="</｜DSML｜function_calls>",
    ),
    "gpt-oss": Family(
        "harmony",
        f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>{JSON}",
        think=("<|channel|>analysis<|message|>", f"<|end|>{NEXT}"),
        header=NEXT,
        answer="<|channel|>final<|message|>",
        has_one_call=True,
    ),
    "glimmer": Family(
        "glimmer",
        f' to={NAME}<|message|><atem:function_calls>\n<atem:invoke name="{NAME}">\nMEMBERS</atem:invoke>\n'
        "</atem:function_calls>",
        '<atem:parameter name="{{ k }}">' + RAW + "</atem:parameter>\n",
        between=f"<|eom|>{NEXT}",
        think=(" to=self<|message|>", f"<|eom|>{NEXT}"),
        header=NEXT,
        answer=" to=user<|message|>",
    ),
    "granite-3": Family("granite", OBJECT, begin="<|tool_call|>[", between=", ", end="]"),
    "olmo3": Family(
        "olmo3",
        f"{NAME}(MEMBERS)",
        "{{ k }}={{ v|tojson }}",
        comma=", ",
        begin="<function_calls>",
        between="\n",
        end="</function_calls>",
    ),
}


def write_tokenizer(directory, tags):
    """One token for each byte, then <eos>, then a special token for each tag."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eos>", *tags])
    tokenizer.save(str(directory / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>", "bos_token": "<eos>"}
    (directory / "tokenizer_config.json").write_text(json.dumps(settings))
    return Tokenizer(directory), GrammarCompiler(directory, VOCAB, [EOS])


def tool(name, properties=None, required=(), strict=False, **more):
    schema = {"type": "object", "properties": properties or {}, "required": list(required), **more}
    return {"type": "function", "function": {"name": name, "description": "", "parameters": schema, "strict": strict}}


def calling(*calls, **more):
    """An assistant's turn with these (name, arguments)."""
    listed = [
        {"id": f"call{index:05}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": listed, **more}


def parse(plan, pieces):
    """(reasoning, content, [(name, arguments)]), with arguments that are not JSON left as text."""
    parser = plan.parser()
    message = Message.of([delta for piece in pieces for delta in parser.push(piece)] + parser.finish())
    return message.reasoning_content, message.content, [(c.name, _loaded(c.arguments)) for c in message.tool_calls]


def _loaded(text):
    try:
        return json.loads(text)
    except ValueError:
        return text


class Model:
    """A template and a tokenizer, without weights."""

    QUESTION = [{"role": "user", "content": "Why?"}]

    def __init__(self, vocabulary, jinja, **parsers):
        self.tokenizer, self.compiler = vocabulary
        self.template = ChatTemplate(self.tokenizer, ChatTemplateConfig(jinja=jinja))
        self.format = ChatFormat(self.template, self.tokenizer, [EOS], **parsers)

    def plan(self, *arguments, prefill="", **options):
        ids = self.tokenizer.encode(self.template.render(self.QUESTION) + prefill, False)
        return self.format.plan(ids, *arguments, **options)

    def written(self, turn):
        """What the model generates for this turn, according to its template."""
        whole = self.template.render([*self.QUESTION, turn], add_generation_prompt=False)
        return re.sub("<eos>$", "", whole.removeprefix(self.template.render(self.QUESTION)))

    def accepts(self, plan, text):
        ids, matcher = [*self.tokenizer.encode(text, False), EOS], self.compiler.matcher(plan.response_format)
        masks = np.zeros((1, VOCAB // 32), np.int32)
        for previous, token in zip([-1, *ids], ids, strict=False):
            if self.compiler.advance_and_fill([matcher], [previous], [0], masks) or token not in _allowed(masks[0]):
                return False
        return True

    def wander(self, plan, rng, hints):
        """An answer drawn at random under the plan's grammar. It often tries to go on with one of `hints`."""
        matcher, masks = self.compiler.matcher(plan.response_format), np.zeros((1, VOCAB // 32), np.int32)
        ids, wanted = [-1], []
        while ids[-1] != EOS:
            assert not self.compiler.advance_and_fill([matcher], ids[-1:], [0], masks)
            allowed = _allowed(masks[0])
            if not wanted or wanted[0] not in allowed:
                wanted = self.tokenizer.encode(rng.choice(hints), False)
            ids.append(wanted.pop(0) if wanted[0] in allowed else rng.choice(allowed))
        return self.tokenizer.decode(ids[1:-1], skip_special_tokens=False)


def _allowed(mask):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()
