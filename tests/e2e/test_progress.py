"""A long prompt tells how far it has come, and how long the rest will take."""

import json
import re

import pytest

from harness import begin_reply, wait_for


def test_the_status_and_the_log_follow_a_long_prompt(serve, hollow):
    tokens = 200_000
    model = hollow(("qwen3-30b-a3b", "--layers", "1"))
    server = serve(model, f"--set=model.context={tokens + 1}", "--set=kv.disk=0", "--set=cpu.threads=1")
    assert server.get("/status").json()["prompts"] == []
    with server.start("/v1/completions", {"prompt": [5] * tokens, "max_tokens": 1}):
        line = wait_for(lambda: re.search(r"prompt: \d+% of (\d+) tokens, .* left", server.log()), "a line")
        assert int(line[1]) == tokens
        (prompt,) = wait_for(
            lambda: [p for p in server.get("/status").json()["prompts"] if p["done"]], "a step"
        )
        assert prompt["done"] < prompt["tokens"] == tokens and prompt["seconds_left"] > prompt["seconds"] > 0
    wait_for(lambda: server.get("/status").json()["prompts"] == [], "the prompt to go with its client")


def reports_of(response):
    """The `prompt_progress` of a stream's events, as they come."""
    for line in response:
        event = json.loads(line[6:]) if line.startswith(b"data: {") else {}
        if "prompt_progress" in event:
            assert (event["choices"][0]["text"] if "choices" in event else event["content"]) == ""
            yield event["prompt_progress"]


@pytest.mark.parametrize("path", ["/v1/completions", "/completion"])
def test_each_stream_that_asks_hears_of_its_own_prompt(serve, hollow, path):
    model = hollow(("qwen3-30b-a3b", "--layers", "1"))
    server = serve(model, "--set=model.context=200000", "--set=kv.disk=0", "--set=cpu.threads=1")
    assert server.post(path, {"prompt": [5] * 64, "max_tokens": 1}).status == 200
    body = {"max_tokens": 1, "stream": True, "return_progress": True}
    with (
        server.start(path, body | {"prompt": [6] * 50_000}) as first,
        server.start(path, body | {"prompt": [5] * 60_000}) as second,
    ):
        for connection, total, cache in [(first, 50_000, 0), (second, 60_000, 64)]:
            report = next(one for one in reports_of(begin_reply(connection)) if one["processed"] > cache)
            assert (report["total"], report["cache"]) == (total, cache)
            assert report["processed"] < total and report["time_left_ms"] > report["time_ms"] > 0
