"""`moraine profile` accounts for all of the time, and names the bottleneck that was planted."""

import json
import socket
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from answers import answer, assert_equal, prompt_of
from harness import DEVICES, MODELS, fixture_file, require_device, wait_for
from model_copy import Copy

MOE = MODELS / "qwen3moe-kquants.gguf"
CPU, EMULATED = "gpu.devices=none", f"gpu.devices={DEVICES['emulated']}"


class Profile:
    def __init__(self, result, folder):
        assert result.returncode == 0, result.stderr.decode()
        self.text = " ".join(result.stdout.decode().split())
        self.summary = json.loads((folder / "summary.json").read_text())
        self.events = json.loads((folder / "trace.json").read_text())["traceEvents"]
        self.advice = [advice["set"] for advice in self.summary["advice"]]

    def slices(self, name):
        return [event for event in self.events if event["name"] == name]


@pytest.fixture
def profile(moraine, tmp_path):
    def run(*arguments):
        words = [f"--set={a}" if isinstance(a, str) and not a.startswith("-") else a for a in arguments]
        return Profile(moraine("profile", *words, "--output", tmp_path / "out"), tmp_path / "out")

    return run


@pytest.fixture(scope="module")
def heavy(tmp_path_factory):
    """A model whose experts are nearly all of its work."""
    model = Copy("glm4moe-odd")
    size, *types = model.keys["glm4moe.expert_feed_forward_length"]
    model.keys["glm4moe.expert_shared_feed_forward_length"] = [size, *types]
    model.widen_experts(16384)
    return model.write(tmp_path_factory.mktemp("heavy"))


@pytest.mark.parametrize(
    ("device", "settings"),
    [
        ("cpu", []),
        ("emulated", ["experts.vram=300KiB"]),
        ("emulated", ["experts.vram=0", "experts.host=300KiB", "kv.vram=0", "kv.host=0"]),
        ("cuda", ["experts.vram=300KiB"]),
    ],
)
def test_the_parts_add_up_to_the_wall_time(profile, moraine_binary, device, settings):
    found = profile(
        MOE, f"gpu.devices={DEVICES[require_device(device, moraine_binary)]}", *settings, "--prompt=300"
    )
    assert found.summary["device"] == device
    for name, tokens in [("decode", 64), ("prefill", 300)]:
        phase = found.summary[name]
        assert phase["tokens"] == tokens
        gpu, cpu, overlap, wait = (
            phase[f"{part}_ms"] for part in ("gpu_busy", "cpu_busy", "overlap", "wait")
        )
        assert gpu + cpu - overlap + wait == pytest.approx(phase["wall_ms"], rel=0.05)
        assert (gpu > 0) == (device != "cpu")
        assert 0 <= overlap <= min(gpu, cpu)
        assert sum(event["dur"] for event in found.slices(name)) == pytest.approx(1000 * phase["wall_ms"])

    ends = defaultdict(list)
    for event in (event for event in found.events if event["ph"] == "X"):
        open_ends = ends[event["tid"]] = [end for end in ends[event["tid"]] if end > event["ts"] + 1e-4]
        assert all(event["ts"] + event["dur"] <= end + 1e-4 for end in open_ends), (
            "slices of a track must nest"
        )
        open_ends.append(event["ts"] + event["dur"])
    assert set(ends) == {event["tid"] for event in found.slices("thread_name")}
    in_a_pass = device != "cpu"  # There a layer's attention and its experts are a slice each.
    assert len(found.slices("layer 0")) - in_a_pass == len(found.slices("model")) > 64
    assert len(found.slices("attention")) >= len(found.slices("model"))


def test_one_thread_is_named(profile, moraine, heavy):
    if json.loads(moraine("plan", heavy, "--json", f"--set={CPU}").stdout)["threads"] == 1:
        pytest.skip("one core")
    found = profile(heavy, CPU, "cpu.threads=1", "--prompt=8")
    assert found.summary["bottleneck_resource"] == "cpu"
    assert "The bottleneck is the CPU, computing experts, with 1 CPU thread on" in found.text


def test_a_missing_expert_cache_is_named(profile, heavy):
    found = profile(
        heavy,
        EMULATED,
        "cpu.isa=portable",
        "experts.vram=0",
        "experts.mode=mmap",
        "--prompt=8",
        "--generate=16",
    )
    assert "no expert cache in VRAM" in found.summary["bottleneck"]
    assert "is normal here: the CPU computes 100% of the expert uses" in found.text
    decode = found.summary["decode"]
    assert decode["gpu_busy_ms"] < decode["cpu_busy_ms"], "a GPU that waits is not busy"


@pytest.mark.parametrize("vram", ["128KiB", "0"])
def test_a_slow_link_is_named_and_gets_the_time_that_its_bytes_take(profile, vram):
    """This model's attention depends on its keys' distances, so the CPU cannot take any of it."""
    found = profile(
        fixture_file("inkling2_loop"),
        EMULATED,
        "gpu.link=20MB/s",
        f"kv.vram={vram}",
        "--prompt=400",
        "--generate=128",  # The link then takes seconds, which no pause of a busy machine outweighs.
    )
    assert found.summary["bottleneck"].startswith("the link to the GPU")
    link = found.summary["decode"]["buses"]["link"]
    assert link["bytes"] > 128 * 200 * 1024
    assert link["gbs"] <= 0.02
    assert found.summary["decode"]["shares_ms"]["link_kv"] >= 0.9 * link["bytes"] / 20e3
    assert "kv.vram=auto" in found.advice


