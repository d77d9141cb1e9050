"""Encoders against transformers' results, on every back end, and their routes."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import ollama
import pytest

from harness import DEVICES, ENCODERS, require_device

EMBEDDERS = ["bert-mean", "bert-cls", "nomic-bert"]
LONG = "the ferry leaves the harbour " * 200


def expected(name):
    return json.loads((ENCODERS / f"{name}.expected.json").read_text())


def all_four(*settings):
    further = [f"--set=models.{name}.path={ENCODERS / name}.gguf" for name in [*EMBEDDERS[1:], "bert-rerank"]]
    return ENCODERS / "bert-mean.gguf", *further, *(f"--set={setting}" for setting in settings)


def embed(server, name, texts, **fields):
    reply = server.post("/v1/embeddings", {"model": name, "input": texts, **fields})
    assert reply.status == 200, reply.body
    assert reply.json()["model"] == name
    return np.array([entry["embedding"] for entry in reply.json()["data"]])


def rerank(server, query, documents, **fields):
    return server.post(
        "/v1/rerank", {"model": "bert-rerank", "query": query, "documents": documents, **fields}
    )


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(*all_four())


def check_fixtures(server, most_tokens):
    for name in EMBEDDERS:
        fixture = expected(name)
        cases = [case for case in fixture["cases"] if len(case["tokens"]) <= most_tokens]
        vectors = embed(server, name, [case["text"] for case in cases])
        distances = np.linalg.norm(vectors - [case["embedding"] for case in cases], axis=1)
        assert len(cases) > 3 and distances.max() <= fixture["tolerance"], (name, distances)
    fixture = expected("bert-rerank")
    for case in fixture["cases"]:
        if len(case["tokens"]) > most_tokens:
            continue
        reply = rerank(server, case["query"], [case["document"]]).json()
        assert reply["usage"]["prompt_tokens"] == len(case["tokens"])
        score = reply["results"][0]["relevance_score"]
        assert score == pytest.approx(case["score_with_segments"], abs=fixture["tolerance"])


@pytest.mark.parametrize("device", DEVICES)
def test_the_fixtures_match_transformers(serve, moraine_binary, device):
    server = serve(*all_four(f"gpu.devices={DEVICES[require_device(device, moraine_binary)]}"))
    assert server.get("/status").json()["device"] == device
    check_fixtures(server, most_tokens=2048)


def test_the_fixtures_match_on_the_simulated_gpu(serve, simulate):
    simulate("")
    contexts = [f"models.{name}.context=160" for name in [*EMBEDDERS[1:], "bert-rerank"]]
    server = serve(*all_four("gpu.devices=[0]", "model.context=160", *contexts))
    assert [model["loaded"] for model in server.get("/status").json()["models"]] == [True] * 4
    check_fixtures(server, most_tokens=160)


def test_a_gpu_that_is_too_small_means_the_cpu_and_a_warning(serve):
    server = serve(*all_four('gpu.devices=["emulated"]', "gpu.memory=100KiB"))
    assert server.get("/status").json()["device"] == "cpu"
    assert server.log().count("so it runs on the CPU") == 4
    check_fixtures(server, most_tokens=160)


def test_an_input_has_the_same_bits_in_any_company(server):
    dice = random.Random(1)
    words = LONG.split()
    texts = [" ".join(dice.choices(words, k=dice.choice([1, 5, 31, 90, 300]))) for _ in range(80)]
    alone = np.concatenate([embed(server, "nomic-bert", text) for text in texts])
    with ThreadPoolExecutor(4) as pool:
        for vectors in pool.map(lambda _: embed(server, "nomic-bert", texts), range(4)):
            assert np.array_equal(vectors, alone)


def test_an_input_may_fill_the_context_and_is_cut_only_where_that_is_asked(server):
    tokens = server.post("/tokenize", {"content": LONG, "add_special": True}).json()["tokens"]
    full = embed(server, "bert-mean", [*tokens[:511], tokens[-1]])
    refused = server.post("/v1/embeddings", {"input": ["short", LONG]})
    assert refused.status == 400
    assert f"{len(tokens)} tokens at index 1" in refused.json()["error"]["message"]
    assert np.array_equal(embed(server, "bert-mean", LONG, truncate=True), full)

    client = ollama.Client(server.url)
    assert np.allclose(client.embed("bert-mean:latest", LONG).embeddings, full)
    with pytest.raises(ollama.ResponseError, match="512 tokens"):
        client.embed("bert-mean", LONG, truncate=False)


def test_another_tokenizers_ids_are_refused_with_the_fix(server):
    reply = server.post("/v1/embeddings", {"input": [[200, 201]]})
    assert reply.status == 400 and b"check_embedding_ctx_length" in reply.body


def test_documents_come_best_first(server):
    documents = ["the ferry leaves at 10", "a harbour", {"text": "when"}, "", "the the the"]
    scores = [rerank(server, "ferry", [each]).json()["results"][0]["relevance_score"] for each in documents]
    results = rerank(server, "ferry", documents, top_n=3, return_documents=True).json()["results"]
    assert [result["index"] for result in results] == list(np.argsort(scores)[::-1][:3])
    for result in results:
        document = documents[result["index"]]
        assert result["document"] == (document if isinstance(document, dict) else {"text": document})
    assert rerank(server, "ferry", []).json()["results"] == []
    assert rerank(server, "ferry", [LONG]).status == 400
    assert rerank(server, "ferry", [LONG], truncate=True).json()["usage"]["prompt_tokens"] == 512
    assert b"shorten the query" in rerank(server, LONG, ["a"], truncate=True).body


@pytest.mark.parametrize(
    ("path", "body", "status", "hint"),
    [
        ("/v1/completions", {"prompt": "a"}, 400, "/v1/embeddings"),
        ("/v1/chat/completions", {"model": "bert-rerank", "messages": []}, 400, "/v1/rerank"),
        ("/api/generate", {"model": "nomic-bert", "prompt": "a"}, 400, "cannot generate"),
        ("/v1/embeddings", {"model": "bert-rerank", "input": "a"}, 400, "/v1/rerank"),
        ("/v1/rerank", {"model": "bert-cls", "query": "a", "documents": ["b"]}, 400, "no reranker"),
        ("/v1/rerank", {"model": "other", "query": "a", "documents": ["b"]}, 404, "bert-rerank"),
        ("/v1/rerank", {"documents": ["b"]}, 400, "query"),
        ("/profile", {"seconds": 0}, 400, "encoder"),
    ],
)
def test_a_model_of_the_wrong_kind_is_refused(server, path, body, status, hint):
    reply = server.post(path, body)
    assert reply.status == status and hint in reply.body.decode()


def test_commands_that_write_refuse_an_encoder_and_plan_takes_it(moraine):
    model = ENCODERS / "bert-mean.gguf"
    for command in (["run", model, "Hello"], ["bench", model]):
        result = moraine(*command)
        assert result.returncode == 2 and b"encoder" in result.stderr and b"loaded" not in result.stderr
    plan = json.loads(moraine("plan", model, "--json", "--set=gpu.devices=none").stdout)
    assert (plan["kind"], plan["context"]) == ("embedding", 512) and plan["host"]["dense"] > 0
    cramped = moraine("plan", model, '--set=gpu.devices=["emulated"]', "--set=gpu.memory=100KiB")
    assert cramped.returncode == 0 and b"Warning" in cramped.stdout
    assert moraine("plan", model, "--set=model.context=513").returncode == 2
