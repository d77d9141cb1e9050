"""Anthropic's routes, through the official client and as Claude Code uses them."""

from typing import Literal

import anthropic
import pydantic
import pytest
from anthropic.types import Message

from agent import HI, OSLO, PLAN, ROME, WEATHER, as_functions
from scripted import HELLO

TOOLS = [{"name": "weather", "description": WEATHER["description"], "input_schema": WEATHER["parameters"]}]


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Rome"]
    by_sea: bool


@pytest.fixture(scope="module")
def client(agent):
    return anthropic.Anthropic(base_url=agent.server.url, api_key="unused", max_retries=0)


@pytest.fixture(scope="module")
def create(agent, client):
    def create(script, messages=HI, max_tokens=500, **fields):
        extra = agent.play(script)
        return client.messages.create(
            model="any", messages=messages, max_tokens=max_tokens, extra_body=extra, **fields
        )

    return create


def prompt_tokens(message):
    usage = message.usage
    return usage.input_tokens + usage.cache_creation_input_tokens + usage.cache_read_input_tokens


def test_a_message(agent, client, create):
    message = create("think", system="Be brief.", thinking={"type": "adaptive"})
    Message.model_validate(message.to_dict())
    assert (message.content[0].thinking, message.content[1].text) == (PLAN, "It is sunny.")
    assert (message.stop_reason, message.stop_sequence, message.usage.output_tokens) == ("end_turn", None, 8)
    counted = client.messages.count_tokens(model="any", messages=HI, system="Be brief.").input_tokens
    assert prompt_tokens(message) == counted == agent.count([{"role": "system", "content": "Be brief."}, *HI])


def test_each_block_stops_before_the_next_starts(create):
    events = list(create("call", tools=TOOLS, stream=True))
    outline = [(e.type, getattr(e, "index", None)) for e in events if e.type != "content_block_delta"]
    blocks = [(f"content_block_{edge}", index) for index in range(3) for edge in ("start", "stop")]
    assert outline == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]


def test_a_tool_round_trip_with_the_stream_helper(agent, client, create):
    fields = {"model": "any", "max_tokens": 500, "tools": TOOLS, "extra_body": agent.play("call")}
    with client.messages.stream(messages=HI, **fields) as stream:
        assert "".join(stream.text_stream) == "Checking."
        first = stream.get_final_message()
    thinking, _, call = first.content
    assert (first.stop_reason, thinking.thinking, call.name, call.input) == (
        "tool_use",
        PLAN,
        "weather",
        OSLO,
    )

    result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": [{"type": "text", "text": "12 degrees"}],
    }
    history = [*HI, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = create("hello", history, tools=TOOLS)
    assert second.content[0].text == HELLO
    assert second.usage.cache_read_input_tokens >= prompt_tokens(first)

    calls = [{"id": "1", "function": {"name": "weather", "arguments": OSLO}}]
    turn = {"role": "assistant", "content": "Checking.", "reasoning_content": PLAN, "tool_calls": calls}
    same = [*HI, turn, {"role": "tool", "tool_call_id": "1", "content": "12 degrees"}]
    assert prompt_tokens(second) == agent.count(same, tools=as_functions(WEATHER))


@pytest.mark.parametrize(
    ("script", "choice", "inputs"),
    [
        ("calls", {"type": "auto"}, [OSLO, ROME]),
        ("calls", {"type": "any", "disable_parallel_tool_use": True}, [OSLO]),
        ("calls", {"type": "tool", "name": "weather"}, [OSLO]),
        ("calls", {"type": "none"}, []),
    ],
)
def test_tool_choice(create, script, choice, inputs):
    message = create(script, tools=TOOLS, tool_choice=choice)
    assert [block.input for block in message.content if block.type == "tool_use"] == inputs


def test_endings(create):
    stopped = create("count", stop_sequences=["TWO"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "ONE ",
        "stop_sequence",
        "TWO",
    )
    *_, delta, _ = create("count", stop_sequences=["TWO"], stream=True)
    assert (delta.delta.stop_sequence, delta.usage.output_tokens) == ("TWO", 2)
    assert create("count", max_tokens=1).stop_reason == "max_tokens"


def test_a_request_as_claude_code_sends_it(agent, client):
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    replayed = [{"type": "thinking", "thinking": "Hm.", "signature": ""}, text("Yes?")]
    message = client.beta.messages.create(
        model="any",
        max_tokens=16000,
        system=[text("x-anthropic-billing-header: cc_version=2.1; cch=1a2b;"), text("A"), text("B")],
        messages=[*HI, {"role": "assistant", "content": replayed}, *HI, {"role": "system", "content": "C"}],
        tools=[{"type": "web_search_20250305", "name": "web_search"}],
        thinking={"type": "disabled"},
        metadata={"user_id": "1"},
    )
    turn = {"role": "assistant", "content": "Yes?", "reasoning_content": "Hm."}
    same = [{"role": "system", "content": "A\n\nB"}, *HI, turn, *HI, {"role": "user", "content": "C"}]
    assert prompt_tokens(message) == agent.count(same, reasoning_effort="none")


def test_a_last_assistant_message_is_continued(agent, create):
    message = create("hello", [*HI, {"role": "assistant", "content": "Well:"}])
    assert (message.content[0].text, prompt_tokens(message)) == (HELLO, agent.count() + len("Well:"))


def test_structured_output(client):
    message = client.messages.parse(
        model="any", max_tokens=200, messages=HI, output_format=Place, thinking={"type": "disabled"}
    )
    assert isinstance(message.parsed_output, Place)


def test_models(client):
    assert [model.id for model in client.models.list()] == ["scripted"]


def test_errors(client, create):
    with pytest.raises(anthropic.BadRequestError, match="max_tokens") as refusal:
        create("hello", max_tokens=-2)
    assert refusal.value.body["error"]["type"] == "invalid_request_error"
    with pytest.raises(anthropic.NotFoundError) as refusal:
        client.messages.batches.list()
    assert refusal.value.body["error"]["type"] == "not_found_error"
