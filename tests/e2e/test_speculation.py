"""Speculative decoding as its users meet it. That it changes no bit is shown in tests/engine/speculate."""

import json
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import planted_model
from harness import DEVICES, MODELS, ROOT, require_device
from mock_hub import Answer
from pulling import CPU, MODEL, assert_fails, write
from synth_model import file_start

WALK = 1000  # The planted model continues it with 1001, 1002 and so on.
DEMO = ROOT / "models" / "demo.gguf"
TRUNK = MODELS / "qwen3next-odd.gguf"
SIDECAR = MODELS.with_name("drafts") / "mtp-qwen3next-odd.gguf"


def settings(*keys):
    return [f"--set={key}" for key in keys]


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Its block is right 80% of the time, and only if it gets the hidden states of the whole text."""
    path = tmp_path_factory.mktemp("planted") / "planted.gguf"
    subprocess.run([sys.executable, ROOT / "tools/planted_model.py", path, "--through-hidden"], check=True)
    return path


@pytest.fixture
def plan(moraine):
    def run(model, *keys):
        return json.loads(moraine("plan", model, "--json", *CPU, *settings(*keys), check=True).stdout)

    return run


def walk(server, prompt=4, tokens=100, **fields):
    body = {"prompt": list(range(WALK, WALK + prompt)), "max_tokens": tokens, "temperature": 0, **fields}
    reply = server.post("/v1/completions", body)
    assert reply.status == 200, reply.body
    return reply.json()


def acceptance(reply):
    return reply["timings"]["draft_n_accepted"] / reply["timings"]["draft_n"]


@pytest.mark.parametrize(
    ("device", "keys"),
    [
        ("cpu", []),
        ("emulated", []),
        ("emulated", ["experts.vram=2MiB"]),
        ("emulated", ["experts.vram=0", "kv.vram=3MiB", "kv.host=16MiB"]),
        ("cuda", []),
        ("cuda", ["experts.vram=2MiB"]),
    ],
)
def test_the_block_reaches_its_planted_acceptance(serve, moraine_binary, planted, device, keys):
    devices = f"gpu.devices={DEVICES[require_device(device, moraine_binary)]}"
    keys = [devices, "model.context=1024", "server.parallel=1", "speculation.tokens=1", *keys]
    server = serve(planted, *settings(*keys))
    first = walk(server, prompt=150, tokens=120)
    assert 0.7 < acceptance(first) < 0.9
    again = walk(server, prompt=200, tokens=70)
    assert again["timings"]["cache_n"] >= 128
    assert 0.65 < acceptance(again) < 0.95
    assert first["choices"][0]["text"].endswith(again["choices"][0]["text"])


def test_with_no_settings_the_block_is_used_and_reported(serve, planted):
    server = serve(planted, *settings("model.context=1024"))
    timings = walk(server, tokens=150)["timings"]
    drafted, accepted = timings["draft_n"], timings["draft_n_accepted"]
    assert drafted > 0  # Whatever they cost here, some rounds probe.
    walk(server, tokens=1)  # The counts of a request's last step follow its reply.
    status = server.get("/status").json()["speculation"]
    assert (status["drafter"], status["drafted"], status["accepted"]) == ("mtp", drafted, accepted)
    assert status["speedup"] == pytest.approx(status["plain_ms"] / status["actual_ms"])
    metrics = server.get("/metrics").body.decode()
    assert f'moraine_draft_tokens_total{{result="accepted"}} {accepted}\n' in metrics
    assert f'moraine_draft_tokens_total{{result="rejected"}} {drafted - accepted}\n' in metrics


def test_replies_are_the_same_with_drafts_and_beside_each_other(serve):
    schema = {"type": "array", "items": {"enum": ["red", "green"]}, "minItems": 9, "maxItems": 9}
    text = "one two three four five six. " * 3 + "one two"
    fields = [
        {},
        {"temperature": 1, "seed": 7, "top_p": 0.9},
        {"temperature": 0.7, "seed": 1, "repeat_penalty": 1.2, "presence_penalty": 0.5},
        {"stop": ["e "]},
        {"json_schema": schema},
        {"max_tokens": 2},
    ]

    def ask(server, own):
        body = {"prompt": text, "max_tokens": 40, "temperature": 0, "logprobs": 3, **own}
        reply = server.post("/v1/completions", body).json()
        return (reply["choices"], reply["usage"]["completion_tokens"]), reply["timings"]

    plain = serve(DEMO, *settings("speculation.drafter=off"))
    expected = [ask(plain, own)[0] for own in fields]
    drafting = serve(DEMO, *settings(f"speculation.model={DEMO}", "speculation.tokens=5"))
    replies, timings = zip(*(ask(drafting, own) for own in fields), strict=True)
    assert list(replies) == expected
    assert timings[1]["draft_n_accepted"] > timings[1]["draft_n"] - 5 > 0  # but for those past the end
    assert timings[4]["draft_n"] > timings[4]["draft_n_accepted"]  # The drafter knows no grammar.
    with ThreadPoolExecutor(len(fields)) as pool:
        assert list(pool.map(lambda own: ask(drafting, own)[0], fields)) == expected


def test_the_plan_counts_the_drafter_and_predicts_its_gain(moraine, plan, planted):
    off, on = plan(planted, "speculation.drafter=off"), plan(planted)
    assert (off["speculation"]["drafter"], on["speculation"]["drafter"]) == ("off", "mtp")
    assert on["host"]["drafter"] > 0 == off["host"]["drafter"]
    table = moraine("plan", planted, *CPU, check=True).stdout.decode()
    assert "G drafter" in table
    assert "from the MTP block" in table


def test_an_automatic_drafter_never_costs_a_plan_much(moraine, tmp_path):
    model, machine, rng = tmp_path / "hollow.gguf", tmp_path / "machine.toml", random.Random(18)
    with model.open("wb") as file:
        shape = planted_model.Shape(layers=48, experts=512)
        opening, _, total = file_start(planted_model.metadata(shape), list(planted_model.layout(shape)))
        file.truncate(file.write(opening) + total)
    chosen = set()
    for _ in range(24):
        gpu = f'[[gpu]]\nmemory = "{int(2 ** rng.uniform(11.3, 16.5))}MiB"' if rng.random() < 0.7 else ""
        machine.write_text(f'[host]\nmemory = "{int(2 ** rng.uniform(11.5, 17))}MiB"\n{gpu}')
        on, off = (
            json.loads(moraine("plan", model, "--json", "--machine", machine, *settings(*keys)).stdout)
            for keys in ([], ["speculation.drafter=off"])
        )
        assert on["fits"] == off["fits"], machine.read_text()
        if on["fits"]:
            chosen.add(on["speculation"]["drafter"])
            assert all(tier["used"] <= tier["capacity"] for tier in [on["host"], *on["gpus"]])
            assert on["context"] >= 0.9 * off["context"]
            assert on["predicted"]["decode_tps"] >= 0.97 * off["predicted"]["decode_tps"]
    assert chosen >= {"mtp", "lookup"}


@pytest.mark.parametrize("command", ["bench", "profile"])
def test_bench_and_profile_show_what_drafts_earned(moraine, command, tmp_path):
    keys = settings(f"speculation.model={DEMO}", "speculation.tokens=2")
    result = moraine(command, DEMO, "--prompt=8", "--generate=24", *CPU, *keys, cwd=tmp_path, check=True)
    text = result.stdout.decode()
    assert "drafts     model: 100% of " in text
    assert "times as fast" not in text.split("drafts  ")[1].splitlines()[0]  # No plain step was timed.
    assert ("speculation.tokens fixes" in text) == (command == "profile")


def test_a_remedy_keeps_a_drafter_that_fits(moraine, planted):
    result = moraine(
        "plan",
        planted,
        *CPU,
        *settings("kv.host=64KiB", "kv.disk=0", "model.context=512", "speculation.drafter=mtp"),
    )
    assert result.returncode == 3
    assert b"kv.host=auto" in result.stdout + result.stderr
    assert b"drafter=off" not in result.stdout + result.stderr


@pytest.mark.parametrize("place", ["mtp-tiny-Q8_0.gguf", "MTP/mtp-tiny-BF16.gguf"])
def test_a_sidecar_is_found_beside_its_model(plan, tmp_path, place):
    model = shutil.copy(TRUNK, tmp_path / "tiny-Q4_K_M.gguf")
    assert plan(model)["speculation"]["drafter"] == "lookup"
    write(tmp_path / "mtp-another.gguf", SIDECAR.with_name("mtp-deepseek4-odd.gguf").read_bytes())
    assert plan(model)["speculation"]["drafter"] == "lookup"
    write(tmp_path / place, SIDECAR.read_bytes())
    assert plan(model)["speculation"]["drafter"] == "mtp"
    assert plan(model, "speculation.drafter=lookup")["speculation"]["drafter"] == "lookup"


def test_a_damaged_sidecar_is_passed_over_unless_it_was_asked_for(moraine, tmp_path):
    model = shutil.copy(TRUNK, tmp_path / "tiny-model.gguf")
    write(tmp_path / "mtp-tiny-model.gguf", SIDECAR.read_bytes()[:-5000])
    assert b"mtp-tiny-model.gguf" in moraine("plan", model, *CPU, check=True).stderr
    assert_fails(moraine("plan", model, *CPU, *settings("speculation.drafter=mtp")), 2, "mtp-tiny-model.gguf")


def test_a_pull_brings_the_sidecar_and_survives_without_it(hub, pull, plan, moraine):
    hub.files = {"Q8_0/tiny-Q8_0.gguf": TRUNK.read_bytes(), "mtp-tiny-Q8_0.gguf": SIDECAR.read_bytes()}
    assert plan(MODEL)["speculation"]["drafter"] == "mtp"  # from the headers alone
    hub.intercept = lambda seen, answer: Answer(404) if "mtp-" in seen.path else None
    assert b"without the MTP sidecar" in moraine("pull", MODEL, check=True).stderr
    hub.intercept = lambda seen, answer: None
    assert plan(pull())["speculation"]["drafter"] == "mtp"


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (["speculation.drafter=mtp"], ["no MTP block", "speculation.model"]),
        (["speculation.drafter=model"], ["speculation.model names none"]),
        (["speculation.drafter=eagle"], ["speculation.drafter", "lookup"]),
        (["speculation.tokens=8"], ["speculation.tokens", "7"]),
        (["speculation.model=absent.gguf"], ["speculation.model", "absent.gguf"]),
        ([f"speculation.model={TRUNK}"], ["speculation.model", "another vocabulary"]),
        ([f"speculation.model={SIDECAR}"], ["speculation.model", "qwen3next"]),
        ([f"speculation.model={SIDECAR}", "speculation.drafter=model"], ["is a sidecar"]),
    ],
)
def test_a_drafter_that_cannot_be_had_is_refused(moraine, keys, words):
    assert_fails(moraine("plan", DEMO, *CPU, *settings(*keys)), 2, *words)
