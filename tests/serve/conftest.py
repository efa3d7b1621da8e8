from contextlib import ExitStack
from functools import cache

import pytest

from tests.pipeline.support import open_pipeline
from tests.serve.support import Scripted, serving
from tests.support.scripted import write_scripted
from tests.support.serving import SMALL
from tests.text.families import EOS, FAMILIES, TAGS, write_tokenizer
from tmcy import ChatTemplateConfig, Pipeline, pipeline
from tmcy.text.chat_template import ChatTemplate


@pytest.fixture(scope="module")
def pipe(tiny_chat):
    with open_pipeline(tiny_chat) as opened:
        yield opened


@pytest.fixture(scope="module")
def served(pipe):
    with serving(pipe) as server:
        yield server


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    """Gives a server of the scripted model, under a family's template and with these settings."""
    directory = tmp_path_factory.mktemp("scripted")
    write_tokenizer(directory, TAGS)
    with pipeline(write_scripted(directory, EOS), SMALL | {"device": "cpu"}) as base, ExitStack() as servers:

        @cache
        def server(family="hermes", **settings):
            template = ChatTemplate(base.tokenizer, ChatTemplateConfig(jinja=FAMILIES[family].template))
            served = servers.enter_context(serving(Pipeline(base.engine, base.tokenizer, template), **settings))
            return Scripted(**vars(served), header=FAMILIES[family].header)

        yield server
