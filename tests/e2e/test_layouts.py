"""Layers over several GPUs, dense weights in RAM, and VRAM that moves between the expert cache and KV."""

import json
import re

import pytest

from answers import answer, assert_equal, prompt_of
from harness import TIMEOUT, fixture_file
from oracle.check import measure
from test_long_contexts import EXACT, passes_the_oracle, plan_of, sets
from test_oracle import FIXTURES, expert_bytes, load
from test_simulated_gpu import SIMULATES_ALL


def emulated(count):
    return f"gpu.devices={json.dumps(['emulated'] * count)}"


def split(moraine, model, devices, count):
    """The gpu.layers that is nearest to even, of those that the model allows, or None."""
    layers = plan_of(moraine, model, emulated(1))["gpus"][0]["layers"]
    cuts = [[a] for a in range(1, layers)]
    if count == 3:
        cuts = [[a, b] for a in range(1, layers) for b in range(a + 1, layers)]
    splits = [[b - a for a, b in zip([0, *cut], [*cut, layers], strict=True)] for cut in cuts]
    for counts in sorted(splits, key=max):
        result = moraine("plan", model, *sets(devices, f"gpu.layers={counts}"))
        if result.returncode == 0:
            return f"gpu.layers={counts}"
        assert b"share weights or KV" in result.stderr
    return None


def short_tiers(plan):
    """KV in VRAM, in RAM and on disk, for the oracle's longest prompt."""
    size = 128 * plan["kv_bytes_per_token"]
    return [f"kv.vram={size}", f"kv.host={size}", "kv.disk=64MiB"]


def layout_for(moraine, model, devices, count, dense_share):
    """Short tiers, on `count` GPUs that hold half of the experts and that share of the dense weights."""
    plan = plan_of(moraine, model, emulated(1))
    settings = [devices, f"experts.vram={expert_bytes(model) // 2 // count}", *short_tiers(plan)]
    if dense_share < 1:
        settings.append(f"gpu.dense={int(dense_share * plan['gpus'][0]['dense'] / count)}")
    if count > 1:
        settings.append(split(moraine, model, devices, count) or pytest.skip("too few layers can be parted"))
    return settings


@pytest.mark.parametrize(("count", "dense_share"), [(1, 0), (2, 1), (3, 0.5)])
@pytest.mark.parametrize("path", FIXTURES)
def test_the_oracle_passes_on_emulated_gpus(serve, moraine, path, count, dense_share):
    model, expected = load(path)
    server = serve(model, *sets(*layout_for(moraine, model, emulated(count), count, dense_share)))
    passes_the_oracle(server, expected)
    assert len(re.findall(r"for layers \d+ to", server.log())) == (count if count > 1 else 0)
    assert ("dense weights stay in RAM" in server.log()) == (dense_share < 1)


SIMULATED = {"deepseek4-odd": 2, "qwen3next-odd": 3, "gemma3-odd": 3}


@pytest.mark.parametrize("path", [each for each in FIXTURES if SIMULATES_ALL or each.id in SIMULATED])
def test_the_oracle_passes_on_simulated_gpus(serve, moraine, simulate, monkeypatch, path, request):
    simulate("")
    monkeypatch.setenv("MORAINE_SIMULATED_GPUS", "3")
    model, expected = load(path)
    count = SIMULATED.get(request.node.callspec.id, 2)
    settings = layout_for(moraine, model, f"gpu.devices={list(range(count))}", count, 0.5)
    server = serve(model, *sets(*settings, "gpu.link=1GB/s", "model.context=384", "server.parallel=1"))
    longest = max(expected["cases"], key=lambda case: len(case["prompt"]))
    assert measure(server.port, [longest], TIMEOUT).within(expected["tolerance"])
    status = server.get("/status").json()
    assert status["device"] == "cuda" and status["kv"]["host"]["used"] > 0


@pytest.mark.parametrize("name", ["llama", "gpt-oss-odd", "deepseek4-odd", "qwen3next-odd"])
def test_a_prefix_stored_under_one_layout_hits_under_the_others(serve, moraine, tmp_path, name):
    model, prompt = fixture_file(name), prompt_of(300, 1)
    two, three = (split(moraine, model, emulated(count), count) for count in (2, 3))
    layouts = [[emulated(2), two], ["gpu.devices=none"], [emulated(1), "gpu.dense=0"]]
    layouts += [[emulated(3), three]] if three else []
    common = [EXACT, f"kv.dir={tmp_path}", "kv.disk=64MiB", "model.context=2048"]
    reference = serve(model, *sets(EXACT, "model.context=2048"))
    for turn, layout in enumerate(layouts):
        server = serve(model, *sets(*common, *layout))
        reply, cached = answer(server, prompt, 8)
        assert_equal(reply, answer(reference, prompt, 8)[0])
        assert cached >= (len(prompt) - 301 if turn > 0 else 0)
        server.process.terminate()
        server.process.wait(TIMEOUT)
        prompt += prompt_of(300, turn + 2)  # So many that a recurrent state is worth the disk again.


