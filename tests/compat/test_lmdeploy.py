"""The imports and calls that programs written for LMDeploy make."""

import asyncio

import pytest
from transformers import AutoTokenizer

import tmcy
from tests.pipeline.support import saying
from tests.text.forms import write_form
from tmcy import Tokenizer, pipeline
from tmcy.messages import GenerationConfig, QuantPolicy, Response, TurbomindEngineConfig
from tmcy.model import MODELS, BaseChatTemplate, ChatTemplateConfig
from tmcy.text.chat_template import ChatTemplate

ENGINE = TurbomindEngineConfig(device="cpu", session_len=256, cache_max_entry_count=8, quant_policy=QuantPolicy.INT8)
HI = {"role": "user", "content": "hi"}


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(MODELS, "module_dict", {})

    @MODELS.register_module(name="brief")
    class Brief(BaseChatTemplate):
        def __init__(self, meta_instruction="Be brief", stop_words=("!",)):
            markers = {"system": "S:", "eosys": "|", "user": "U:", "eoh": "|", "assistant": "A:", "eoa": "."}
            super().__init__(meta_instruction=meta_instruction, stop_words=stop_words, separator="|", **markers)

    @MODELS.register_module()
    class Loud(Brief):
        def messages2prompt(self, messages, times=1, **variables):
            return super().messages2prompt(messages).upper() * times


def test_every_config_of_the_package_is_in_messages():
    configs = {name for name in tmcy.__all__ if name.endswith("Config")} - {"ChatTemplateConfig"}
    assert configs <= set(tmcy.messages.__all__)


def test_a_registered_template_makes_the_prompt_and_gives_the_stops(tiny_chat):
    with pipeline(tiny_chat.path, ENGINE, chat_template_config=ChatTemplateConfig("brief")) as pipe:
        assert "".join(piece.text for piece in pipe.stream_infer([HI], gen_config=saying("Yes! No"))) == "Yes"
        response = pipe.batch_infer("hi", GenerationConfig(max_new_tokens=1))
        assert response.input_token_len == len(pipe.tokenizer.encode("S:Be brief|U:hi|A:"))
        assert isinstance(asyncio.run(pipe.async_batch_infer("hi", saying("a"))), Response)


def test_a_class_takes_the_configs_fields_and_may_render_as_it_likes(tiny_chat):
    tokenizer, answer = Tokenizer(tiny_chat.path), {"role": "assistant", "content": "ho"}
    brief = ChatTemplate(tokenizer, ChatTemplateConfig("brief", meta_instruction="No"))
    assert brief.render([HI, answer, HI, answer]) == "S:No|U:hi|A:ho.|U:hi|A:ho"
    assert ChatTemplate(tokenizer, ChatTemplateConfig("Loud")).render([HI], times=2) == "S:BE BRIEF|U:HI|A:" * 2
    with pytest.raises(ValueError, match="refused the conversation.*alien"):
        brief.render([HI, {"role": "alien", "content": ""}])
    with pytest.raises(ValueError, match="sanitize_control_tokens does not work"):
        ChatTemplate(tokenizer, ChatTemplateConfig("brief", sanitize_control_tokens=True))


def test_code_llamas_capabilities(tiny_chat):
    def template(capability):
        return ChatTemplate(Tokenizer(tiny_chat.path), ChatTemplateConfig("codellama", capability=capability))

    assert (template("python").wrap("hi"), template("chat").wrap("hi")) == ("hi", [HI])
    infilling = template("infilling")
    assert (infilling.wrap("a<FILL>b"), infilling.config.stop_words) == ("<PRE> a <SUF>b <MID>", ["<EOT>"])
    with pytest.raises(ValueError, match="needs one <FILL>"):
        infilling.wrap("a")


def test_a_template_config_goes_through_json(tmp_path):
    config = ChatTemplateConfig("mine", user="Ü:", assistant="A:", stop_words=["."])
    text = config.to_json(tmp_path / "template.json")
    assert ChatTemplateConfig.from_json(text) == ChatTemplateConfig.from_json(tmp_path / "template.json") == config


def test_the_tokenizer_stands_alone(tmp_path):
    ours, theirs = Tokenizer(str(write_form(tmp_path, "llama2"))), AutoTokenizer.from_pretrained(tmp_path)
    ids = theirs.encode("the user")
    assert (ours.encode("the user"), ours.encode("the user", add_bos=False)) == (ids, ids[1:])
    assert (ours.decode(ids), ours.decode(ids, offset=2)) == ("the user", " user")
    assert (ours.bos_token_id, ours.eos_token_id, ours.vocab_size) == (1, 2, theirs.vocab_size)
    assert ours(["the user"]).input_ids == [ids] and ours.get_vocab() == theirs.get_vocab()
