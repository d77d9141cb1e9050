"""OpenAI's routes, through the official client."""

import math
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from agent import HI
from harness import MODELS
from scripted import END_OF_TEXT, HELLO

# The client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

RAW_HI = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def client(serve_for_module, scripted):
    return serve_for_module(scripted.path, "--set", "model.context=256").openai_client()


@pytest.fixture(scope="module", params=["none", "emulated"])
def random_client(request, serve_for_module):
    """A model with random weights, whose replies depend on every token of the prompt."""
    settings = ["--set", f"gpu.devices={request.param}", "--set", "server.parallel=4"]
    return serve_for_module(MODELS / "mixtral.gguf", *settings).openai_client()


def chat(client, messages=HI, **fields):
    return client.chat.completions.create(model="any", messages=messages, **fields)


def complete(client, prompt="Hi", **fields):
    return client.completions.create(model="any", prompt=prompt, **fields)


def test_models(client):
    assert [model.id for model in client.models.list()] == ["scripted"]
    assert client.models.retrieve("org/any name").id == "org/any name"


def test_chat(client):
    reply = chat(client, max_completion_tokens=32000)
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", HELLO, "stop")
    usage = reply.usage
    assert usage.prompt_tokens == complete(client, RAW_HI).usage.prompt_tokens == 21
    assert (usage.completion_tokens, usage.total_tokens, usage.prompt_tokens_details.cached_tokens) == (
        4,
        25,
        0,
    )
    assert (reply.timings["prompt_n"], reply.timings["predicted_n"]) == (21, 4)
    assert reply.timings["prompt_ms"] > 0 < reply.timings["predicted_ms"]


def test_chat_stream(client):
    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True})
    choices = [chunk.choices[0] for chunk in chunks]
    assert [choice.delta.role for choice in choices] == ["assistant", None, None, None, None]
    assert [choice.delta.content for choice in choices] == ["", "Hello", " there,", " friend.", None]
    assert [choice.finish_reason for choice in choices] == [None, None, None, None, "stop"]
    assert (last.choices, last.usage.completion_tokens) == ([], 4)
    assert {chunk.id for chunk in chunks} == {last.id}


@pytest.mark.parametrize(
    ("script", "fields", "text", "reason"),
    [
        ("emoji", {}, "Smile 😀", "stop"),
        ("emoji", {"max_tokens": 2}, "Smile \ufffd", "length"),
        ("broken", {}, "Cut \ufffd==", "stop"),
        ("count", {"stop": "O TH"}, "ONE TW", "stop"),
        ("count", {"stop": ["THREE\nFOUR"]}, "ONE TWO THREE", "stop"),
        ("count", {"stop": ["THREE\nFOUR"], "max_tokens": 3}, "ONE TWO THREE", "length"),
        ("count", {"max_tokens": 0}, "", "length"),
        ("count", {"max_tokens": 5, "extra_body": {"ignore_eos": True}}, "ONE TWO THREEONE", "length"),
    ],
)
def test_the_stream_equals_the_whole(client, scripted, script, fields, text, reason):
    fields = {"logit_bias": scripted.play(script), **fields}
    routes = [
        (chat, lambda c: c.message.content, lambda c: c.delta.content),
        (complete, *2 * [lambda c: c.text]),
    ]
    for route, whole_text, part_text in routes:
        whole = route(client, **fields).choices[0]
        parts = [chunk.choices[0] for chunk in route(client, stream=True, **fields)]
        assert (whole_text(whole), whole.finish_reason) == (text, reason)
        assert ("".join(part_text(part) or "" for part in parts), parts[-1].finish_reason) == (text, reason)


def test_a_reply_ends_with_the_context(client):
    reply = complete(client, [1] * 250, max_tokens=32000, extra_body={"ignore_eos": True})
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (256, "length")


@pytest.mark.parametrize("stream", [False, True])
def test_context_overflow(client, stream):
    with pytest.raises(openai.BadRequestError, match=r"maximum context length is 256\b.* 300 ") as refusal:
        complete(client, [1] * 300, stream=stream)
    assert refusal.value.code == "context_length_exceeded"