@pytest.mark.parametrize(
    ("name", "drafts"), [("qwen3next-odd", True), ("deepseek4-odd", False), ("qwen4exp", False)]
)
def test_passes_and_drafts_give_the_same_answer_when_split(serve, moraine, name, drafts):
    model, prompt = fixture_file(name), prompt_of(2200, 1)
    expected, _ = answer(serve(model, *sets(EXACT, "model.context=2304")), prompt, 24)
    settings = [EXACT, "model.context=2304", emulated(2), split(moraine, model, emulated(2), 2)]
    settings += ["experts.vram=0", "gpu.dense=20KiB"]
    settings += [f"speculation.model={model}", "speculation.tokens=3"] if drafts else []
    server = serve(model, *sets(*settings))
    assert "passes of 2304" in server.log()
    assert_equal(answer(server, prompt, 24)[0], expected)
    assert server.get("/status").json()["speculation"]["accepted"] > 0 or not drafts


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ("[1]", "gpu.layers has 1 count, and there are 2 GPUs"),
        ("[1, 90]", "gpu.layers adds up to 91, and the model runs"),
        ("[0, 0]", "a list of layer counts"),
    ],
)
def test_a_split_that_cannot_be_followed_is_refused(moraine, layers, message):
    result = moraine("plan", fixture_file("llama"), *sets(emulated(2), f"gpu.layers={layers}"))
    assert result.returncode == 2 and message in result.stderr.decode()


def smallest_gpu(moraine, model, settings, is_enough):
    """The least gpu.memory, up to 4 MiB, whose plan `is_enough`."""
    low, high = 0, 1 << 22
    while high - low > 1 << 14:
        middle = (low + high) // 2
        plan = plan_of(moraine, model, *settings, f"gpu.memory={middle}")
        low, high = (low, middle) if plan["fits"] and is_enough(plan) else (middle, high)
    return f"gpu.memory={high}"


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("share", [0.7, 1])
def test_vram_goes_to_a_long_conversation_and_comes_back(serve, moraine, count, share):
    model = fixture_file("mixtral")
    settings = [EXACT, emulated(count), "gpu.link=500MB/s", "speculation.drafter=off"]
    settings += [split(moraine, model, emulated(2), 2)] if count == 2 else []
    token = plan_of(moraine, model, *settings)["kv_bytes_per_token"]
    wanted = share * expert_bytes(model)

    def holds_experts(plan):
        return sum(gpu["experts"] for gpu in plan["gpus"]) >= wanted and plan["gpus"][0]["shared"] > 0

    server = serve(model, *sets(*settings, smallest_gpu(moraine, model, settings, holds_experts)))
    own, most = map(
        int, re.search(r"beyond (\d+) tokens, KV takes VRAM .* up to (\d+) tokens", server.log()).groups()
    )
    reference = serve(model, *sets(EXACT))

    def ask(prompt, tokens):
        """Return the VRAM that is borrowed afterwards, and the share of expert uses that VRAM served."""
        before = server.get("/status").json()["experts"]
        assert_equal(answer(server, prompt, tokens)[0], answer(reference, prompt, tokens)[0])
        status = server.get("/status").json()
        uses = [status["experts"][key] - before[key] for key in ("vram_hits", "cpu", "link")]
        return status["kv"]["vram"]["borrowed"], uses[0] / sum(uses)

    borrowed, at_first = ask(prompt_of(8, 1), 40)
    assert borrowed == 0 and own >= 128
    length = min(most, own + 500) - 40
    borrowed, while_long = ask(prompt_of(length, 2), 30)
    assert borrowed > 0 and while_long < at_first
    assert server.get("/status").json()["kv"]["vram"]["used"] >= length * token
    assert ask(prompt_of(8, 3), 100)[0] == 0
    assert ask(prompt_of(8, 4), 40)[1] >= (1 if at_first == 1 else at_first - 0.15)
