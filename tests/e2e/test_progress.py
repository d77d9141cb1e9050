"""A long prompt tells how far it has come, and how long the rest will take."""

import re

from harness import wait_for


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
