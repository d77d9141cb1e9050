"""A field that another server or an SDK defines is honoured, or refused by name."""

import math

import pytest

from agent import HI, OSLO, PATHS, WEATHER, Answer, error_message, request_body, said
from harness import MODELS
from scripted import END_OF_TEXT, HELLO

every_protocol = pytest.mark.parametrize("protocol", PATHS)

# As llama-server's web page, SillyTavern, Open WebUI and vLLM's clients send them when nothing is set.
NEUTRAL = {
    "n_predict": -1,
    "typical_p": 1.0,
    "top_n_sigma": -1,
    "tfs_z": 1,
    "mirostat": 0,
    "mirostat_tau": 5,
    "mirostat_eta": 0.1,
    "dry_multiplier": 0,
    "dry_base": 1.75,
    "dry_allowed_length": 2,
    "dry_penalty_last_n": -1,
    "dry_sequence_breakers": ["\n"],
    "xtc_probability": 0,
    "xtc_threshold": 0.1,
    "dynatemp_range": 0.0,
    "dynatemp_exponent": 1,
    "adaptive_target": -1,
    "min_keep": 0,
    "n_probs": 0,
    "samplers": ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
    "lora": [],
    "grammar": "",
    "regex": None,
    "ebnf": "",
    "reasoning_format": "auto",
    "n": 1,
    "best_of": 1,
    "stop_token_ids": [],
    "min_tokens": 0,
    "prompt_logprobs": None,
    "use_beam_search": False,
    "length_penalty": 1.0,
    "skip_special_tokens": True,
    "a_field_of_no_server": 7,
}
REFUSED = {
    "prompt_logprobs": 0,
    "lora": [{"id": 0, "scale": 1}],
    "tfs_z": 0.9,
    "dynatemp_range": 0.5,
    "adaptive_target": 0.5,
    "samplers": ["temperature", "top_k"],
    "grammar": 'root ::= "a"',
    "regex": "a+",
    "ebnf": 'root ::= "a"',
    "bad_words": ["there"],
    "use_beam_search": True,
    "best_of": 2,
    "skip_special_tokens": False,
    "truncate_prompt_tokens": 5,
    "thinking_token_budget": 10,
    "mirostat": 3,
    "stop_token_ids": [10**6],
}


def first_token(agent, script):
    return int(*agent.model.play(script))


@every_protocol
def test_neutral_values_and_unknown_fields_change_nothing(agent, protocol):
    assert agent.ask(protocol, "hello", **NEUTRAL) == Answer(HELLO)


@every_protocol
def test_what_cannot_be_honoured_is_refused_by_name(agent, protocol):
    for name, value in REFUSED.items():
        reply = agent.server.post(PATHS[protocol], request_body(protocol, stream=True, **{name: value}))
        assert reply.status == 400, name
        assert f"{name}' " in error_message(protocol, reply.json())


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        (
            "/v1/responses",
            {"input": "Hi", "n": 2},
            "'n' is 2; expected null or 1, as this route's reply holds",
        ),
        ("/v1/messages", request_body("anthropic", top_logprobs=2), "'top_logprobs' is 2"),
        ("/v1/messages", request_body("anthropic", mcp_servers=[{}]), "'mcp_servers' is an array of 1"),
        ("/v1/chat/completions", {"messages": HI, "echo": True}, "'echo' is true; expected null, as"),
        ("/v1/chat/completions", {"messages": HI, "web_search_options": {}}, "'web_search_options' is"),
        ("/v1/responses", {"input": "Hi", "tools": [{"type": "funtcion", "name": "f"}]}, "'function' or"),
        ("/v1/completions", {"prompt": "Hi", "prompt_logprobs": 1}, "'prompt_logprobs' is 1"),
        ("/completion", {"prompt": "Hi", "n_indent": 4}, "'n_indent' is 4"),
        ("/v1/embeddings", {"input": "Hi", "embd_normalize": -1}, "'embd_normalize' is -1"),
        ("/api/generate", {"keep_alive": "soon"}, "'keep_alive' is the string 'soon'"),
        ("/api/chat", {"messages": [], "keep_alive": True}, "'keep_alive' is true"),
    ],
)
def test_refusals_of_one_route(agent, path, body, message):
    reply = agent.server.post(path, body)
    assert reply.status == 400
    assert message in reply.body.decode()


@every_protocol
def test_limits_on_the_count_of_tokens(agent, protocol):
    assert agent.ask(protocol, "hello", n_predict=1) == Answer("Hello", cut=True)
    assert agent.ask(protocol, "hello", max_tokens=-1) == Answer(HELLO)
    longer = agent.ask(protocol, "hello", min_tokens=5, max_tokens=5, temperature=0)
    assert longer.cut and longer.text.startswith(HELLO)