def test_kv_on_disk_is_named(profile):
    found = profile(
        MODELS / "llama.gguf", CPU, "kv.host=0", "kv.io=threads", "--prompt=2000", "--generate=16"
    )
    assert found.summary["bottleneck"] == "the disk, reading KV that does not fit in memory"
    assert found.summary["decode"]["buses"]["disk"]["bytes"] > 16 * 1700 * 1024
    assert found.advice[0] == "kv.host=auto"


def test_with_nothing_to_change_it_says_so(profile, heavy):
    found = profile(heavy, CPU, "--prompt=8")
    assert found.advice == []
    assert "only hardware would help" in found.text


@contextmanager
def kept_busy(server, prompt, count):
    """Asks the same again and again, and yields the answers so far. All must equal the first."""
    expected, answers, stop = answer(server, prompt, count)[0], [], threading.Event()

    def ask():
        while not stop.is_set():
            answers.append(answer(server, prompt, count)[0])

    with ThreadPoolExecutor() as pool:
        asker = pool.submit(ask)
        try:
            yield answers
        finally:
            stop.set()
        asker.result()
    for steps in answers:
        assert_equal(steps, expected)


def test_a_watched_server_is_measured_and_answers_the_same(serve, profile):
    server = serve(MOE, "--set", EMULATED, "--set=experts.vram=0", "--set=cpu.isa=portable")
    with kept_busy(server, prompt_of(40, 1), 6) as answers:
        found = profile(f"--url={server.url}/v1", "--seconds=1")
    assert found.summary["workload"] == "the server's own requests"
    assert 0 < found.summary["decode"]["tokens"] <= 6 * len(answers)


@pytest.mark.parametrize("name", ["deepseek2-odd-new", "deepseek4-odd", "gpt-oss-odd", "qwen3next-odd"])
def test_timing_attention_disturbs_no_sequence(serve, profile, name):
    """With KV spilled, a profile ends by running attention alone, here in the middle of a request."""
    settings = [EMULATED, "kv.vram=0", "kv.host=0", "cpu.isa=portable", "model.context=2048"]
    server = serve(MODELS / f"{name}.gguf", *(f"--set={each}" for each in settings))

    def streams_kv():
        return profile(f"--url={server.url}", "--seconds=0.3").summary["decode"]["buses"]["disk"]["bytes"]

    with kept_busy(server, prompt_of(1200, 1), 24):
        wait_for(streams_kv, "a profile of decoding from disk")


def test_an_idle_server_is_given_a_request(serve, profile):
    found = profile(
        f"--url={serve(MOE, '--set=server.api_key=k').url}",
        "server.api_key=k",
        "--seconds=0",
        "--prompt=20",
        "--generate=5",
    )
    assert "the server was idle" in found.text
    assert (found.summary["prefill"]["tokens"], found.summary["decode"]["tokens"]) == (20, 5)


def test_one_profile_is_taken_at_a_time_and_ends_with_its_client(serve):
    server = serve(MOE)
    assert server.post("/profile", {"seconds": 601}).status == 400
    with (
        closing(server.start("/profile", {"seconds": 600})),
        closing(server.start("/profile", {"seconds": 600})),
    ):
        wait_for(lambda: server.log().count("/profile' 400") == 2, "a refusal")
    quick = {"seconds": 0, "prompt": 1, "generate": 0}
    wait_for(lambda: server.post("/profile", quick).status == 200, "the first profile to end")


def test_only_an_earlier_profile_is_replaced(moraine, tmp_path):
    def run():
        return moraine("profile", MOE, f"--set={CPU}", "--prompt=4", "--generate=2", "--output", tmp_path)

    report = tmp_path / "report.html"
    report.write_text("My thesis")
    refused = run()
    assert (refused.returncode, report.read_text()) == (2, "My thesis")
    assert b"report.html" in refused.stderr
    report.unlink()
    assert run().returncode == run().returncode == 0


def test_faults_are_explained(serve, moraine, tmp_path):
    guarded = serve(MOE, "--set=server.api_key=secret")
    (tmp_path / "file").touch()
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        for arguments, status, cause in [
            ([f"--url={guarded.url}"], 2, "server.api_key"),
            ([f"--url=http://127.0.0.1:{unheard.getsockname()[1]}"], 1, "cannot reach"),
            (["--url=ftp://127.0.0.1"], 2, "expected http://"),
            ([MOE, f"--url={guarded.url}"], 2, "not both"),
            ([MOE, f"--set={CPU}", "--prompt=5000"], 2, "do not fit the context"),
            ([MOE, f"--output={tmp_path}/file/out"], 2, "cannot make the folder"),
        ]:
            result = moraine("profile", *arguments, cwd=tmp_path)
            assert (result.returncode, cause in result.stderr.decode()) == (status, True), result.stderr
