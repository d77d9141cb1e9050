"""`moraine perplexity` against what the server reports of the same tokens."""

import json
import math

import numpy as np
import pytest

from harness import MODELS

MODEL = MODELS / "mixtral.gguf"
TEXT = "The ferry leaves the harbour at ten, and it is back before dark. Café, naïve.\n" * 3


@pytest.fixture
def score(moraine, tmp_path):
    def run(*arguments, content=TEXT, encoding="utf-8", status=0):
        (tmp_path / "text.txt").write_text(content, encoding=encoding)
        command = ["perplexity", MODEL, tmp_path / "text.txt", "--json", "--set=gpu.devices=none"]
        result = moraine(*command, *arguments)
        assert result.returncode == status, result.stderr
        return json.loads(result.stdout) if status == 0 else result.stderr.decode()

    return run


def logprobs_of(server, tokens):
    body = {"prompt": tokens, "max_tokens": 0, "echo": True, "logprobs": 0}
    return server.post("/v1/completions", body).json()["choices"][0]["logprobs"]["token_logprobs"][1:]


@pytest.mark.parametrize("context", [None, 33])
def test_every_token_is_scored_once(serve, score, context):
    server = serve(MODEL)
    tokens = server.post("/tokenize", {"content": TEXT, "add_special": True}).json()["tokens"]
    plain = server.post("/tokenize", {"content": TEXT}).json()["tokens"]
    step = context - 2 if context else len(tokens)
    logprobs = []
    for first in range(1, len(tokens), step):
        opening = tokens[0] if tokens != plain else tokens[first - 1]
        logprobs += logprobs_of(server, [opening, *tokens[first : first + step]])
    found = score(*([f"--set=model.context={context}"] if context else []))
    assert found["tokens"] == len(tokens) - 1 == len(logprobs)
    assert found["perplexity"] == pytest.approx(math.exp(-np.mean(logprobs)), rel=1e-4)


def test_the_divergence_grows_from_nothing(score):
    same = score("--against", MODEL)
    assert (same["kl_divergence"], same["top_agreement"]) == (0, 1)
    assert same["reference_perplexity"] == same["perplexity"]
    rounded = score("--set=kv.type=q8_0", "--against", "kv.type=f16")
    assert rounded == score("--set=kv.type=q8_0", "--against", MODEL)
    other = score("--against", MODELS / "granitemoe.gguf")
    assert 0 < rounded["kl_divergence"] < other["kl_divergence"] / 100


def test_a_text_as_people_save_it_has_one_score(score):
    assert score(encoding="utf-16") == score(encoding="utf-8-sig") == score()
    assert "not UTF-8 at byte" in score(encoding="latin-1", status=2)
    assert "too little text" in score(content="", status=2)
    assert "same vocabulary" in score("--against", MODELS.parents[2] / "models" / "demo.gguf", status=2)
    assert "--against is" in score("--against", "kv.type=q4", status=2)
