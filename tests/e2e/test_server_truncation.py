"""Old messages are dropped only when the client asks, and the reply says so."""

import pytest

from agent import PATHS, said, stream_events

CONTEXT = 512
DROPPED = "Moraine-Dropped-Messages"
SYSTEM = said(("system", "Be brief."))
TURNS = said(*[(("user", "assistant")[i % 2], f"{i} " + "x" * (60 + i)) for i in range(15)])


@pytest.fixture(scope="module")
def server(serve_for_module, agent_model):
    return serve_for_module(agent_model.path, "--set", f"model.context={CONTEXT}")


def ask(server, protocol, messages, truncate=True, stream=False, max_tokens=None):
    if protocol == "ollama":
        body = {"messages": messages, "truncate": truncate, "options": {"num_predict": max_tokens}}
    else:
        body = {
            "input": messages,
            "truncation": "auto" if truncate else None,
            "max_output_tokens": max_tokens,
        }
    return server.post(PATHS[protocol], {**body, "stream": stream})


def prompt_tokens(reply):
    assert reply.status == 200, reply.body
    last = stream_events(reply.body)[-1]
    return last.get("prompt_eval_count") or last.get("response", last)["usage"]["input_tokens"]


def count(server, messages, **fields):
    return server.post("/v1/responses/input_tokens", {"input": messages, **fields}).json()["input_tokens"]


@pytest.mark.parametrize("protocol", ["responses", "ollama"])
@pytest.mark.parametrize(("stream", "max_tokens", "room"), [(False, None, CONTEXT // 4), (True, 5, 5)])
def test_the_fewest_old_turns_go(server, protocol, stream, max_tokens, room):
    # Where an assistant's message comes first, the question that it answers stays.
    tails = [SYSTEM + TURNS[start:] for start in range(0, len(TURNS), 2)]
    kept = next(tail for tail in tails if count(server, tail) + room <= CONTEXT)
    reply = ask(server, protocol, SYSTEM + TURNS, stream=stream, max_tokens=max_tokens)
    assert prompt_tokens(reply) == count(server, kept)
    assert int(reply.headers[DROPPED]) == len(SYSTEM + TURNS) - len(kept)


@pytest.mark.parametrize("protocol", ["responses", "ollama"])
def test_nothing_else_is_truncated(server, protocol):
    assert ask(server, protocol, TURNS, truncate=None).status == 400
    assert ask(server, protocol, TURNS[:2] + said(("user", "x" * CONTEXT))).status == 400
    fitting = ask(server, protocol, TURNS[:5])
    assert (prompt_tokens(fitting), fitting.headers[DROPPED]) == (count(server, TURNS[:5]), None)


def test_an_agents_task_stays_and_a_call_goes_with_its_result(server):
    def step(i):
        return [
            {"type": "function_call", "call_id": str(i), "name": "read", "arguments": "{}"},
            {"type": "function_call_output", "call_id": str(i), "output": "x" * (200 + i)},
        ]

    task = said(("user", "Read it all."))
    items = task + step(0) + step(1) + step(2)
    expected = count(server, task + step(2))
    assert prompt_tokens(ask(server, "responses", items)) == expected
    assert count(server, items, truncation="auto") == expected
