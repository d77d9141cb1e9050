"""A scripted model that reasons and calls tools, and one way to ask it in every chat protocol."""

import json
from dataclasses import dataclass, field
from typing import Literal

import pydantic

from harness import Server
from scripted import SCRIPTS, Scripted

# Like the strictest real ones, it takes only a leading system message, and only objects as arguments.
AGENT_TEMPLATE = """\
{% if reasoning_effort is defined %}Effort: {{ reasoning_effort }}
{% endif %}
{% for tool in tools or [] %}
{{ tool | tojson }}
{% endfor %}
{% for message in messages %}
{% if message.role == 'system' and not loop.first %}{{ raise_exception('late system') }}{% endif %}
<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{ message.content | trim }}{% for call in message.tool_calls or [] %}
<tool_call>
<function={{ call.function.name }}>
{% for key, value in call.function.arguments | items %}
<parameter={{ key }}>
{{ value }}
</parameter>
{% endfor %}
</function>
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}
{% endif %}"""


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Rome"]
    days: Literal[1, 2]


def said(*pairs):
    return [{"role": role, "content": text} for role, text in pairs]


def call(name, **arguments):
    """The pieces of a call."""
    parameters = [f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items()]
    return ["<tool_call>\n", f"<function={name}>\n", *parameters, "</function>\n", "</tool_call>"]


PLAN = "Let me see."
THINK = ["<think>", "Let me", " see.", "</think>", "\n\n"]
OSLO = {"city": "Oslo", "days": 2}
ROME = {"city": "Rome"}
TYPED = {"code": "007", "count": 10, "text": "    indented\n"}
LONG_TEXT = "A line of a long file. " * 20
PATCH = "*** Begin Patch\n*** End Patch"
AGENT_SCRIPTS = {
    **SCRIPTS,
    "think": [*THINK, "It is", " sunny."],
    "call": [*THINK, "Checking.", "\n", *call("weather", **OSLO)],
    "calls": [*call("weather", **OSLO), "\n", *call("weather", **ROME)],
    "typed": call("edit", **TYPED),
    "long": [
        *call("edit")[:2],
        "<parameter=text>\n",
        LONG_TEXT,
        LONG_TEXT,
        "\n</parameter>\n",
        *call("edit")[2:],
    ],
    "patch": call("apply_patch", input=PATCH),
    "thought-call": ["<think>", "Go. ", *call("weather", **OSLO)],
    "second-thought": ["<think>", *call("weather", **OSLO), "</think>", "\n", *call("weather", **ROME)],
    "json": [*THINK, '{"city": ', '"Oslo", ', '"days": 2}'],
}
WEATHER = {
    "name": "weather",
    "description": "The forecast.",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string", "enum": ["Oslo", "Rome"]},
            "days": {"type": "integer", "minimum": 1, "maximum": 7},
        },
        "required": ["city"],
        "additionalProperties": False,
    },
}
EDIT = {
    "name": "edit",
    "description": "Changes a file.",
    "parameters": {
        "type": "object",
        "properties": {"code": {"type": "string"}, "count": {"type": "integer"}, "text": {"type": "string"}},
    },
}
HI = [{"role": "user", "content": "Hi"}]
PATHS = {
    "chat": "/v1/chat/completions",
    "responses": "/v1/responses",
    "anthropic": "/v1/messages",
    "ollama": "/api/chat",
}


def as_functions(*tools):
    return [{"type": "function", "function": tool} for tool in tools]


def request_body(protocol, messages=HI, *, stream=False, tools=(), stop=None, max_tokens=500, **sampling):
    """The same request in the words of `protocol`. Messages have only a role and a text."""
    body = {"model": "any", "stream": stream}
    if protocol == "ollama":
        options = {"num_predict": max_tokens, "stop": stop, **sampling}
        return {**body, "messages": messages, "tools": as_functions(*tools), "options": options}
    body |= sampling
    if protocol == "chat":
        return {
            **body,
            "messages": messages,
            "tools": as_functions(*tools),
            "stop": stop,
            "max_tokens": max_tokens,
        }
    if protocol == "responses":
        tools = [{"type": "function", **tool} for tool in tools]
        return {**body, "input": messages, "tools": tools, "stop": stop, "max_output_tokens": max_tokens}
    tools = [
        {"name": t["name"], "description": t["description"], "input_schema": t["parameters"]} for t in tools
    ]
    return {**body, "messages": messages, "tools": tools, "stop_sequences": stop, "max_tokens": max_tokens}


