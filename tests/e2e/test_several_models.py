"""One server for several models: choosing by name, loading on demand, and giving way."""

import json
import random
import re
import shutil
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import ollama
import pytest

from answers import answer, assert_equal, prompt_of
from harness import ENCODERS, MODELS, Server, wait_for

FILES = {"first": "mixtral", "second": "granitemoe", "third": "qwen3next-odd"}
EMULATED = '--set=gpu.devices=["emulated"]'
ROOM_FOR_ONE = EMULATED, "--set=gpu.memory=4MiB"
EMBEDDER = f"--set=models.embedder.path={ENCODERS / 'bert-mean.gguf'}"


def three(*settings):
    arguments = [MODELS / "mixtral.gguf", "--set=model.name=first", "--set=model.context=256"]
    for name in ("second", "third"):
        arguments += [
            f"--set=models.{name}.path={MODELS / FILES[name]}.gguf",
            f"--set=models.{name}.context=256",
        ]
    return *arguments, *settings


def loaded(server):
    return {model["name"] for model in server.get("/api/ps").json()["models"]}


def complete(server, name, **fields):
    body = {"model": name, "prompt": prompt_of(12, 1), "max_tokens": 4, "temperature": 0, "ignore_eos": True}
    return server.post("/v1/completions", body | fields)


class Named:
    """A server as a client sees it that always names one model."""

    def __init__(self, server, name):
        self.server, self.name = server, name

    def post(self, path, body):
        reply = self.server.post(path, body | {"model": self.name})
        assert reply.status != 200 or reply.json()["model"] == self.name
        return reply


@pytest.fixture(scope="module")
def alone(serve_for_module):
    """What each model answers to prompt_of(70, seed) on a server of its own."""
    servers = {name: serve_for_module(MODELS / f"{file}.gguf", EMULATED) for name, file in FILES.items()}
    return {
        (name, seed): answer(servers[name], prompt_of(70, seed))[0] for name in FILES for seed in range(3)
    }


@pytest.fixture(scope="module")
def together(serve_for_module):
    return serve_for_module(
        *three(EMBEDDER, "--set=sampling.top_k=7", "--set=models.second.sampling.top_k=3")
    )


def test_models_that_fit_stay_loaded_and_answer_to_their_names(together, alone):
    assert loaded(together) == {*FILES, "embedder"}
    listed = together.get("/v1/models").json()["data"]
    assert [model["id"] for model in listed] == [*FILES, "embedder"]
    assert [model["capabilities"] for model in listed] == [["completion"]] * 3 + [["embedding"]]
    with ThreadPoolExecutor(6) as pool:
        answers = pool.map(lambda key: answer(Named(together, key[0]), prompt_of(70, key[1]))[0], alone)
        for got, want in zip(answers, alone.values(), strict=True):
            assert_equal(got, want)
    assert "unloaded" not in together.log()


@pytest.mark.parametrize(
    ("asked", "answered"),
    [
        ("Second:latest", "second"),
        ("gpt-4o", "first"),
        (None, "first"),
        (str(MODELS / "granitemoe.gguf"), "first"),
    ],
)
def test_a_name_only_picks_among_the_served_models(together, asked, answered):
    assert complete(together, asked).json()["model"] == answered


def test_embeddings_never_come_from_a_model_that_was_not_meant(together):
    def embed(name):
        return together.post("/v1/embeddings", {"model": name, "input": "a text"})

    assert [embed(name).json()["model"] for name in ("embedder", None, "second")] == ["embedder"] * 2 + [
        "second"
    ]
    unknown = embed("text-embedding-3-small")
    assert unknown.status == 404 and b"'embedder'" in unknown.body and b"[models.NAME]" in unknown.body


def test_each_model_has_its_own_sampling_and_figures(together):
    def top_k(name):
        return together.get(f"/props?model={name}").json()["default_generation_settings"]["params"]["top_k"]

    assert [top_k(name) for name in FILES] == [7, 3, 7]
    assert together.get("/status?model=third").json()["architecture"] == "qwen3next"
    assert together.get("/status?model=absent").status == 404
    assert 'moraine_model_loaded{model="embedder"} 1' in together.get("/metrics").body.decode()


def test_an_encoder_runs_on_the_cpu_sooner_than_displace_the_chat_model(serve):
    server = serve(MODELS / "mixtral.gguf", "--set=model.context=256", *ROOM_FOR_ONE, EMBEDDER)
    assert server.post("/v1/embeddings", {"input": "a text"}).status == complete(server, None).status == 200
    vram = {model["name"]: model["size_vram"] for model in server.get("/api/ps").json()["models"]}
    assert vram["embedder"] == 0 < vram["mixtral"]
    assert "so it runs on the CPU" in server.log() and "unloaded" not in server.log()


