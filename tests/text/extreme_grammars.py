"""Compiles and walks grammars of extreme shapes, and prints each outcome: MODEL_DIR VOCAB EOS SEED LARGEST."""

import json
import math
import random
import sys

import numpy as np

from tmcy.text.grammar import GrammarCompiler


def schema(value):
    return {"type": "json_schema", "json_schema": {"schema": value}}


def lark(*lines):
    return {"type": "grammar", "grammar": "\n".join(lines)}


def regex(text):
    return {"type": "regex", "regex": text}


def ref(index):
    return {"$ref": f"#/$defs/{index}"}


def chain(n, link, last):
    return schema({**ref(0), "$defs": {**{str(i): link(ref(i + 1)) for i in range(n)}, str(n): last}})


def an_object(inner):
    return {"type": "object", "properties": {"a": inner}, "required": ["a"], "additionalProperties": False}


def rules(n, first, rule, last):
    return lark(first, *(rule.format(i=i, j=i + 1) for i in range(n)), last.format(i=n))


SHAPES = {
    "deep schema": lambda n: schema('{"items":' * n + "{}" + "}" * n),
    "deep const": lambda n: schema('{"const":' + "[" * n + "]" * n + "}"),
    "deep regex": lambda n: regex("(" * n + "a" + ")*b" * n),
    "deep lark": lambda n: lark("start: " + "(" * n + '"a"' + ")" * n),
    "deep gbnf": lambda n: lark("root ::= " + "(" * n + '"a"' + ")" * n),
    "deep negation": lambda n: lark("start: A", "A: " + "~" * n + '"a"'),
    "deep subgrammars": lambda n: lark("start: " + "%lark {\nstart: " * n + '"a"' + "\n}" * n),
    "wide object": lambda n: schema({"type": "object", "properties": {f"p{i}": {"type": "null"} for i in range(n)}}),
    "wide enum": lambda n: schema({"enum": [f"v{i}" for i in range(n)]}),
    "wide anyOf": lambda n: schema({"anyOf": [an_object({"const": i}) for i in range(n)]}),
    "wide tuple": lambda n: schema({"type": "array", "prefixItems": [{"type": "null"}] * n}),
    "wide rule": lambda n: lark("start: " + " | ".join(f'"w{i}"' for i in range(n))),
    "wide choice": lambda n: {"type": "choice", "choice": [f"c{i}" for i in range(n)]},
    "choice of prefixes": lambda n: {"type": "choice", "choice": ["a" * i + "b" for i in range(min(n, 2500))]},
    "long literal": lambda n: schema({"const": "ab" * n}),
    "long optional regex": lambda n: regex("x" + "a?b?" * n),
    "long optional pattern": lambda n: schema({"type": "string", "pattern": "^x" + "a?b?" * n}),
    "long repetition": lambda n: lark(f'start: ("a" "b"?){{{n},{2 * n}}}'),
    "long number": lambda n: schema(
        {"type": "number", "minimum": 10.0 ** -min(n, 300), "maximum": 10.0 ** min(n, 300)}
    ),
    "long substring": lambda n: lark("start: A", "A: %regex " + json.dumps({"substring_chars": "abaab" * n})),
    "chain of refs": lambda n: chain(n, lambda inner: inner, {"type": "null"}),
    "chain of objects": lambda n: chain(n, an_object, {"type": "null"}),
    "chain of allOf": lambda n: chain(n, lambda inner: {"allOf": [inner, {"type": "null"}]}, {}),
    "chain of rules": lambda n: rules(n, "start: r0", 'r{i}: "a" r{j} | "b"', 'r{i}: "c"'),
    "chain of terminals": lambda n: rules(n, 'start: "x" T0', 'T{i}: ("a" | T{j})* "b"', 'T{i}: "c"'),
    "chain of negations": lambda n: rules(n, 'start: "x" T0', 'T{i}: ~(T{j} "a") & /[ab]*/', 'T{i}: "a"'),
    "chain of gbnf rules": lambda n: rules(min(n, 600), "root ::= r0", 'r{i} ::= "a" r{j}', 'r{i} ::= "c"'),
    "cycle of refs": lambda n: chain(n, lambda inner: inner, ref(0)),
    "cycle of allOf": lambda n: chain(n, lambda inner: {"allOf": [inner, an_object(inner)]}, ref(0)),
    "cycle of rules": lambda n: rules(n, "start: r0", 'r{i}: r{j} | "b" r{i} | "c"', "r{i}: r0"),
    "cycle of terminals": lambda n: rules(min(n, 200), "start: T0", 'T{i}: "a" T{j}', "T{i}: T0"),
    "doubling terminals": lambda n: rules(n.bit_length(), 'start: "x" T0', "T{i}: T{j} T{j}", "T{i}: /a?b?/"),
    "doubling anyOf": lambda n: chain(min(n, 60), lambda inner: {"anyOf": [inner, an_object(inner)]}, {}),
}


def walk(compiler, response_format, vocab, rng):
    """Two requests, since a batch is computed on other threads than a lone mask."""
    matchers, tokens = [compiler.matcher(response_format) for _ in "12"], [-1, -1]
    masks = np.zeros((2, -(-vocab // 32)), np.int32)
    for _ in range(6):
        failures, late = compiler.fill_masks(matchers, tokens, [0, 1], masks, timeout=60)
        if failures or late:
            return "failed"
        tokens = [rng.choice(np.flatnonzero(np.unpackbits(row.view(np.uint8), bitorder="little"))) for row in masks]
    return "answered"


if __name__ == "__main__":
    vocab, eos, seed, largest = map(int, sys.argv[2:])
    compiler, rng = GrammarCompiler(sys.argv[1], vocab, [eos]), random.Random(seed)
    for name, shape in SHAPES.items():
        for size in (3, int(math.exp(rng.uniform(math.log(largest / 20), math.log(largest))))):
            try:
                outcome = walk(compiler, shape(size), vocab, rng)
            except ValueError as error:
                outcome = f"refused: {str(error)[:200]}"
            print(json.dumps([name, size, outcome]), flush=True)
