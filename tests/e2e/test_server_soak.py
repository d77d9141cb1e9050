"""2,000 mixed requests, some damaged or abandoned. `make test-soak` runs them under sanitizers."""

import itertools
import json
import random
import re
import socket
import struct
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from agent import AGENT_SCRIPTS, EDIT, PATHS, WEATHER, Agent, Answer, request_body
from harness import begin_reply, post_bytes, wait_for
from scripted import COMPLETIONS, HELLO

ROUNDS, REQUESTS_A_ROUND, CLIENTS = 8, 250, 8
CLOSING_ROUNDS = 6  # repeat the first ones, to show whether what the last took is given back
MIB = 1 << 20
SCHEMA = WEATHER["parameters"]
STRUCTURED = {
    "chat": {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA, "strict": True}}},
    "responses": {"text": {"format": {"type": "json_object"}}},
    "anthropic": {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
    "ollama": {"format": SCHEMA},
}
REQUIRED = {"chat": "required", "responses": "required", "anthropic": {"type": "any"}, "ollama": None}
ODD_VALUES = [
    None,
    True,
    -1,
    0.5,
    1e300,
    2**64,
    "",
    "\ud800",
    "<|im_end|>",
    [],
    [None],
    [[]],
    {},
    {"type": 1},
]


def random_text(rng):
    return "".join(
        rng.choices(["a", " ", "é", "😀", "\n", "<think>", "<|im_end|>", "th"], k=rng.randrange(1, 40))
    )


def random_chat(rng, agent):
    protocol = rng.choice(list(PATHS))
    messages = [
        {"role": role, "content": random_text(rng)}
        for role in rng.choices(["system", "assistant"], k=rng.randrange(3))
    ]
    messages.append({"role": "user", "content": random_text(rng)})
    tools = rng.choice([[], [WEATHER], [WEATHER, EDIT]])
    body = request_body(
        protocol,
        messages,
        stream=rng.random() < 0.6,
        tools=tools,
        stop=rng.choice([None, ["sunny"], ["e", "THREE\nFOUR"]]),
        max_tokens=rng.choice([0, 1, 3, 40]),
        ignore_eos=rng.random() < 0.2,
        **agent.play(rng.choice(list(AGENT_SCRIPTS))),
    )
    choices = {"n": 3 if protocol == "chat" else 1}
    body |= rng.choice(
        [{}, {}, STRUCTURED[protocol], {"tool_choice": REQUIRED[protocol]} if tools else {}, choices]
    )
    return PATHS[protocol], body


SAMPLERS = [
    {"mirostat": 1, "mirostat_tau": 3, "mirostat_eta": 0.5, "n_probs": 2},
    {"typical_p": 0.5, "top_n_sigma": 1, "xtc_probability": 0.5, "xtc_threshold": 0.1},
    {"dry_multiplier": 1, "dry_allowed_length": 1, "dry_penalty_last_n": -1, "dry_sequence_breakers": ["ab"]},
    {
        "logit_bias": [[1, False], ["a", 1]],
        "allowed_token_ids": [1, 2],
        "stop_token_ids": [2],
        "min_tokens": 2,
    },
]


def random_request(rng, agent):
    text = random_text(rng)
    others = [
        (COMPLETIONS, {"prompt": [text, [1, 2]], "logprobs": 3, "stream": rng.random() < 0.5}),
        (
            "/completion",
            {
                "prompt": [text, [1, "b"]],
                "n_predict": 9,
                "stream": rng.random() < 0.5,
                **rng.choice(SAMPLERS),
            },
        ),
        ("/v1/responses/input_tokens", {"input": text, "tools": [{"type": "shell"}], "truncation": "auto"}),
        ("/v1/embeddings", {"input": [text, "b"], "encoding_format": "base64"}),
        ("/api/embed", {"input": text, "dimensions": 8}),
        ("/api/generate", {"prompt": text, "context": [1, 2], "raw": False, "options": {"num_predict": 9}}),
        ("/api/show", {"model": text}),
        ("/tokenize", {"content": text, "with_pieces": True}),
        ("/detokenize", {"tokens": rng.choices(range(259), k=9)}),
        ("/apply-template", {"messages": [{"role": "user", "content": text}]}),
        ("/v1/messages/count_tokens", {"messages": [{"role": "user", "content": text}]}),
    ]
    return random_chat(rng, agent) if rng.random() < 0.7 else rng.choice(others)