def test_keep_alive_ps_and_stop(serve, moraine):
    server = serve(*three(EMBEDDER))
    client = ollama.Client(server.url)
    assert client.generate("second", keep_alive=0).done_reason == "unload"
    assert client.chat("embedder", keep_alive="0s").done_reason == "unload"
    assert moraine("stop", "first", "--url", server.url).returncode == 0
    assert loaded(server) == {"third"} and server.log().count("unloaded") == 3
    assert b"third" in moraine("ps", "--url", server.url).stdout
    assert server.post("/api/generate", {"model": "absent", "keep_alive": 0}).status == 404
    assert server.post("/api/generate", {"model": "third", "keep_alive": "soon"}).status == 400

    # Describing a model, counting tokens and a bad request load nothing.
    client.show("second")
    assert server.post("/tokenize", {"model": "second", "content": "a"}).json()["tokens"]
    assert complete(server, "second", prompt=[10**6]).status == 400
    assert loaded(server) == {"third"} and server.get("/health").status == 200

    assert client.generate("second", keep_alive="1h30m").done_reason == "load"
    (entry,) = [model for model in client.ps().models if model.name == "second"]
    assert (entry.expires_at - datetime.now(UTC)).total_seconds() == pytest.approx(5400, abs=100)
    assert client.embed("embedder", "a text", keep_alive=0.2).load_duration > 0
    client.generate("third", "Hello", raw=True, keep_alive=0, options={"num_predict": 2})
    wait_for(lambda: loaded(server) == {"second"}, "two models to expire")
    client.generate("second", keep_alive=0)
    assert "model" not in server.get("/status").json() and server.get("/metrics").status == 200
    assert client.generate("a-slip", "Hello", keep_alive=0, options={"num_predict": 2}).model == "first"
    assert loaded(server) == {"first"}


def test_a_waiting_request_gets_heartbeats_and_the_busy_model_finishes_first(serve):
    server = serve(*three(*ROOM_FOR_ONE, "--set=server.heartbeat=0.01", "--set=gpu.link=2MB/s"))
    assert loaded(server) == {"first"}
    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(complete, server, "first", max_tokens=200)
        server.wait_for_load(running=1, queued=0)
        stream = complete(server, "second", stream=True).body
        assert busy.result().json()["usage"]["completion_tokens"] == 200
    assert (
        stream.startswith(b": waiting") and b'"model":"second"' in stream and stream.endswith(b"[DONE]\n\n")
    )
    assert loaded(server) == {"second"}


def test_200_random_swaps(serve, alone, moraine, tmp_path):
    cut, spoilt = tmp_path / "cut.gguf", tmp_path / "spoilt.gguf"
    cut.write_bytes((MODELS / "mixtral.gguf").read_bytes()[:-5000])
    shutil.copy(MODELS / "mixtral.gguf", spoilt)
    damaged = [f"--set=models.{path.stem}.path={path}" for path in (cut, spoilt)]
    arguments = three(*ROOM_FOR_ONE, *damaged, "--set=kv.disk=64MiB", "--set=kv.host=1MiB")
    plan = json.loads(moraine("plan", *three(*ROOM_FOR_ONE, "--set=kv.host=1MiB"), "--json").stdout)
    server = serve(*arguments)
    assert "'cut' cannot be served" in server.log()
    spoilt.write_bytes(b"GGUF" + bytes(100))

    def swaps():
        return server.log().count("to make room")

    def client(seed):
        dice = random.Random(seed)
        for _ in range(600):
            if swaps() >= 200:
                return
            name, prompt = dice.choice(list(FILES)), dice.randrange(3)
            luck = dice.random()
            if luck < 0.1:
                reply = complete(server, dice.choice(["cut", "spoilt"]))
                assert reply.status == 500 and b"cannot be loaded" in reply.body
            elif luck < 0.3:
                body = {"model": name, "prompt": prompt_of(70, prompt), "ignore_eos": True, "stream": True}
                with server.start("/v1/completions", body) as connection:
                    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    time.sleep(dice.random() / 30)
            else:
                assert_equal(answer(Named(server, name), prompt_of(70, prompt))[0], alone[name, prompt])
                models = server.get("/status").json()["models"]
                assert sum(model["vram"] for model in models) <= plan["gpus"][0]["capacity"]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(client, range(4)))
    assert swaps() >= 200
    if not server.is_sanitized():
        assert server.resident_bytes(peak=True) <= plan["host"]["used"] - plan["host"]["requests"]

    for name in FILES:
        assert answer(Named(server, name), prompt_of(100, 9))[1] == 0
    for name in FILES:
        assert name not in loaded(server)
        assert answer(Named(server, name), prompt_of(100, 9))[1] >= 96


