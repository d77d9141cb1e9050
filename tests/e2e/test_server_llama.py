"""llama-server's routes."""

import pytest

from agent import AGENT_TEMPLATE, HI, WEATHER, as_functions, stream_events
from scripted import END_OF_TEXT, HELLO


def test_tokenize_and_detokenize(agent):
    def tokenize(**fields):
        return agent.server.post("/tokenize", {"content": "aé<|im_end|>", **fields}).json()["tokens"]

    assert tokenize() == [97, 0xC3, 0xA9, END_OF_TEXT]
    assert END_OF_TEXT not in tokenize(parse_special=False)
    assert tokenize(with_pieces=True)[:2] == [{"id": 97, "piece": "a"}, {"id": 0xC3, "piece": [0xC3]}]
    for tokens, text in ((tokenize(), "aé<|im_end|>"), ([97, 0xC3], "a\ufffd"), ([], "")):
        assert agent.server.post("/detokenize", {"tokens": tokens}).json() == {"content": text}
    refused = agent.server.post("/detokenize", {"tokens": [10**6]})
    assert (refused.status, refused.json()["error"]["code"]) == (400, 400)


def test_apply_template_gives_the_prompt_that_chat_uses(agent):
    fields = {"tools": as_functions(WEATHER), "reasoning_effort": "none"}
    tokens = agent.server.post("/tokenize", {"content": agent.prompt(HI, **fields)}).json()["tokens"]
    assert len(tokens) == agent.count(HI, **fields)


def test_props(agent):
    props = agent.server.get("/props").json()
    assert (props["default_generation_settings"]["n_ctx"], props["eos_token"]) == (32768, "<|im_end|>")
    assert (props["chat_template"], props["reply_syntax"]) == (AGENT_TEMPLATE, "qwen3-coder")
    assert props["total_slots"] == agent.server.get("/status").json()["requests"]["parallel"]


def complete(agent, **fields):
    return agent.server.post("/completion", {"prompt": "Hi", **fields})


@pytest.mark.parametrize(
    ("fields", "content", "stop_type", "word", "count"),
    [
        ({}, HELLO, "eos", "", 4),
        ({"n_predict": 2}, "Hello there,", "limit", "", 2),
        ({"n_predict": 0}, "", "limit", "", 0),
        ({"stop": [", f"]}, "Hello there", "word", ", f", 3),
    ],
)
def test_completion(agent, fields, content, stop_type, word, count):
    whole = complete(agent, return_tokens=True, **fields).json()
    *partials, last = stream_events(complete(agent, stream=True, **fields).body)
    assert whole["content"] == "".join(event["content"] for event in [*partials, last]) == content
    assert whole["tokens"] == [token for event in partials for token in event["tokens"]]
    assert not any(event["stop"] for event in partials)
    for result in (whole, last):
        assert (result["stop"], result["stop_type"], result["stopping_word"]) == (True, stop_type, word)
        assert (result["prompt"], result["tokens_evaluated"], result["truncated"]) == ("Hi", 2, False)
        assert result["tokens_predicted"] == result["timings"]["predicted_n"] == count
        assert result["generation_settings"]["n_predict"] == fields.get("n_predict", -1)


def test_completion_takes_every_form_of_prompt(agent):
    assert complete(agent, prompt=[97, "bc", 100]).json()["prompt"] == "abcd"
    results = complete(agent, prompt=["a", [98, "c"], {"prompt_string": "d"}], n_cmpl=2).json()
    assert [(r["index"], r["prompt"]) for r in results] == list(enumerate(["a", "a", "bc", "bc", "d", "d"]))


def test_completion_probabilities_and_chosen_fields(agent):
    entries = complete(agent, n_probs=3).json()["completion_probabilities"]
    assert [entry["token"] for entry in entries] == ["Hello", " there,", " friend.", "<|im_end|>"]
    assert all(len(entry["top_logprobs"]) == 3 for entry in entries)
    *partials, _ = stream_events(complete(agent, n_probs=3, stream=True).body)
    assert [event["completion_probabilities"][0]["id"] for event in partials] == [e["id"] for e in entries]
    chosen = complete(agent, response_fields=["content", "generation_settings/top_k", "content/none"])
    assert chosen.json() == {"content": HELLO, "generation_settings/top_k": 40}


def test_completion_errors(agent):
    error = complete(agent, prompt="x" * 40000).json()["error"]
    assert (error["code"], error["type"]) == (400, "exceed_context_size_error")
    assert (error["n_prompt_tokens"], error["n_ctx"]) == (40000, 32768)
    for prompt in (
        None,
        [],
        [10**6],
        ["a", True],
        [1, "a", {}],
        {"prompt_string": "a", "multimodal_data": ["x"]},
    ):
        error = complete(agent, prompt=prompt).json()["error"]
        assert error["code"] == 400
        assert error["message"].startswith("'prompt")