def test_max_new_tokens_is_the_limit_if_no_other_is_given(agent):
    assert agent.ask("chat", "hello", max_new_tokens=1, max_tokens=None) == Answer("Hello", cut=True)
    assert agent.ask("chat", "hello", max_new_tokens=1, max_tokens=2) == Answer("Hello there,", cut=True)


def test_no_limit_lifts_the_default_of_completions(agent):
    body = {"prompt": "Hi", "max_tokens": -1, "min_tokens": 20, "temperature": 0}
    assert agent.server.post("/v1/completions", body).json()["usage"]["completion_tokens"] > 20


@every_protocol
def test_a_stop_token_ends_the_reply_and_gives_no_text(agent, protocol):
    assert agent.ask(protocol, "hello", stop_token_ids=[first_token(agent, "hello") + 2]) == Answer(
        "Hello there,"
    )
    between_calls = first_token(agent, "calls") + 6
    answer = agent.ask(protocol, "calls", tools=[WEATHER], stop_token_ids=[between_calls])
    assert answer == Answer(calls=[["weather", OSLO]])


def test_a_stop_token_holds_with_ignore_eos(agent):
    body = {"prompt": "Hi", "ignore_eos": True, "stop_token_ids": [END_OF_TEXT]}
    (choice,) = agent.server.post("/v1/completions", body).json()["choices"]
    assert (choice["text"], choice["finish_reason"]) == (HELLO, "stop")


def test_biases_in_pairs_and_allowed_tokens(agent):
    def text(**fields):
        body = {"prompt": "Hi", "max_tokens": 1, "temperature": 0, **fields}
        return agent.server.post("/v1/completions", body).json()["choices"][0]["text"]

    assert text(logit_bias=[[first_token(agent, "count"), 100]]) == "ONE"
    assert text(logit_bias=[["z", 100]]) == "z"
    assert text(logit_bias=[[first_token(agent, "hello"), False]]) == '"'
    assert text(allowed_token_ids=[ord("q")]) == "q"


@every_protocol
def test_roles_are_read_in_any_case(agent, protocol):
    assert agent.ask(protocol, "hello", said(("System", "A"), ("User", "Hi"))) == Answer(HELLO)


@pytest.fixture(scope="module")
def random_model(serve_for_module):
    return serve_for_module(MODELS / "llama.gguf")


def steps(server, prompt=(5, 6, 7), count=30, **fields):
    """Each token's id, and the model's twenty likeliest at its place as {id: log-probability}."""
    body = {"prompt": prompt, "max_tokens": count, "ignore_eos": True, "logprobs": 20, "seed": 1, **fields}
    reply = server.post("/v1/completions", body)
    assert reply.status == 200, reply.body
    entries = reply.json()["choices"][0]["logprobs"]["content"]
    return [(entry["id"], {top["id"]: top["logprob"] for top in entry["top_logprobs"]}) for entry in entries]


def softmax(logprobs):
    total = sum(map(math.exp, logprobs.values()))
    return {token: math.exp(logprob) / total for token, logprob in logprobs.items()}


def test_typical_p_takes_the_token_nearest_to_the_entropy(random_model):
    for token, top in steps(random_model, top_k=20, typical_p=1e-6):
        shares = softmax(top)
        entropy = -sum(share * math.log(share) for share in shares.values())
        distances = {each: abs(-math.log(share) - entropy) for each, share in shares.items()}
        assert token == min(distances, key=distances.get)


def test_xtc_takes_the_least_likely_of_the_top_choices(random_model):
    ranks = []
    for token, top in steps(random_model, top_k=20, temperature=0, xtc_probability=1, xtc_threshold=0.05):
        assert token == [each for each, share in softmax(top).items() if share >= 0.05][-1]
        ranks.append(list(top).index(token))
    assert max(ranks) > 0


@pytest.mark.parametrize(
    "fields", [{"top_n_sigma": 1e-6}, {"mirostat": 1, "mirostat_tau": 0}, {"mirostat": 2, "mirostat_tau": 0}]
)
def test_the_narrowest_cut_is_greedy(random_model, fields):
    def is_greedy(**fields):
        return all(token == next(iter(top)) for token, top in steps(random_model, temperature=2, **fields))

    assert is_greedy(**fields)
    assert not is_greedy()


def test_dry_breaks_a_loop(random_model):
    def tokens(**fields):
        return [token for token, _ in steps(random_model, temperature=0, logit_bias={"70": 100}, **fields)]

    assert set(tokens()) == {70}
    # A fourth in a row would extend a repeat of two tokens, and lose far more than its bias.
    broken = tokens(dry_multiplier=100, dry_base=100, dry_allowed_length=1, dry_sequence_breakers=[])
    assert broken[:2] == [70, 70]
    assert [70] * 4 not in [broken[i : i + 4] for i in range(len(broken))]
