"""What the model file and the TOML file declare holds on every route."""

import ollama
import pytest

from agent import HI, PATHS, WEATHER, as_functions, read_answer, request_body
from harness import MODELS
from model_copy import Copy

SAMPLING = {
    "temp": ("temperature", 0.6),
    "top_k": ("top_k", 20),
    "top_p": ("top_p", 0.95),
    "min_p": ("min_p", 0.25),
    "penalty_repeat": ("repeat_penalty", 1.05),
    "penalty_last_n": ("repeat_last_n", -1),
    "xtc_probability": ("xtc_probability", 0.5),
    "xtc_threshold": ("xtc_threshold", 0.2),
    "mirostat": ("mirostat", 2),
    "mirostat_tau": ("mirostat_tau", 4.0),
    "mirostat_eta": ("mirostat_eta", 0.3),
}
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


def with_keys(folder, keys, model="mixtral"):
    return Copy(model).put(keys).write(folder)


@pytest.fixture(scope="module")
def greedy_file(tmp_path_factory):
    keys = {"general.sampling.top_k": 1, "tokenizer.chat_template": TEMPLATE}
    return with_keys(tmp_path_factory.mktemp("greedy"), keys)


def variety(server, **fields):
    """For each route, whether three seeds give more than one text."""

    def chat(protocol, seed):
        body = request_body(protocol, max_tokens=12, seed=seed, **fields)
        return read_answer(protocol, server.post(PATHS[protocol], body).body, False).text

    def complete(path, seed):
        options = {"n_predict": 12, "seed": seed, **fields}
        reply = server.post(path, {"prompt": "Hi", "stream": False, "options": options, **options}).json()
        return (
            reply["choices"][0]["text"] if "choices" in reply else reply.get("content", reply.get("response"))
        )

    routes = [(chat, protocol) for protocol in PATHS]
    routes += [(complete, path) for path in ("/v1/completions", "/completion", "/api/generate")]
    return {len({ask(route, seed) for seed in range(3)}) > 1 for ask, route in routes}


def test_the_request_wins_over_the_settings_and_those_over_the_file(serve, greedy_file):
    server = serve(greedy_file)
    assert variety(server) == {False}
    assert variety(server, top_k=50, temperature=2) == {True}
    server = serve(greedy_file, "--set=sampling.top_k=50", "--set=sampling.temperature=2")
    assert variety(server) == {True}
    assert variety(server, top_k=1) == {False}


def test_run_follows_the_same_order(moraine, greedy_file):
    def varies(*arguments):
        command = ["run", greedy_file, "Hi", "--set=gpu.devices=none", "--set=kv.disk=0", *arguments]
        limits = ["--set=sampling.max_tokens=12", "--temperature=2"]
        results = [moraine(*command, *limits, f"--seed={seed}") for seed in range(2)]
        assert [result.returncode for result in results] == [0, 0], results[0].stderr
        return results[0].stdout != results[1].stdout

    assert not varies()
    assert varies("--set=sampling.top_k=50")
    assert not varies("--set=sampling.top_k=50", "--top-k=1")


def test_props_and_show_give_the_result(serve, tmp_path):
    path = with_keys(tmp_path, {f"general.sampling.{key}": value for key, (_, value) in SAMPLING.items()})
    server = serve(path, "--set=sampling.top_k=7", "--set=sampling.max_tokens=5", "--set=model.name=mine")
    expected = dict(SAMPLING.values()) | {"top_k": 7}
    params = server.get("/props").json()["default_generation_settings"]["params"]
    assert {name: params[name] for name in expected} == pytest.approx(expected)
    shown = dict(line.split() for line in ollama.Client(server.url).show("any").parameters.splitlines())
    assert {name: float(shown[name]) for name in expected} == expected
    assert (params["n_predict"], shown["num_predict"]) == (5, "5")
    reply = server.post("/v1/completions", {"prompt": "Hi", "ignore_eos": True}).json()
    assert (reply["model"], reply["usage"]["completion_tokens"]) == ("mine", 5)
    assert server.post("/api/generate", {"model": "other", "stream": False}).json()["model"] == "mine"
    assert server.get("/v1/models").json()["data"][0]["id"] == "mine"


