"""What real NVIDIA drivers do, as the simulator plays it. Each ends in the right answer or a clear exit."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from answers import answer, assert_equal, prompt_of
from harness import MODELS, TIMEOUT, Server, begin_reply, wait_for
from test_oracle import expert_bytes

MODEL = MODELS / "mixtral.gguf"
RECURRENT = MODELS / "qwen3next-odd.gguf"
PROMPT = prompt_of(20, 1)
MIB = 2**20


def on_gpu(*settings):
    defaults = [
        "gpu.devices=[0]",
        "model.context=256",
        "server.parallel=1",
        "kv.disk=0",
        "experts.vram=200KiB",
    ]
    return [f"--set={text}" for text in (*defaults, *settings)]


def bytes_read(server):
    return int(re.search(r"rchar: (\d+)", Path(f"/proc/{server.process.pid}/io").read_text())[1])


def mode_of(server):
    return server.get("/status").json()["experts"]["mode"]


@pytest.fixture(scope="module")
def expected(serve_for_module):
    return answer(serve_for_module(MODEL), PROMPT)[0]


@pytest.fixture
def start(serve, simulate, expected):
    """start(faults, *settings) gives a server that has answered rightly, and that read its experts once."""

    def run(faults, *settings):
        simulate("")
        sound = bytes_read(serve(MODEL, *on_gpu(*settings)))
        simulate(faults)
        server = serve(MODEL, *on_gpu(*settings))
        assert_equal(answer(server, PROMPT)[0], expected)
        # Each plan reads the dense weights, which in so small a model are a fair share of it.
        dense = (MODEL.stat().st_size - expert_bytes(MODEL)) * server.log().count("planning again")
        assert bytes_read(server) < sound + dense + expert_bytes(MODEL) // 4
        return server

    return run


def plan_of(moraine, *settings):
    result = moraine("plan", MODEL, "--json", *on_gpu(*settings))
    return json.loads(result.stdout)


def test_a_driver_that_refuses_registrations_over_2_gb(start):
    server = start("largest_pin=2000000000", "kv.host=2100MiB")
    assert mode_of(server) == "pinned"
    assert "falling back" not in server.log()
    assert re.search(r"pinned 2.05 GiB of kv.host .* free VRAM went from", server.log())


@pytest.mark.parametrize(("faults", "cause"), [("no_pinning", "operation not supported"), ("wsl", "WSL")])
def test_a_driver_that_pins_nothing(start, moraine, faults, cause):
    server = start(faults)
    assert mode_of(server) == plan_of(moraine)["expert_mode"] == "unpinned"
    assert re.search(f"{cause}.*falling back to unpinned experts", server.log())
    refusal = plan_of(moraine, "kv.vram=0")
    assert (refusal["fits"], refusal["try"]) == (False, ["kv.vram=auto"])


def test_a_driver_that_stops_pinning_when_it_comes_to_the_experts(start):
    server = start(f"most_pinned={expert_bytes(MODEL) // 2}", "kv.host=0")
    assert mode_of(server) == "unpinned"
    assert re.search("refused to pin .* of experts .*out of memory", server.log())


def test_the_plan_leaves_vram_for_what_pinning_takes(start):
    """The driver takes all but half a MiB of its reserve, so the 4 MiB of page tables must be planned for."""
    server = start("vram_mib=288,late_mib=255", "kv.host=2GiB")
    assert "planning again" not in server.log()
    assert mode_of(server) == "pinned"


def test_a_driver_that_takes_more_than_was_planned_does_not_have_the_experts_read_again(start):
    assert "planning again" in start("vram_mib=288,late_mib=260").log()


def test_a_desktop_is_left_a_gibibyte(start, moraine, simulate):
    simulate("")
    plain = plan_of(moraine)["gpus"][0]["scratch"]
    server = start("watchdog=2000,vram_mib=1056,late_mib=1000")
    assert "planning again" not in server.log()
    assert abs(plan_of(moraine)["gpus"][0]["scratch"] - plain - 768 * MIB) < 8 * MIB


@pytest.mark.parametrize("model", [MODEL, RECURRENT], ids=["attention", "recurrent"])
@pytest.mark.parametrize("step", ["eager", "graph"])
def test_a_host_that_stalls_for_longer_than_the_watchdog_allows(serve, simulate, tmp_path, model, step):
    settings = on_gpu("experts.vram=0", "experts.mode=mmap")
    simulate("")
    expected = answer(serve(model, *settings), PROMPT, 8)[0]
    stall = tmp_path / "stall"
    simulate(f"watchdog=2000,stall={stall}")
    server = serve(model, *settings)
    stall.write_text(step)
    # On a busy machine the first steps may all be eager.
    wait_for(lambda: assert_equal(answer(server, PROMPT, 8)[0], expected) or not stall.exists(), "the stall")
    assert ("running that step again" in server.log()) == (step == "graph")
    assert server.get("/health").status == 200


@pytest.mark.parametrize("gpu", [0, 1])
def test_a_sticky_error_fails_the_requests_and_ends_the_server(
    moraine_binary, moraine, simulate, monkeypatch, tmp_path, gpu
):
    crash = tmp_path / "crash"
    simulate(f"crash={crash}")
    monkeypatch.setenv("MORAINE_SIMULATED_GPUS", "2")
    settings = on_gpu("gpu.devices=[0, 1]", "kv.disk=16MiB", f"kv.dir={tmp_path}/kv")
    server = Server(moraine_binary, MODEL, *settings)
    try:
        server.wait_until_healthy()
        answer(server, prompt_of(70, 2), 1)
        server.wait_for_load(0, 0)
        body = {"prompt": PROMPT, "max_tokens": 200, "ignore_eos": True}
        with (
            server.start("/v1/completions", body | {"stream": True}) as running,
            ThreadPoolExecutor() as pool,
        ):
            server.wait_for_load(1, 0)
            queued = pool.submit(server.post, "/v1/completions", body)
            server.wait_for_load(1, 1)
            crash.write_text(str(gpu))
            events = [
                line for line in begin_reply(running).read().splitlines() if line.startswith(b"data: {")
            ]
        assert queued.result().status == 500
        for error in (json.loads(events[-1].removeprefix(b"data: ")), queued.result().json()):
            assert "illegal memory access" in error["error"]["message"]
        assert server.process.wait(TIMEOUT) == 1
        assert "illegal memory access" in server.log().splitlines()[-1]
    finally:
        server.close()
    assert moraine("kv", "verify", f"--set=kv.dir={tmp_path}/kv").returncode == 0
    assert json.loads(moraine("kv", "list", "--json", f"--set=kv.dir={tmp_path}/kv").stdout)["tokens"] >= 70


@pytest.mark.parametrize(
    ("faults", "said"),
    [
        (
            "largest_graph=0",
            "fails the self-test .*record a graph.*falling back to decoding without CUDA graphs",
        ),
        (
            "largest_graph=24",
            "warning: CUDA failed to record a graph.*falling back to decoding without CUDA graphs",
        ),
        ("no_waiting", "handoff.* where the CPU gave .*falling back to CUDA graphs without kernel overlap"),
        ("wrong_in_graphs=Attend", "attention .*falling back to decoding without CUDA graphs"),
    ],
)
def test_graphs_that_fail_are_done_without(start, faults, said):
    assert re.search(said, start(faults).log())


@pytest.mark.parametrize(
    ("faults", "said"),
    [
        ("overlap_hangs", "did not finish in 5 s: falling back to CUDA graphs without kernel overlap"),
        ("graph_crashes", "illegal memory access.*falling back to decoding without CUDA graphs"),
    ],
)
def test_a_self_test_that_wedges_the_gpu_starts_the_program_again(serve, simulate, expected, faults, said):
    simulate(faults)
    server = serve(MODEL, *on_gpu())
    assert_equal(answer(server, PROMPT)[0], expected)
    assert "starting again" in server.log()
    assert re.search(said, server.log())


def test_settings_from_a_pipe_are_not_lost_in_a_restart(moraine, simulate):
    simulate("graph_crashes")
    arguments = ["serve", MODEL, "--port=0", "--config=/dev/stdin", *on_gpu()]
    result = moraine(*arguments, input=b'[server]\napi_key = "sesame"\n')
    assert result.returncode == 3
    assert re.search("pipe.*gpu.graphs=off", result.stderr.decode().splitlines()[-1])


def test_a_host_tier_that_must_be_pinned_and_cannot_is_not_blamed_on_vram(moraine, simulate):
    simulate("most_pinned=1000000")
    result = moraine("run", MODEL, "Hello", *on_gpu("kv.vram=0", "kv.host=64MiB"))
    assert result.returncode == 3
    assert re.search("refused to pin kv.host .*kv.vram=auto", result.stderr.decode().splitlines()[-1])


def test_automatic_kv_goes_back_to_vram_if_the_driver_will_not_pin_it(serve, moraine, simulate):
    model = MODELS / "llama.gguf"
    simulate("")

    def has_no_kv_in_vram(settings):
        found = json.loads(moraine("plan", model, "--json", *settings).stdout)
        return found["fits"] and found["gpus"][0]["kv"] == 0

    # That is the best plan only where the dense weights nearly fill the card.
    sizes = (on_gpu("experts.vram=auto", f"gpu.memory={size}KiB") for size in range(6000, 9000, 64))
    settings = next(filter(has_no_kv_in_vram, sizes))
    expected = answer(serve(model, *settings), PROMPT)[0]
    simulate(f"most_pinned={8 * MIB}")
    server = serve(model, *settings)
    assert "planning again with KV in VRAM" in server.log()
    assert_equal(answer(server, PROMPT)[0], expected)


def test_graphs_can_be_turned_off(start):
    assert "warning" not in start("graph_hangs", "gpu.graphs=off").log()


@pytest.mark.parametrize(
    ("faults", "op"), [("wrong=ProjectFew", "project of F"), ("wrong=Down", "run_experts of F")]
)
@pytest.mark.parametrize(
    "command", [["run", MODEL, "Hello"], ["serve", MODEL, "--port=0"], ["plan", MODEL]], ids=lambda c: c[0]
)
def test_a_wrong_kernel_gives_no_token(moraine, simulate, command, faults, op):
    simulate(faults)
    result = moraine(*command, *on_gpu())
    assert result.returncode == 3
    assert op in " ".join((result.stdout + result.stderr).decode().split())
    assert command[0] == "plan" or result.stdout == b""


def test_a_kernel_that_always_hangs_ends_in_a_clear_exit(moraine, simulate):
    simulate("hangs=Gather")
    result = moraine("run", MODEL, "Hello", *on_gpu("gpu.graphs=off"))
    assert (result.returncode, result.stdout) == (3, b"")
    assert "gather did not finish" in result.stderr.decode().splitlines()[-1]