def stream_events(body):
    """The JSON of each server-sent event, or of each line."""
    lines = [line.removeprefix(b"data: ") for line in body.split(b"\n")]
    return [json.loads(line) for line in lines if line.startswith(b"{")]


def error_message(protocol, body):
    """Asserts that `body` is an error in the shape of `protocol`."""
    error = body["error"]
    if protocol == "ollama":
        assert isinstance(error, str)
        return error
    if protocol == "anthropic":
        assert (body["type"], set(error)) == ("error", {"type", "message"})
    else:
        assert set(error) == {"message", "type", "param", "code"}
    return error["message"]


@dataclass
class Answer:
    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)  # [name, arguments]
    cut: bool = False


def read_chat(events, answer):
    for choice in (choice for event in events for choice in event["choices"]):
        message = choice.get("message") or choice["delta"]
        answer.text += message.get("content") or ""
        answer.reasoning += message.get("reasoning_content", "")
        for entry in message.get("tool_calls", []):
            if "id" in entry:
                answer.calls.append([entry["function"]["name"], ""])
            answer.calls[entry.get("index", -1)][1] += entry["function"]["arguments"]
        answer.cut = choice["finish_reason"] == "length"


def read_responses(events, answer):
    for event in events:
        kind = event.get("type", "").removeprefix("response.")
        for item in [event["item"]] if kind == "output_item.added" else event.get("output", []):
            text = "".join(part["text"] for part in item.get("content", []))
            if item["type"] == "function_call":
                answer.calls.append([item["name"], item["arguments"]])
            answer.text += text * (item["type"] == "message")
            answer.reasoning += text * (item["type"] == "reasoning")
        answer.text += event["delta"] if kind == "output_text.delta" else ""
        answer.reasoning += event["delta"] if kind == "reasoning_text.delta" else ""
        if kind == "function_call_arguments.delta":
            answer.calls[-1][1] += event["delta"]
    answer.cut = events[-1].get("response", events[-1])["status"] == "incomplete"


def read_anthropic(events, answer):
    for event in events:
        for block in event.get("content") or [event.get("content_block") or event.get("delta", {})]:
            answer.text += block.get("text", "")
            answer.reasoning += block.get("thinking", "")
            if block.get("type") == "tool_use":
                answer.calls.append([block["name"], json.dumps(block["input"]) if block["input"] else ""])
            if "partial_json" in block:
                answer.calls[-1][1] += block["partial_json"]
        answer.cut |= event.get("delta", event).get("stop_reason") == "max_tokens"


def read_ollama(events, answer):
    for message in (event["message"] for event in events):
        answer.text += message["content"]
        answer.reasoning += message.get("thinking", "")
        for function in (entry["function"] for entry in message.get("tool_calls", [])):
            answer.calls.append([function["name"], json.dumps(function["arguments"])])
    answer.cut = events[-1]["done_reason"] == "length"


READERS = {"chat": read_chat, "responses": read_responses, "anthropic": read_anthropic, "ollama": read_ollama}


def read_answer(protocol, body, stream):
    """Arguments that are not whole are None."""
    answer = Answer()
    READERS[protocol](stream_events(body) if stream else [json.loads(body)], answer)
    for entry in answer.calls:
        try:
            entry[1] = json.loads(entry[1])
        except json.JSONDecodeError:
            entry[1] = None
    return answer


@dataclass
class Agent:
    server: Server
    model: Scripted

    def play(self, script):
        """The fields that select a script, in any protocol."""
        return {"logit_bias": self.model.play(script)}

    def ask(self, protocol, script, messages=HI, **fields):
        """Asks twice, and asserts that the stream equals the whole reply."""
        answers = []
        for stream in (False, True):
            body = request_body(protocol, messages, stream=stream, **self.play(script), **fields)
            reply = self.server.post(PATHS[protocol], body)
            assert reply.status == 200, reply.body
            answers.append(read_answer(protocol, reply.body, stream))
        assert answers[0] == answers[1]
        return answers[0]

    def prompt(self, messages=HI, **fields):
        reply = self.server.post("/apply-template", {"messages": messages, **fields})
        assert reply.status == 200, reply.body
        return reply.json()["prompt"]

    def count(self, messages=HI, **fields):
        """The tokens of the prompt for a request to OpenAI's chat route."""
        reply = self.server.post(PATHS["chat"], {"messages": messages, "max_tokens": 1, **fields})
        assert reply.status == 200, reply.body
        return reply.json()["usage"]["prompt_tokens"]
