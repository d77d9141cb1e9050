"""Long prompts and long contexts: who does what, in bytes and launches, and that no answer changes."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from answers import answer, assert_equal, prompt_of
from harness import DEVICES, MODELS, TIMEOUT, fixture_file, require_device, wait_for
from model_copy import Copy
from oracle.check import measure
from test_oracle import FIXTURES, expert_bytes, load
from test_simulated_gpu import SIMULATES_ALL

EMULATED = f"gpu.devices={DEVICES['emulated']}"
# With activations in float, only the order of sums differs between placements.
EXACT = "cpu.isa=portable"


def sets(*settings):
    return [f"--set={text}" for text in settings]


def plan_of(moraine, model, *settings):
    return json.loads(moraine("plan", model, "--json", *sets(*settings)).stdout)


def link_bytes(server):
    return float(
        re.search(r'transferred_bytes_total\{path="link"\} (\S+)', server.get("/metrics").body.decode())[1]
    )


def passes_the_oracle(server, expected):
    deviation = measure(server.port, expected["cases"], TIMEOUT)
    assert deviation.within(expected["tolerance"]), (
        deviation.wrong_tokens,
        deviation.mean,
        deviation.largest,
    )


@pytest.fixture(params=["emulated", "cuda"])
def device(request, moraine_binary):
    return f"gpu.devices={DEVICES[require_device(request.param, moraine_binary)]}"


@pytest.mark.parametrize("path", FIXTURES)
def test_the_oracle_passes_while_the_cpu_attends_to_kv_in_ram(serve, moraine, path, device):
    model, expected = load(path)
    token = plan_of(moraine, model, "gpu.devices=none")["kv_bytes_per_token"]
    tiers = [f"kv.vram={128 * token}", "kv.host=16MiB", "kv.disk=0", "gpu.link=500MB/s"]
    passes_the_oracle(serve(model, *sets(device, *tiers)), expected)


@pytest.mark.parametrize("path", FIXTURES)
def test_the_oracle_passes_with_only_what_vram_lacks_in_ram(serve, path, device):
    model, expected = load(path)
    size = expert_bytes(model)
    if size == 0:
        pytest.skip("the model has no experts")
    server = serve(model, *sets(device, f"experts.vram={size * 6 // 10}", f"experts.host={size * 7 // 10}"))
    passes_the_oracle(server, expected)
    uses = server.get("/status").json()["experts"]
    assert (uses["mode"], uses["disk_reads"]) == ("pinned", 0)
    assert uses["vram_hits"] > 0 and uses["cpu"] + uses["link"] > 0


@pytest.mark.parametrize("name", ["llama", "gpt-oss-odd", "deepseek2-odd-new", "qwen3next-odd"])
@pytest.mark.parametrize("drafter", ["off", "lookup"])
def test_the_cpu_takes_kv_off_a_slow_link(serve, moraine, name, drafter):
    model, prompt, count = fixture_file(name), prompt_of(50, 1) * 30, 40
    expected, _ = answer(serve(model, *sets(EXACT, "model.context=2048")), prompt, count)
    token = plan_of(moraine, model, "gpu.devices=none")["kv_bytes_per_token"]
    tiers = [f"kv.vram={256 * token}", "kv.host=16MiB", "kv.disk=0", "gpu.link=20MB/s"]
    server = serve(
        model, *sets(EMULATED, EXACT, "model.context=2048", f"speculation.drafter={drafter}", *tiers)
    )
    answer(server, prompt, 1)
    before = link_bytes(server)
    assert_equal(answer(server, prompt, count)[0], expected)
    assert link_bytes(server) - before < 0.5 * count * (len(prompt) - 256) * token


# One model for each kind of buffer or state that outlives a chunk. The others take minutes.
KINDS = {
    "deepseek2-odd-new",
    "deepseek4-odd",
    "deepseek41",
    "glm5-next",
    "gpt-oss-odd",
    "kimi-k3",
    "qwen4exp",
}


@pytest.mark.parametrize("path", [each for each in FIXTURES if SIMULATES_ALL or each.id in KINDS])
def test_a_prompt_of_several_chunks_gives_the_same_answer_in_a_pass(serve, moraine, path):
    model, _ = load(path)
    size = expert_bytes(model)
    settings = [EXACT, "model.context=2400", "server.parallel=1"]
    hybrid = [EMULATED, *settings, f"experts.vram={size // 3}"]
    plan = plan_of(moraine, model, *hybrid)
    if size == 0:
        assert plan["pass"] == plan["chunk"]
        return
    prompt = [token % 256 for token in prompt_of(2200, 2)]
    assert plan["chunk"] < len(prompt) <= plan["pass"]
    server = serve(model, *sets(*hybrid))
    assert_equal(answer(server, prompt, 2)[0], answer(serve(model, *sets(*settings)), prompt, 2)[0])


@pytest.mark.parametrize("host_tokens", [4096, 512])
@pytest.mark.parametrize("name", ["mixtral", "qwen3next-odd"])
def test_a_pass_may_be_longer_than_the_kv_that_vram_holds(serve, moraine, name, host_tokens):
    model, settings = fixture_file(name), [EXACT, "model.context=2400", "server.parallel=1"]
    token = plan_of(moraine, model, "gpu.devices=none")["kv_bytes_per_token"]
    tiers = [f"kv.vram={512 * token}", f"kv.host={host_tokens * token}", "kv.disk=64MiB", "experts.vram=0"]
    server, alone = serve(model, *sets(EMULATED, *settings, *tiers)), serve(model, *sets(*settings))
    for length in (1300, 1500):
        observed, cached = answer(server, prompt_of(1500, 1)[:length], 3)
        assert_equal(observed, answer(alone, prompt_of(1500, 1)[:length], 3)[0])
    assert cached >= 1280


@pytest.fixture(scope="module")
def heavy(tmp_path_factory):
    """A model whose experts outweigh all else that crosses the link."""
    model = Copy("qwen3moe-kquants")
    model.widen_experts(1024)
    return model.write(tmp_path_factory.mktemp("heavy"))


def test_no_expert_crosses_the_link_twice_for_one_prompt(serve, heavy):
    server = serve(heavy, *sets(EMULATED, "cpu.threads=1", "model.context=8448", "experts.vram=0"))
    answer(server, prompt_of(8192, 3), 1)
    wait_for(lambda: link_bytes(server) > 0, "the pass to be counted")
    uses = server.get("/status").json()["experts"]
    assert uses["link"] > 0
    # An expert that was streamed for each of the four chunks would count four times its share.
    assert link_bytes(server) <= 2 * expert_bytes(heavy) * uses["link"] / (uses["link"] + uses["cpu"])


@pytest.mark.parametrize("name", ["mixtral", "qwen3next-odd", "deepseek4-odd", "nemotron_h_moe-latent"])
def test_requests_that_come_and_go_during_a_pass_change_no_answer(serve, name):
    model, long, short = fixture_file(name), prompt_of(3000, 4), [prompt_of(5, seed) for seed in range(3)]
    long, *short = ([token % 256 for token in prompt] for prompt in (long, *short))
    settings = [EXACT, "model.context=4096", "kv.disk=0"]
    alone = serve(model, *sets(*settings))
    expected = [answer(alone, prompt, 4)[0] for prompt in (long, *short)]
    server = serve(model, *sets(EMULATED, *settings, f"experts.vram={expert_bytes(model) // 3}"))
    with ThreadPoolExecutor() as pool:
        passing = pool.submit(answer, server, long, 4)
        for turn in range(10_000):
            assert_equal(answer(server, short[turn % 3], 4)[0], expected[1 + turn % 3])
            if passing.done():
                break
        assert_equal(passing.result()[0], expected[0])


def test_short_prompts_are_answered_while_a_pass_goes_on_and_a_disconnect_ends_it(serve):
    """The first layer's attention takes sixteen chunks, the last of them seconds each."""
    server = serve(
        MODELS / "mixtral.gguf", *sets(EMULATED, EXACT, "model.context=40000", "experts.vram=0", "kv.disk=0")
    )
    connection = server.start("/v1/completions", {"prompt": prompt_of(32000, 5), "max_tokens": 1})
    server.wait_for_load(1, 0)
    with connection, ThreadPoolExecutor() as pool:
        for reply in [
            pool.submit(answer, server, prompt_of(length, length), 1) for length in (1500, 200, 20)
        ]:
            reply.result()
        server.wait_for_load(1, 0)
    server.wait_for_load(0, 0)
    uses = server.get("/status").json()["experts"]
    assert uses["cpu"] + uses["link"] < 32000, "the pass went on to its experts"