@pytest.mark.parametrize("value", [-0.5, float("nan"), "hot"])
def test_a_bad_value_in_the_file_is_named_with_its_fix(moraine, tmp_path, value):
    path = with_keys(tmp_path, {"general.sampling.temp": value})
    for command in (["plan", path], ["run", path, "Hi", "--max-tokens=1"]):
        command += ["--set=gpu.devices=none", "--set=kv.disk=0"]
        result = moraine(*command)
        assert result.returncode == 2
        assert b"'general.sampling.temp'" in result.stderr and b"sampling.temperature" in result.stderr
        assert moraine(*command, "--set=sampling.temperature=1").returncode == 0


@pytest.mark.parametrize(("setting", "effort"), [("off", "none"), ("low", "low")])
def test_thinking_has_a_default(serve, agent, setting, effort):
    server = serve(agent.model.path, f"--set=sampling.thinking={setting}")

    def prompt(**fields):
        return server.post("/apply-template", {"messages": HI, **fields}).json()["prompt"]

    assert prompt() == agent.prompt(reasoning_effort=effort) != agent.prompt()
    for fields in (
        {"reasoning_effort": "high"},
        {"enable_thinking": False},
        {"chat_template_kwargs": {"enable_thinking": True}},
    ):
        assert prompt(**fields) == agent.prompt(**fields)


def test_a_conversation_with_tools_gets_the_template_for_tools(serve, agent, tmp_path):
    copy = Copy(agent.model.path)
    for_tools = copy.keys["tokenizer.chat_template"][0]
    copy.put({"tokenizer.chat_template": TEMPLATE, "tokenizer.chat_template.tool_use": for_tools})
    server = serve(copy.write(tmp_path))
    assert server.post("/apply-template", {"messages": HI}).json()["prompt"] == "Hi"
    body = {"messages": HI, "tools": as_functions(WEATHER), **agent.play("call")}
    assert server.post("/apply-template", body).json()["prompt"] == agent.prompt(tools=body["tools"])
    assert read_answer("chat", server.post(PATHS["chat"], body).body, False).calls[0][0] == "weather"


def test_the_eos_that_a_file_asks_for_stays_last(serve, tmp_path):
    server = serve(with_keys(tmp_path, {"tokenizer.ggml.add_eos_token": True}), "--set=model.context=64")
    mixed = server.post("/completion", {"prompt": ["a", "b", 70], "n_predict": 1}).json()["prompt"]
    eos = server.get("/props").json()["eos_token"]
    assert mixed.endswith(eos) and mixed.count(eos) == 1
    text = "word " * 100
    tokens = server.post("/tokenize", {"content": text, "add_special": True}).json()["tokens"]
    cut = server.post("/api/embed", {"input": text, "truncate": True}).json()["embeddings"]
    assert cut == server.post("/api/embed", {"input": tokens[:62] + tokens[-1:]}).json()["embeddings"]


EMBEDDING_ROUTES = ["/v1/embeddings", "/api/embed", "/api/embeddings"]


def test_a_chat_model_embeds_only_in_its_own_name(serve):
    server = serve(MODELS / "mixtral.gguf")
    for path in EMBEDDING_ROUTES:
        body = {"input": "Hi"} if path != "/api/embeddings" else {"prompt": "Hi"}
        refused = server.post(path, {**body, "model": "nomic-embed-text"})
        assert refused.status == 404
        assert all(word in refused.body.decode() for word in ("nomic-embed-text", "[models.NAME]", "mixtral"))
        for name in ("mixtral", "mixtral:latest", None):
            reply = server.post(path, {**body, "model": name})
            assert (reply.status, reply.json().get("model", "mixtral")) == (200, "mixtral")


def test_a_model_that_declares_pooling_embeds_under_any_name(serve, tmp_path):
    server = serve(with_keys(tmp_path, {"A.pooling_type": 1}))
    for path in EMBEDDING_ROUTES[:2]:
        assert server.post(path, {"input": "Hi", "model": "other"}).json()["model"] == "model"
