"""OpenAI's Responses route, through the official client and as Codex uses it."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from agent import HI, OSLO, PATCH, PLAN, ROME, WEATHER, Place, as_functions, stream_events
from scripted import HELLO

TOOLS = [{"type": "function", "strict": False, **WEATHER}]
PATCH_TOOL = {
    "type": "custom",
    "name": "apply_patch",
    "description": "Edits files.",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: begin_patch"},
}


@pytest.fixture(scope="module")
def responses(agent):
    return agent.server.openai_client().responses


@pytest.fixture(scope="module")
def create(agent, responses):
    def create(script, input="Hi", **fields):
        return responses.create(model="any", input=input, extra_body=agent.play(script), **fields)

    return create


def space(name, *tools):
    return {"type": "namespace", "name": name, "description": f"All of {name}.", "tools": list(tools)}


def test_a_response(agent, create):
    response = create("think", instructions="Be brief.", reasoning={"effort": "low"})
    Response.model_validate(response.to_dict())
    assert [item.type for item in response.output] == ["reasoning", "message"]
    assert (response.status, response.output[0].content[0].text) == ("completed", PLAN)
    assert response.output_text == "It is sunny."
    same = [{"role": "system", "content": "Be brief."}, *HI]
    assert response.usage.input_tokens == agent.count(same, reasoning_effort="low")


@pytest.mark.parametrize("script", ["call", "patch"])
def test_every_event_is_complete_and_numbered(agent, script):
    body = {"input": "Hi", "stream": True, "tools": [*TOOLS, PATCH_TOOL], **agent.play(script)}
    raw = agent.server.post("/v1/responses", body).body
    events = [
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event) for event in stream_events(raw)
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [line[7:] for line in raw.decode().split("\n") if line.startswith("event: ")] == [
        e.type for e in events
    ]
    assert events[-1].response.output == [e.item for e in events if e.type == "response.output_item.done"]


def test_the_stream_helper(agent, responses):
    with responses.stream(model="any", input="Hi", tools=TOOLS, extra_body=agent.play("call")) as stream:
        snapshots = {event.type: event.snapshot for event in stream if hasattr(event, "snapshot")}
        final = stream.get_final_response()
    assert snapshots["response.output_text.delta"] == final.output_text == "Checking."
    assert json.loads(snapshots["response.function_call_arguments.delta"]) == OSLO
    assert [item.type for item in final.output] == ["reasoning", "message", "function_call"]


def test_a_tool_round_trip_gives_the_prompt_that_chat_does(agent, create):
    first = create("call", tools=TOOLS)
    call = first.output[-1]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "12 degrees"}
    second = create("hello", [*HI, *first.output, result], tools=TOOLS)
    assert second.output_text == HELLO
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens

    calls = [{"id": "1", "function": {"name": "weather", "arguments": OSLO}}]
    turn = {"role": "assistant", "content": "Checking.", "reasoning_content": PLAN, "tool_calls": calls}
    same = [*HI, turn, {"role": "tool", "tool_call_id": "1", "content": "12 degrees"}]
    assert second.usage.input_tokens == agent.count(same, tools=as_functions(WEATHER))


def test_a_namespaces_members_reach_the_prompt_and_come_back_in_it(agent, create):
    response = create("calls", tools=[space("maps", *TOOLS), {"type": "web_search"}])
    assert [(item.namespace, item.name, json.loads(item.arguments)) for item in response.output] == [
        ("maps", "weather", OSLO),
        ("maps", "weather", ROME),
    ]
    flat = {**WEATHER, "description": "[maps: All of maps.] The forecast."}
    assert response.usage.input_tokens == agent.count(tools=as_functions(flat))


def test_members_with_the_same_name_stay_apart(create):
    tools = [space("maps", *TOOLS), space("mcp__sky__", *TOOLS)]
    (call,) = create(
        "hello",
        tools=tools,
        tool_choice={"type": "function", "name": "mcp__sky__weather"},
        reasoning={"effort": "none"},
    ).output
    assert (call.namespace, call.name) == ("mcp__sky__", "weather")


def test_a_custom_tool_round_trip(create):
    (call,) = create("patch", tools=[PATCH_TOOL]).output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "apply_patch", PATCH)
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done."}
    counts = [
        create(
            "hello", [*HI, {**call.to_dict(), "input": text}, result], tools=[PATCH_TOOL]
        ).usage.input_tokens
        for text in ("a", "abc")
    ]
    assert counts[1] == counts[0] + 2


def test_a_request_as_codex_sends_it(agent, create):
    def message(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    items = [
        message("developer", "B"),
        message("developer", "C"),
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "x"},
        {"type": "web_search_call", "status": "completed"},
        message("user", "Hi"),
    ]
    fields = {"instructions": "A", "store": False, "include": ["reasoning.encrypted_content"]}
    response = create("hello", items, prompt_cache_key="k", max_output_tokens=10**6, **fields)
    assert response.usage.input_tokens == agent.count([{"role": "system", "content": "A\n\nB\n\nC"}, *HI])


def test_a_cut_answer_is_incomplete(create):
    *_, last = create("hello", max_output_tokens=2, stream=True)
    assert last.type == "response.incomplete"
    for response in (last.response, create("hello", max_output_tokens=2)):
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert (response.output[0].status, response.output_text) == ("incomplete", "Hello there,")


@pytest.mark.parametrize(
    ("script", "fields", "tokens"),
    [
        ("think", {}, ["It is", " sunny."]),
        ("call", {"tools": TOOLS}, ["Checking."]),
        ("count", {"stop": [" TWO FOUR"]}, ["ONE", " TWO", " THREE"]),
        ("count", {"stop": ["O THREE"]}, ["ONE", " TWO"]),
        ("emoji", {}, ["Smile ", r"bytes:\xf0\x9f", r"bytes:\x98\x80"]),
    ],
)
def test_logprobs_are_those_of_the_answers_tokens(agent, script, fields, tokens):
    body = {"input": "Hi", "top_logprobs": 2, **agent.play(script), **fields}
    response = agent.server.post("/v1/responses", body).json()
    Response.model_validate(response)
    (entries,) = [item["content"][0]["logprobs"] for item in response["output"] if item["type"] == "message"]
    assert [entry["token"] for entry in entries] == tokens

    body = {"messages": HI, "logprobs": True, "top_logprobs": 2, **agent.play(script)}
    in_chat = agent.server.post("/v1/chat/completions", body).json()["choices"][0]["logprobs"]["content"]
    assert entries == [entry for entry in in_chat if entry["token"] in tokens]

    body = {"input": "Hi", "top_logprobs": 2, "stream": True, **agent.play(script), **fields}
    events = stream_events(agent.server.post("/v1/responses", body).body)
    deltas = [event for event in events if event["type"] == "response.output_text.delta"]
    assert [entry for event in deltas for entry in event["logprobs"]] == entries


def test_include_asks_for_logprobs(create):
    def logprobs(**fields):
        return create("hello", **fields).output[0].content[0].logprobs

    assert logprobs(top_logprobs=0) == []
    assert [entry.top_logprobs for entry in logprobs(include=["message.output_text.logprobs"])] == [[]] * 3


def test_structured_output(responses):
    response = responses.parse(model="any", input="Hi", text_format=Place, reasoning={"effort": "none"})
    assert isinstance(response.output_parsed, Place)


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"input": []}, "input"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input[0].type"),
    ],
)
def test_errors(create, fields, field):
    with pytest.raises(openai.BadRequestError) as refusal:
        create("hello", **fields)
    assert refusal.value.param == field