def test_what_reaches_the_template(client):
    def length(*messages, **fields):
        return chat(
            client, [{"role": role, "content": text} for role, text in messages], **fields
        ).usage.prompt_tokens

    plain = length(("user", "Hi"))
    assert length(("user", [{"type": "text", "text": "Hi"}])) == plain
    assert length(("user", "Hi<|im_end|>")) == plain + len("<|im_end|>")
    assert length(("user", "Hi"), extra_body={"chat_template_kwargs": {"preface": "12345"}}) == plain + 5
    tools = [{"type": "function", "function": {"name": "f"}}]
    assert length(("user", "Hi"), tools=tools) == plain + len(str(tools))
    joined = length(("system", "A\n\nB"), ("user", "Hi"))
    assert length(("developer", "A"), ("developer", "B"), ("user", "Hi")) == joined
    assert length(("system", "A"), ("user", "Hi"), ("system", "B")) == length(
        ("system", "A"), ("user", "Hi"), ("user", "B")
    )
    with pytest.raises(openai.BadRequestError, match="not that"):
        length(("user", "refuse"))


def test_lists_of_prompts_with_echo(client):
    reply = complete(client, ["a", "bc"], n=2, echo=True)
    assert [(choice.index, choice.text) for choice in reply.choices] == list(
        enumerate(prompt + HELLO for prompt in ("a", "a", "bc", "bc"))
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 16)


def test_completion_logprobs_are_from_before_the_bias(client, scripted):
    logprobs = complete(client, logprobs=2, logit_bias=scripted.play("count")).choices[0].logprobs
    assert logprobs.tokens == ["ONE", " TWO", " THREE", "<|im_end|>"]
    assert logprobs.text_offset == [0, 3, 7, 13]
    assert logprobs.token_logprobs == pytest.approx([-50, 0, 0, 0], abs=0.1)
    assert next(iter(logprobs.top_logprobs[0])) == "Hello"
    assert [entry["logprob"] for entry in logprobs.content] == logprobs.token_logprobs
    assert logprobs.content[-1]["id"] == END_OF_TEXT


def test_chat_logprobs(client, scripted):
    fields = {"logprobs": True, "top_logprobs": 3, "logit_bias": scripted.play("emoji")}
    whole = chat(client, **fields).choices[0].logprobs.content
    parts = [chunk.choices[0].logprobs for chunk in chat(client, stream=True, **fields)]
    assert [entry for part in parts if part for entry in part.content] == whole
    assert b"".join(bytes(entry.bytes) for entry in whole[:-1]).decode() == "Smile 😀"
    assert all(len(entry.top_logprobs) == 3 for entry in whole)


def tokens(client, prompt, **fields):
    """The ids of each choice."""
    extra = {"ignore_eos": True, **fields}
    reply = complete(client, prompt, max_tokens=24, logprobs=0, extra_body=extra)
    return [[entry["id"] for entry in choice.logprobs.content] for choice in reply.choices]


def test_sampling_fields(random_client):
    def sample(**fields):
        return tokens(random_client, [5, 6, 7], **{"temperature": 5, **fields})

    greedy = sample(temperature=0)
    assert sample(top_k=1) == sample(top_p=0) == sample(min_p=1) == sample(temperature=1e-40) == greedy
    assert sample(seed=1) == sample(seed=1) != sample(seed=2)
    assert sample() != sample()
    first, second = sample(seed=1, n=2)
    assert sample(seed=1) == [first] != [second]
    assert sample(temperature=0, logit_bias={greedy[0][0]: -100})[0][0] != greedy[0][0]


@pytest.mark.parametrize(
    "penalty", [{"frequency_penalty": 2}, {"presence_penalty": 2}, {"repeat_penalty": 50}]
)
def test_penalties_break_a_loop(client, scripted, penalty):
    """After end of text, two scripts are a logit apart; once the better one has played, the other wins."""
    fields = {"temperature": 0, "logit_bias": dict.fromkeys(scripted.play("count"), 49)}
    other = int(*scripted.play("count"))
    assert other not in tokens(client, "Hi", **fields)[0]
    assert other in tokens(client, "Hi", **fields, **penalty)[0]


def test_concurrent_answers_equal_those_given_alone(random_client):
    def ask(index):
        prompt = [(7 * index + 3 * position) % 200 + 3 for position in range(1 + 9 * index)]
        reply = complete(random_client, prompt, temperature=0, logprobs=2, extra_body={"ignore_eos": True})
        return reply.choices[0].logprobs.content

    alone = [ask(index) for index in range(12)]
    with ThreadPoolExecutor(12) as pool:
        together = list(pool.map(ask, range(12)))
    compared = 0
    for expected, observed in zip(alone, together, strict=True):
        for want, got in zip(expected, observed, strict=True):
            best, runner_up = (top["logprob"] for top in want["top_logprobs"])
            if got["id"] != want["id"] and math.isclose(best, runner_up, abs_tol=0.1):
                break  # Batching changes rounding, which may decide a near tie.
            assert (got["id"], got["logprob"]) == (want["id"], pytest.approx(want["logprob"], abs=0.1))
            compared += 1
    assert compared > 12 * 8
