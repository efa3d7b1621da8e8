import json
import shutil
import socket

import pytest

from tests.pipeline.support import open_pipeline
from tmcy import GenerationConfig, __version__
from tmcy.cli import check_env, requirements


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "required: command"),
        (["genrate"], "invalid choice"),
        (["generate", "MODEL"], "either a PROMPT or --input"),
        (["generate", "MODEL", "hi", "--temprature", "1"], "unrecognized arguments"),
        (["generate", "MODEL", "hi", "--top-p", "2"], "top_p must be between 0 and 1"),
        (["generate", "MODEL", "hi", "--cp", "2"], "cp=2 is not implemented"),
        (["generate", "MODEL", "hi", "--deterministic", "--tp", "2"], "deterministic=True does not cover tensor"),
        (["generate", "MODEL", "hi", "--regex", "(ab"], "unclosed group"),
        (["generate", "MODEL", "🦜" * 100], "session_len is 256"),
        (["generate", "MODEL", "hi", "-n", "2"], "go with --input"),
        (["generate", "MODEL", "-i", "absent.txt"], "absent.txt: No such file"),
        (["generate", "MODEL", "-i", "-"], "holds no prompts"),
        (["generate", "./no/such/model", "hi"], "no directory"),
        (["chat", "MODEL", "--hf-overrides", "{"], "--hf-overrides, line 1"),
        (["serve", "MODEL", "--server-port", "70000"], "between 0 and 65535"),
        (["serve", "MODEL", "--api-keys", ""], "none of them empty"),
    ],
)
def test_a_mistake_gets_one_line(tmcy, model, arguments, complaint):
    status, out, err = tmcy(*[word for each in arguments for word in (model if each == "MODEL" else [each])])
    assert status in (1, 2) and out == ""
    assert complaint in err and err.count("\n") == 1


def test_a_port_in_use_is_reported_before_the_model_is_looked_for(tmcy):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"cannot listen on 127.0.0.1, port {port}" in tmcy("serve", "./absent", "--server-port", port).err


def test_config_files_are_read_as_saved_and_flags_override_them(tmcy, tiny_chat, tmp_path):
    engine, generation = tmp_path / "engine.json", tmp_path / "generation.json"
    engine.write_text('{\r\n"device": "cpu", "session_len": 8, "cache_max_entry_count": 4\r\n}\r\n', "utf-16")
    generation.write_text('{"response_format": {"type": "choice", "choice": ["a-b"]}}', "utf-8-sig")
    command = ["generate", tiny_chat.path, "hi", "--config", engine, "--gen-config", generation]
    assert "session_len is 8" in tmcy(*command).err
    assert tmcy(*command, "--session-len", "64").out == "a-b\n"
    assert tmcy(*command, "--session-len", "64", "--stop", "-").out == "a\n"
    engine.write_text('{"tp": 1,\n"sesion_len": 8}')
    assert "engine.json, line 2: unknown engine setting 'sesion_len'; did you mean" in tmcy(*command).err


def test_chat_remembers_until_end_and_survives_a_failed_turn(tmcy, model, tiny_chat):
    with open_pipeline(tiny_chat) as pipe:
        config = GenerationConfig(max_new_tokens=5)
        session = pipe.chat("two\nlines", pipe.chat("hi", gen_config=config), config)
    first, second = (answer for _, answer in session.history)
    typed = f"hi\r\n\n{'🦜' * 100}\ntwo\\\nlines\nend\nhi\nexit\nunread\n"
    status, out, err = tmcy("chat", *model, "--max-new-tokens", "5", stdin=typed.encode())
    assert (status, out) == (0, f"{first}\n{second}\n{first}\n")
    assert "session_len is 256" in err


def test_a_missing_extra_is_named_with_the_command_that_installs_it(tmcy, monkeypatch):
    monkeypatch.setattr(requirements, "find_spec", lambda module: None if module == "uvicorn" else object())
    monkeypatch.setattr(requirements.metadata, "requires", lambda _: ["numpy", 'uvicorn>=0.30; extra == "serve"'])
    monkeypatch.setattr(check_env, "_cuda_of_driver", lambda: 0)
    fix = "-m pip install 'uvicorn>=0.30'\n"
    assert tmcy("serve", "anything").err.endswith(fix)
    status, out, _ = tmcy("check-env")
    assert status == 0 and "missing uvicorn" in out and fix in out
    assert "cpu       ok      a test model ran" in out and "gpu       absent" in out


@pytest.mark.parametrize(
    ("cuda", "installed", "problem", "fix"),
    [
        (12, [], "CuPy is missing", "install '.[cuda12]'"),
        (13, [], "CuPy is missing", "install '.[cuda13]'"),
        (12, ["cupy-cuda13x"], "the driver supports CUDA 12", "uninstall -y cupy-cuda13x && "),
        (13, ["cupy-cuda12x", "cupy-cuda13x"], "overwrite each other", "uninstall -y cupy-cuda12x cupy-cuda13x && "),
    ],
)
def test_check_env_matches_cupy_to_the_driver(tmcy, monkeypatch, cuda, installed, problem, fix):
    monkeypatch.setattr(check_env, "_cuda_of_driver", lambda: cuda)
    monkeypatch.setattr(check_env, "why_unavailable", lambda: None if installed else "CuPy is missing")
    monkeypatch.setattr(check_env, "_version", lambda name: "14.0" if name in installed else None)
    monkeypatch.setattr(requirements.metadata, "requires", lambda _: [])
    status, out, _ = tmcy("check_env")
    assert status == 1 and problem in out and fix in out


@pytest.mark.gpu
def test_check_env_runs_a_model_on_the_gpu(tmcy):
    status, out, _ = tmcy("check-env")
    assert status == 0 and "gpu       ok" in out


def test_the_version_is_printed(tmcy):
    assert tmcy("--version")[:2] == (0, f"tmcy {__version__}\n")


@pytest.mark.parametrize(
    ("name", "change", "complaint"),
    [
        ("tokenizer_config.json", {"eos_token": 5}, "eos_token"),
        ("tokenizer_config.json", {"eos_token": ["a"]}, "eos_token"),
        ("tokenizer_config.json", {"added_tokens_decoder": 5}, "tokenizer"),
        (
            "tokenizer_config.json",
            {"chat_template": "{{ raise_exception('\x1b[2J\x9b\u202e') }}"},
            r"\x1b[2J\x9b\u202e",
        ),
        ("config.json", {"architectures": ["\x1b]0;title\x07"], "model_type": "\x1b[2J"}, "config.json"),
    ],
)
def test_a_hostile_checkpoint_gets_one_printable_line(tmcy, model, tmp_path, name, change, complaint):
    copy = shutil.copytree(model[0], tmp_path / "model")
    (copy / name).write_text(json.dumps(json.loads((copy / name).read_text()) | change))
    status, _, err = tmcy("generate", copy, *model[1:], "hi")
    assert status == 1 and complaint in err and err.removesuffix("\n").isprintable()


def test_vllms_spellings_work_outside_the_server_too(tmcy, model):
    assert (
        "session_len is 8" in tmcy("generate", *model, "Hello", "--max-model-len", 8, "-tp", 1, "--max-tokens", 1).err
    )