@pytest.mark.parametrize(("name", "reads"), [("mixtral", 1), ("qwen3next-odd", 2)])
def test_prompts_that_come_together_do_not_each_compute_the_start_that_they_share(serve, name, reads):
    server = serve(fixture_file(name), *sets(EMULATED, "model.context=4096", "experts.vram=0"))
    prompts = [prompt_of(1504, 6) + prompt_of(40, seed) for seed in range(7, 12)]
    with ThreadPoolExecutor() as pool:
        cached = [hit for _, hit in pool.map(lambda prompt: answer(server, prompt, 1), prompts)]
    assert sum(hit >= 1504 for hit in cached) >= len(prompts) - reads, cached


@pytest.mark.parametrize(
    ("name", "first_of_layer", "most"),
    [
        ("qwen3moe-kquants", "ProjectFew RotateAndStore", 9),
        ("deepseek4-odd", "WriteHyperResidual ProjectThin ProjectFew", 28),
    ],
)
def test_a_hybrid_decode_layer_takes_few_launches(serve, simulate, tmp_path, name, first_of_layer, most):
    model = MODELS / f"{name}.gguf"
    settings = [
        "gpu.devices=[0]",
        "model.context=2048",
        "server.parallel=1",
        f"experts.vram={expert_bytes(model) // 2}",
    ]
    simulate(f"list_launches={tmp_path / 'launches'}")
    answer(serve(model, *sets(*settings)), [1, 2], 2)
    graph = next(
        line
        for line in (tmp_path / "launches").read_text().splitlines()
        if "DrawTokens" in line and "Embed" in line
    )
    layers = [
        f"{first_of_layer}{rest}".split()
        for rest in graph.partition(" FindBest")[0].split(first_of_layer)[1:]
    ]
    layers[-1].pop()  # the head's product
    hybrid = [layer for layer in layers if "Fetch" in layer]
    assert hybrid and max(map(len, hybrid)) <= most, hybrid
