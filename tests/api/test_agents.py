"""Agent frameworks finish a task of several turns, and find each earlier turn in the prefix cache."""

import asyncio

import agents
import anthropic
import openai
import pydantic_ai
import pytest
from pydantic import BaseModel
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from tests.api.scripted import xml_call

TASK = "Which is higher, Cork or Brest?"


class Answer(BaseModel):
    port: str


def tide(port: str, days: int) -> str:
    """Tells the tide."""
    return f"{len(port) * days} m at {port}"


def script(answer):
    def reply(prompt):
        if "10 m at Brest" in prompt:
            return f"Done.\n</think>\n\n{answer}"
        port = "Brest" if "8 m at Cork" in prompt else "Cork"
        return f"Now {port}.\n</think>\n\n{xml_call('tide', port=port, days=2)}"

    return reply


def instructions(kind):
    """They differ from the start, so that no test finds another's prompts in the cache."""
    return f"{kind.__name__}: " + "Tell the tides, and nothing else. " * 30


def check_turns(model):
    assert len(model.prompts) == 3 and min(model.cached_shares[1:]) > 0.9


@pytest.mark.parametrize("kind", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_openai_agents(model, url, kind):
    agents.set_tracing_disabled(True)  # or it would send traces to OpenAI
    model.follow(script('{"port": "Brest"}'))

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
            tools = [agents.function_tool(tide)]
            agent = agents.Agent(
                "tides",
                instructions=instructions(kind),
                model=kind("scripted", client),
                tools=tools,
                output_type=Answer,
            )
            result = agents.Runner.run_streamed(agent, TASK)
            async for _ in result.stream_events():
                pass
            return result.final_output

    assert asyncio.run(run()) == Answer(port="Brest")
    check_turns(model)


@pytest.mark.parametrize("kind", [OpenAIChatModel, OpenAIResponsesModel, AnthropicModel])
def test_pydantic_ai(model, url, kind):
    model.follow(script(xml_call("final_result", port="Brest")))

    async def run():
        if kind is AnthropicModel:
            client = anthropic.AsyncAnthropic(base_url=url, api_key="none", max_retries=0)
            provider = AnthropicProvider(anthropic_client=client)
        else:
            client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
            provider = OpenAIProvider(openai_client=client)
        agent = pydantic_ai.Agent(
            kind("scripted", provider=provider), instructions=instructions(kind), tools=[tide], output_type=Answer
        )
        async with client:
            return (await agent.run(TASK)).output

    assert asyncio.run(run()) == Answer(port="Brest")
    check_turns(model)
