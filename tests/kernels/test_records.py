"""The records that Python, Cython and CUDA share have the same fields at the same offsets. No GPU is needed."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

import tmcy.runtime
from tmcy.backend import layouts
from tmcy.backend.gpu import compiler
from tmcy.backend.gpu.compiler import SOURCES, Target, Variant, compile_variant

IN_CYTHON = {
    "Row": layouts.ROW,
    "Token": layouts.TOKEN,
    "DecodeWork": layouts.DECODE_WORK,
    "PrefillWork": layouts.PREFILL_WORK,
    "SharedWork": layouts.SHARED_WORK,
    "SharedPrefix": layouts.SHARED_PREFIX,
    "RecurrentWork": layouts.RECURRENT_WORK,
    "Sample": layouts.SAMPLE,
    "SampledToken": layouts.SAMPLED_TOKEN,
    "Logprob": layouts.LOGPROB,
}
IN_CUDA = IN_CYTHON | {"Settings": layouts.SETTINGS, "Rule": layouts.RULE}
CONSTANTS = ("BLOCK_TOKENS", "PREFILL_TILE", "PADDING")
RUNTIME_CONSTANTS = (*CONSTANTS, "MAX_DRAFTS", "SHARED_WAVES", "SHARED_RUNS_PER_SLOT")


def claims(records, name_of):
    """C++ expressions that are true if each struct is laid out as its dtype is."""
    for name, dtype in records.items():
        struct = name_of(name)
        yield f"sizeof({struct}) == {dtype.itemsize}"
        for field, (kind, offset) in dtype.fields.items():
            yield f"__builtin_offsetof({struct}, {field}) == {offset} && sizeof({struct}::{field}) == {kind.itemsize}"
            yield f"(decltype({struct}::{field})(0.5) != 0) == {str(kind.kind == 'f').lower()}"


def test_the_runtime_agrees_with_python(tmp_path):
    """Cython writes the C++ of its structs, and the compiler checks them."""
    from Cython.Compiler.Main import compile as translate

    source = tmp_path / "probe.pyx"
    uses = "".join(f"cdef records.{name} one_{name}\n" for name in IN_CYTHON)
    source.write_text(f"from tmcy.runtime cimport records\n{uses}")
    root = str(Path(tmcy.runtime.__file__).parents[2])
    code = Path(translate(str(source), cplus=True, language_level=3, include_path=[root]).c_file).read_text()
    prefix = "__pyx_t_4tmcy_7runtime_7records_"
    structs = re.findall(rf"struct {prefix}(?:{'|'.join(IN_CYTHON)}) {{[^}}]*}};", code)
    constants = re.search(r"enum +{[^}]*records_BLOCK_TOKENS[^}]*};", code)[0].replace("__pyx_e_", "__pyx_t_")
    facts = [
        *claims(IN_CYTHON, prefix.__add__),
        *(f"{prefix}{name} == {getattr(layouts, name)}" for name in RUNTIME_CONSTANTS),
    ]
    program = "\n".join(["#include <stdint.h>", constants, *structs, *(f"static_assert({fact});" for fact in facts)])
    command = ["c++", "-std=c++17", "-fsyntax-only", "-x", "c++", "-"]
    result = subprocess.run(command, input=program, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("swapped", [False, True])
def test_the_kernels_agree_with_python(tmp_path, monkeypatch, swapped):
    sources = shutil.copytree(SOURCES, tmp_path / "cuda")
    monkeypatch.setenv("TMCY_CACHE_DIR", str(tmp_path / "cache"))
    records = IN_CUDA | ({"Token": layouts._int_record("position", "slot", "rope_length")} if swapped else {})
    facts = [fact.replace("__builtin_offsetof", "OFFSET") for fact in claims(records, str)]
    facts += [f"{name} == {getattr(layouts, name)}" for name in (*CONSTANTS, "MAX_RULES", "MAX_PREFIX_TOKENS")]
    facts += [f"{outcome.name} == {outcome.value}" for outcome in layouts.Outcome]
    head = '#include "common/layouts.cuh"\n#define OFFSET(type, field) __INTADDR__(&((type*)0)->field)\n'
    (sources / "probe.cu").write_text(head + "".join(f"static_assert({fact});\n" for fact in facts))
    if swapped:
        with pytest.raises(compiler.CompileError, match="static assertion"):
            compile_variant(Variant.of("probe.cu"), Target(90), sources)
    else:
        assert compile_variant(Variant.of("probe.cu"), Target(90), sources).exists()
