"""Whole tool loops in two agent frameworks, on their default APIs."""

import asyncio
from typing import Literal

import agents
import openai
import pydantic
import pydantic_ai
import pytest

from tests.text.families import calling


class Forecast(pydantic.BaseModel):
    warm: bool


@pytest.fixture
def served(scripted, monkeypatch):
    served = scripted()
    served.say(calling(("weather", {"unit": "°F"}), reasoning_content="Hm."), after_result='{"warm": true}')
    for vendor, url in (("OPENAI", f"{served.url}/v1"), ("ANTHROPIC", served.url)):
        monkeypatch.setenv(f"{vendor}_BASE_URL", url)
        monkeypatch.setenv(f"{vendor}_API_KEY", "key")
    agents.set_tracing_disabled(True)
    agents.set_default_openai_client(openai.AsyncOpenAI(), use_for_tracing=False)  # one for each event loop
    return served


@pytest.fixture
def asked():
    return []


@pytest.fixture
def weather(asked):
    def weather(unit: Literal["C", "°F"]) -> str:
        """Looks out of the window."""
        asked.append(unit)
        return "sunny"

    return weather


@pytest.mark.parametrize("stream", [False, True])
def test_openai_agents(served, weather, asked, stream):
    agent = agents.Agent("Forecaster", model="tiny", tools=[agents.function_tool(weather)], output_type=Forecast)

    async def run():
        if not stream:
            return await agents.Runner.run(agent, "Hello")
        result = agents.Runner.run_streamed(agent, "Hello")
        assert [event async for event in result.stream_events()]
        return result

    result = asyncio.run(run())
    assert (asked, result.final_output) == (["°F"], Forecast(warm=True))
    kinds = [item.type for item in result.new_items]
    assert kinds == ["reasoning_item", "tool_call_item", "tool_call_output_item", "message_output_item"]


def test_openai_agents_with_a_namespace(served, weather, asked):
    served.say(calling(("sky__weather", {"unit": "°F"})), after_result="Warm.")
    tools = agents.tool_namespace(name="sky", description="What is above.", tools=[agents.function_tool(weather)])
    result = asyncio.run(agents.Runner.run(agents.Agent("Forecaster", model="tiny", tools=tools), "Hello"))
    assert (asked, result.final_output) == (["°F"], "Warm.")


def test_openai_agents_with_a_custom_tool(served, weather, asked):
    served.say(calling(("look", {"input": 'up\n"now"'})), after_result="Warm.")
    tool = agents.CustomTool("look", "Looks.", lambda context, text: weather(text))
    result = asyncio.run(agents.Runner.run(agents.Agent("Forecaster", model="tiny", tools=[tool]), "Hello"))
    assert (asked, result.final_output) == (['up\n"now"'], "Warm.")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ["openai", "openai-chat", "anthropic"])
def test_pydantic_ai(served, weather, asked, api, stream):
    agent = pydantic_ai.Agent(f"{api}:tiny", tools=[weather], instructions="Be brief.")

    seen = []

    async def read(context, events):
        seen.extend([event async for event in events])

    result = asyncio.run(agent.run("Hello", event_stream_handler=read if stream else None))
    assert (asked, result.output) == (["°F"], '{"warm": true}') and bool(seen) == stream


@pytest.mark.parametrize("api", ["openai", "anthropic"])
def test_pydantic_ai_gets_a_typed_result_through_a_forced_call(served, weather, asked, api):
    thought = calling(("weather", {"unit": "°F"}), reasoning_content="Hm.")
    served.say(thought, after_result=calling(("final_result", {"warm": True})))
    result = asyncio.run(pydantic_ai.Agent(f"{api}:tiny", tools=[weather], output_type=Forecast).run("Hello"))
    assert (asked, result.output) == (["°F"], Forecast(warm=True))