def with_an_odd_value(rng, value):
    if not isinstance(value, dict | list) or not value:
        return rng.choice(ODD_VALUES)
    copy = value.copy()
    key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    copy[key] = with_an_odd_value(rng, copy[key]) if rng.random() < 0.8 else rng.choice(ODD_VALUES)
    return copy


def with_a_damaged_byte(rng, body):
    data = bytearray(json.dumps(body).encode())
    place = rng.randrange(len(data))
    data[place : rng.choice([place + 1, len(data)])] = [rng.choice(b'{}[]",:-.e09\\\0\xff')]
    return bytes(data)


def abandon(rng, server, request):
    """Leaves during the request, before the reply or in the middle of it, politely or with a reset."""
    with server.open_socket() as connection:
        if rng.random() < 0.5:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        moment = rng.choice(["sending", "waiting", "reading"])
        connection.sendall(request[: rng.randrange(len(request))] if moment == "sending" else request)
        if moment == "reading":
            assert not connection.recv(rng.randrange(12, 600)).startswith(b"HTTP/1.1 5")


def run_one(agent, seed):
    """Returns what was done, and the status if the reply was read."""
    rng = random.Random(seed)
    path, body = random_request(rng, agent)
    (kind,) = rng.choices(["sound", "odd value", "damaged byte", "abandoned"], [5, 2, 1, 2])
    if kind == "abandoned":
        return kind, abandon(rng, agent.server, post_bytes(path, body))
    if kind != "sound":
        body = with_an_odd_value(rng, body) if kind == "odd value" else with_a_damaged_byte(rng, body)
    with agent.server.start(path, body) as connection:
        response = begin_reply(connection)
        reply = response.read()
    assert response.status in ((200,) if kind == "sound" else (200, 400)), (seed, reply)
    # A stream tells of a failure in its last event.
    assert response.status == 400 or not re.search(rb'"error":[{"]', reply), (seed, reply)
    return kind, response.status


def descriptors(server):
    """All but files, which the disk tier opens when it first needs them."""
    count = 0
    for path in Path(f"/proc/{server.process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            count += not path.readlink().is_absolute()
    return count


def taken_bytes(server):
    """What is resident, and the rest of each buffer in huge pages, which only a rare step may reach."""
    mappings = re.findall(
        r"^Size: +(\d+).*?^Rss: +(\d+).*?^VmFlags:([^\n]*)",
        Path(f"/proc/{server.process.pid}/smaps").read_text(),
        re.MULTILINE | re.DOTALL,
    )
    assert mappings
    return 1024 * sum(int(size if "hg" in flags.split() else resident) for size, resident, flags in mappings)


def test_soak(serve, agent_model, monkeypatch):
    """The KV tiers fill in the first rounds, and the context ends a reply that has no limit."""
    # By default malloc keeps each thread's peak, and those peaks vary by megabytes from run to run.
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.arena_max=1:glibc.malloc.mmap_threshold=32768")
    sizes = [
        "--set=model.context=1536",
        "--set=kv.host=1MiB",
        "--set=kv.disk=4MiB",
        "--set=server.parallel=4",
    ]
    server = serve(agent_model.path, *sizes)
    agent = Agent(server, agent_model)
    open_at_rest = descriptors(server)
    outcomes = Counter()
    memory = []
    with ThreadPoolExecutor(CLIENTS) as pool:
        for number in range(ROUNDS + (0 if server.is_sanitized() else CLOSING_ROUNDS)):
            first = number % ROUNDS * REQUESTS_A_ROUND
            outcomes.update(
                pool.map(lambda seed: run_one(agent, seed), range(first, first + REQUESTS_A_ROUND))
            )
            server.wait_for_load(0, 0)
            memory.append(taken_bytes(server) / MIB)
    print(f"\n{dict(outcomes)}\nMiB taken after each round: {[round(size, 1) for size in memory]}")

    assert min(outcomes["abandoned", None], outcomes["odd value", 400], outcomes["damaged byte", 400]) > 100
    assert not re.search(r" 5\d\d in |error:|Sanitizer", server.log())
    assert agent.ask("chat", "hello") == Answer(HELLO)
    wait_for(lambda: descriptors(server) <= open_at_rest, "the connections to close")
    if server.is_sanitized():
        return
    # A leak grows in every round. A small buffer that is first touched late grows in one.
    # What malloc keeps for a while after a large request is no growth, since a later round is lower again.
    kept = [min(memory[number:]) for number in range(ROUNDS)]
    growth = sorted(after - before for before, after in itertools.pairwise(kept))
    assert sum(growth[:-1]) * MIB < 1024 * REQUESTS_A_ROUND * len(growth[:-1]), memory
    assert growth[-1] < 4, memory