def test_loaded_models_share_the_disk_tier_within_its_cap(moraine_binary, moraine, tmp_path):
    cap = 1 << 20
    arguments = three(f"--set=kv.dir={tmp_path}", f"--set=kv.disk={cap}")
    for hits in (False, True):
        server = Server(moraine_binary, *arguments)
        try:
            server.wait_until_healthy()
            for seed in range(0 if hits else 12, -1, -1):
                for name in ("first", "second"):
                    assert (answer(Named(server, name), prompt_of(200, seed))[1] > 0) == hits
            assert moraine("kv", "clear", f"--set=kv.dir={tmp_path}").returncode == 1
        finally:
            assert server.close() == 0
        assert cap / 2 < sum(file.stat().st_size for file in tmp_path.iterdir()) <= cap
    assert moraine("kv", "verify", f"--set=kv.dir={tmp_path}").returncode == 0


def test_with_no_model_it_serves_what_list_shows(serve, moraine, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))  # Other tests' imports would be listed.

    def store(repository, source):
        folder = tmp_path / "hub" / f"models--org--{repository}"
        (folder / "snapshots" / ("a" * 40)).mkdir(parents=True)
        (folder / "refs").mkdir()
        (folder / "refs" / "main").write_text("a" * 40)
        shutil.copy(source, folder / "snapshots" / ("a" * 40) / f"{repository}-F16.gguf")

    def served():
        return [model["name"] for model in server.get("/api/tags").json()["models"]]

    server = serve(None)
    assert served() == [] and complete(server, "org/chat").status == 404
    store("chat", MODELS / "mixtral.gguf")
    store("embed", ENCODERS / "bert-mean.gguf")
    wait_for(lambda: served() == ["org/chat:F16", "org/embed:F16"], "the new models")
    assert re.findall(r"^org\S+", moraine("list").stdout.decode(), re.MULTILINE) == served()
    assert loaded(server) == set()
    assert complete(server, "gpt-4o").json()["model"] == "org/chat:F16"
    assert (
        server.post("/api/embed", {"model": "hf.co/org/embed", "input": "a"}).json()["model"]
        == "org/embed:F16"
    )
    assert loaded(server) == set(served())

    store("other", MODELS / "granitemoe.gguf")
    wait_for(lambda: len(served()) == 3, "a third model")
    assert [complete(server, name).json()["model"] for name in ("Other", "other:f16")] == [
        "org/other:F16"
    ] * 2
    unknown = complete(server, "hf:org/absent")
    assert unknown.status == 404 and b"org/other:F16" in unknown.body
    assert len(list((tmp_path / "hub").iterdir())) == 3


def test_the_plan_gives_the_main_model_what_the_small_ones_leave(plan, hollow, machine):
    giant, small, second_giant = (
        hollow((name,)) for name in ("qwen3-235b-a22b", "qwen3-30b-a3b", "gpt-oss-120b")
    )
    case = giant, machine(160 << 30, [24 << 30])
    further = {"embedder": ENCODERS / "nomic-bert.gguf", "small": small, "large": second_giant}
    by_itself = plan(*case)
    found = plan(*case, *(f"models.{name}.path={path}" for name, path in further.items()))
    assert [(model["name"], model["stays_loaded"]) for model in found["models"]] == [
        ("embedder", True),
        ("small", False),
        ("large", False),
    ]
    assert found["gpus"][0]["capacity"] == by_itself["gpus"][0]["capacity"] - found["models"][0]["vram"]
    assert found["host"]["capacity"] == by_itself["host"]["capacity"] - found["models"][0]["ram"]


def test_a_small_model_takes_the_card_that_the_main_one_leaves(plan, hollow, machine):
    case = hollow(("qwen2.5-7b",)), machine(64 << 30, [24 << 30, 8 << 30])
    by_itself, found = plan(*case), plan(*case, EMBEDDER.removeprefix("--set="))
    lost = [a["capacity"] - b["capacity"] for a, b in zip(by_itself["gpus"], found["gpus"], strict=True)]
    assert lost == [0, found["models"][0]["vram"]] and lost[1] > 0


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["models.a.context=5"], "has no path"),
        (["models.a.path=x", "models.a.contxt=5"], "path, context"),
        (["models.a.path=x", "models.a.sampling.top_p=2"], "models.a.sampling.top_p is"),
        (["models.a.path=x", "models.a.top_p=1"], "mean models.a.sampling.top_p"),
        (["models.a=x"], "models.a.path"),
        ([f"models.Mixtral:latest.path={MODELS / 'granitemoe.gguf'}"], "two models are named"),
    ],
)
def test_a_mistake_in_a_further_model_is_named(moraine, settings, cause):
    result = moraine("serve", MODELS / "mixtral.gguf", "--port=0", *(f"--set={text}" for text in settings))
    assert result.returncode == 2 and cause in result.stderr.decode()


@pytest.mark.parametrize("header", ["[[models]]", "[model.a]"])
def test_another_way_to_list_models_gets_ours(moraine, tmp_path, header):
    (tmp_path / "a.toml").write_text(f'{header}\npath = "a.gguf"\n')
    for arguments in (["--config", tmp_path / "a.toml"], ["a.gguf", "b.gguf"]):
        result = moraine("serve", *arguments)
        assert result.returncode == 2 and b"models.NAME" in result.stderr
