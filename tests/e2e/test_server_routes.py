"""Other servers' names for routes, and routes that are absent."""

import pytest

from agent import HI, WEATHER, as_functions
from scripted import HELLO


def test_twins_answer_alike(agent):
    server = agent.server
    assert server.get("/v1/health").json() == {"status": "ok"}
    listed = server.get("/models").json()
    assert listed == server.get("/v1/models").json()
    assert listed["models"][0]["name"] == listed["data"][0]["id"]
    chat = server.post("/chat/completions", {"messages": HI}).json()
    assert chat["choices"][0]["message"]["content"] == HELLO
    assert server.post("/responses", {"input": "Hi"}).json()["output"][0]["content"][0]["text"] == HELLO


def test_input_tokens_are_those_of_the_request(agent):
    expected = {"object": "response.input_tokens", "input_tokens": agent.count(tools=as_functions(WEATHER))}
    for prefix in ("/v1", ""):
        body = {"input": "Hi", "tools": [{"type": "function", **WEATHER}]}
        assert agent.server.post(f"{prefix}/responses/input_tokens", body).json() == expected
        body = {"messages": HI, "tools": as_functions(WEATHER)}
        assert agent.server.post(f"{prefix}/chat/completions/input_tokens", body).json() == expected


def test_only_health_needs_no_key(serve, scripted):
    server = serve(scripted.path, "--set", "server.api_key=secret")
    assert server.get("/v1/health").status == 200
    assert server.get("/v1/health", {"Origin": "http://localhost:1"}).status == 403
    assert server.get("/models").status == 401
    for path in ("/completion", "/chat/completions", "/v1/responses/input_tokens", "/api/pull"):
        assert server.post(path, {}).status == 401


@pytest.mark.parametrize(
    ("name", "argument"),
    [
        ("hf.co/org/Repo-GGUF:Q4_K_M", "hf:org/Repo-GGUF:Q4_K_M"),
        ("huggingface.co/org/repo:latest", "hf:org/repo"),
        ("llama3.2", "hf:ORG/REPO[:QUANT]"),
        ("hf.co/org/two words", "hf:ORG/REPO[:QUANT]"),
    ],
)
def test_a_pull_is_refused_with_the_command_to_run(agent, name, argument):
    reply = agent.server.post("/api/pull", {"model": name})
    assert reply.status == 400
    assert f"`moraine pull {argument}`" in reply.json()["error"]


@pytest.mark.parametrize(
    ("path", "hint"),
    [
        ("/v1/v1/messages", ", but there is '/v1/messages': check the base URL"),
        ("/v1/api/tags", ", but there is '/api/tags': check the base URL"),
        ("/embeddings", ", but there is '/v1/embeddings': check the base URL"),
        (
            "/v1/responses/resp_1",
            ": nothing is stored between requests, and the server does not compact them",
        ),
        ("/v1/audio/speech", ": only text is read and written"),
        ("/v1/nothing", ""),
        ("/nothing", ""),
    ],
)
def test_a_404_has_only_a_hint_that_applies(agent, path, hint):
    reply = agent.server.post(path, {})
    assert (reply.status, reply.json()["error"]["message"]) == (404, f"there is no route '{path}'{hint}")
