"""`moraine plan` on hollow full-size models, and `serve` keeping to its plan."""

import re
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import DEVICES, MODELS, ROOT
from planning import GIB, TIB, TOOL, options
from synth_presets import PRESETS

SMALL = MODELS / "mixtral.gguf"
MODEL_713_GB = ("deepseek-v3", "--mix", "q8_0")
MODEL_406_GB = ("deepseek-v3",)
MODEL_142_GB = ("qwen3-235b-a22b",)
MODEL_94_GB = ("qwen3-235b-a22b", "--layers", "62")
MODEL_28_GB = ("qwen3-30b-a3b", "--layers", "73")
MODEL_19_GB = ("qwen3-30b-a3b",)
MODEL_1_GB = ("qwen3-30b-a3b", "--layers", "2")


def weights_in(found):
    in_memory = sum(tier["dense"] + tier["experts"] for tier in [*found["gpus"], found["host"]])
    return in_memory + found["disk"]["experts"]


def kv_tokens_in(found):
    return (
        sum(tier["kv"] for tier in [*found["gpus"], found["host"], found["disk"]])
        // found["kv_bytes_per_token"]
    )


@pytest.mark.parametrize("count", [1, 8])
def test_713_gb_fit_in_memory_at_the_trained_context(plan, hollow, machine, count):
    model = hollow(MODEL_713_GB)
    found = plan(model, machine(1000 * GIB, [80 * GIB] * count))
    assert [gpu["capacity"] for gpu in found["gpus"]] == [80 * GIB] * count
    assert found["host"]["capacity"] == 1000 * GIB
    assert found["disk"]["experts"] == 0
    assert weights_in(found) >= 0.999 * model.stat().st_size
    assert kv_tokens_in(found) >= found["context"] == 163840
    first = found["gpus"][0]
    assert first["used"] > 79 * GIB
    assert 0 < first["kv"] <= (first["capacity"] - first["dense"]) / 4 < first["experts"]


@pytest.mark.parametrize("sizes", [(8, 48), (12, 12, 24)])
def test_the_order_of_the_cards_changes_only_the_order_of_the_report(plan, hollow, machine, sizes):
    model = hollow(MODEL_406_GB)
    rising, falling = (
        plan(model, machine(512 * GIB, [n * GIB for n in order])) for order in (sizes, sizes[::-1])
    )
    assert [gpu["capacity"] // GIB for gpu in rising["gpus"]] == list(sizes)
    assert [gpu["index"] for gpu in rising["gpus"]] == list(range(len(sizes)))
    assert rising["gpus"][-1]["primary"] and rising["gpus"][-1]["dense"] > 0
    assert rising["gpus"][-1] | {"index": 0} == falling["gpus"][0]
    assert all(gpu["experts"] > 0 for gpu in rising["gpus"])
    assert rising | {"gpus": None} == falling | {"gpus": None}


def test_an_order_of_cards_that_is_given_is_obeyed(plan, hollow, machine):
    found = plan(hollow(MODEL_406_GB), machine(512 * GIB, [48 * GIB, 24 * GIB]), "gpu.devices=[1, 0]")
    assert [(gpu["capacity"] // GIB, gpu["primary"]) for gpu in found["gpus"]] == [(48, False), (24, True)]
    refusal = plan(hollow(MODEL_406_GB), machine(512 * GIB, [GIB, 48 * GIB]), "gpu.devices=[0, 1]")
    assert refusal["try"] == ["gpu.devices=auto"]


def test_28_gb_are_shared_by_two_gpus_and_a_third_is_left_alone(plan, hollow, machine):
    model = hollow(MODEL_28_GB)
    assert model.stat().st_size == pytest.approx(28e9, rel=0.02)
    for count in (2, 3):
        found = plan(model, machine(64 * GIB, [24 * GIB] * count), "model.context=16384")
        first, second, *rest = found["gpus"]
        assert first["experts"] > 0 < second["experts"]
        assert found["host"]["experts"] == found["disk"]["experts"] == 0 == sum(gpu["used"] for gpu in rest)
        assert weights_in(found) == pytest.approx(model.stat().st_size, rel=0.002)


def test_a_budget_for_experts_in_ram_holds_while_serving(plan, serve, tmp_path):
    settings = ["gpu.devices=none", "experts.host=180MiB", "kv.host=4MiB", "kv.disk=0", "model.context=128"]
    model = tmp_path / "model.gguf"  # Not hollow: zero weights would route every token to the same experts.
    subprocess.run([sys.executable, TOOL, *MODEL_1_GB, model], check=True, capture_output=True)
    found = plan(model, [], *settings)
    assert found["host"]["experts"] == 180 << 20 < found["disk"]["experts"]
    server = serve(model, *options(settings))
    model.unlink()
    assert server.post("/v1/completions", {"prompt": list(range(100)), "max_tokens": 4}).status == 200
    assert server.get("/status").json()["experts"]["disk_reads"] > 80
    assert server.resident_bytes(peak=True) <= found["host"]["used"]


def test_a_token_takes_the_size_of_its_keys_and_values(plan, hollow, machine):
    values = 48 * 2 * 4 * 128  # layers, K and V, heads, head size
    arguments = machine(64 * GIB, [24 * GIB])
    assert plan(hollow(MODEL_19_GB), arguments, "model.context=16384")["kv_bytes_per_token"] == 2 * values
    assert (
        values < plan(hollow(MODEL_19_GB), arguments, "kv.type=q8_0")["kv_bytes_per_token"] <= 1.15 * values
    )


def test_deepseek_v3_keeps_only_the_latent(plan, hollow, machine):
    found = plan(hollow(MODEL_713_GB), machine(1000 * GIB, [80 * GIB]), "model.context=16384")
    assert found["kv_bytes_per_token"] == 61 * 576 * 2


def test_deepseek_v4_keeps_a_million_tokens_in_memory(plan, hollow, machine):
    found = plan(hollow(("deepseek-v4-flash", "--experts", "iq2_xxs")), machine(128 * GIB, [24 * GIB]))
    assert found["kv_bytes_per_token"] < 8000
    assert (
        found["context"]
        == 1 << 20
        <= (found["gpus"][0]["kv"] + found["host"]["kv"]) / found["kv_bytes_per_token"]
    )
    assert found["disk"]["experts"] == 0


@pytest.mark.parametrize(
    ("preset", "paged"), [("gpt-oss-120b", 18 * 2 * 8 * 64), ("qwen3-next-80b-a3b", 12 * 2 * 2 * 256)]
)
def test_windowed_and_recurrent_layers_take_no_kv_for_a_token(plan, hollow, machine, preset, paged):
    assert plan(hollow((preset,)), machine(128 * GIB, [24 * GIB]))["kv_bytes_per_token"] == 2 * paged


def test_a_million_tokens_fit_beside_weights_that_nearly_fill_the_gpu(plan, hollow, machine):
    model = hollow(MODEL_94_GB)
    assert 85 * GIB < model.stat().st_size < 96 * GIB
    found = plan(model, machine(64 * GIB, [96 * GIB], 3 * TIB), "model.context=1000000", "kv.disk=2.5TiB")
    assert kv_tokens_in(found) >= found["context"] == 1_000_000
    assert 0 <= 2.5 * TIB - found["disk"]["kv"] < 64 * found["kv_bytes_per_token"]
    assert found["disk"]["experts"] == 0
    assert any("spills" in note for note in found["notes"])
    assert any("trained for 262144" in note for note in found["notes"])


def test_a_context_that_crowds_out_experts_names_the_setting_that_spares_them(plan, hollow, machine):
    roomy = plan(hollow(MODEL_142_GB), machine(64 * GIB, [96 * GIB], 220 * GIB), "model.context=1000000")
    assert roomy["disk"]["experts"] == 0, "a context that can borrow the cache's VRAM crowds nothing out"
    case = hollow(MODEL_142_GB), machine(160 * GIB, [24 * GIB], 220 * GIB), "model.context=1000000"
    crowded = plan(*case)
    spared = plan(*case, re.search(r"--set (kv\.disk=\w+)", " ".join(crowded["notes"]))[1])
    assert spared["disk"]["experts"] < crowded["disk"]["experts"]
    assert spared["predicted"]["decode_tps"] > 2 * crowded["predicted"]["decode_tps"]


def test_406_gb_fit_a_desktop_at_the_speed_of_its_disk(plan, hollow, machine):
    model = hollow(MODEL_406_GB)
    found = plan(model, machine(128 * GIB, [24 * GIB], disk_rate="3GB/s"))
    assert weights_in(found) == pytest.approx(model.stat().st_size, rel=0.03)
    assert found["host"]["experts"] > 100 * GIB
    # A token uses 8 of a layer's 256 experts.
    limit = 3e9 / (found["disk"]["experts"] * 8 / 256)
    assert limit / 4 < found["predicted"]["decode_tps"] <= limit
    faster = plan(model, machine(128 * GIB, [24 * GIB], disk_rate="6GB/s"))
    assert faster["predicted"]["decode_tps"] > 1.5 * found["predicted"]["decode_tps"]


@pytest.mark.parametrize(
    ("gpus", "settings", "cause", "changed"),
    [
        ([24], ["kv.vram=30GiB", "kv.host=1GiB"], "30.0 GiB", {"kv.vram"}),
        ([24], ["experts.vram=20GiB", "kv.vram=8GiB"], "too little", None),
        ([24], ["experts.mode=pinned"], "128.0 GiB", {"experts.mode"}),
        ([24], ["model.context=12000000"], "12000000 tokens", {"kv.disk"}),
        ([24], ["model.context=16000000"], "16000000 tokens", {"model.context", "kv.disk"}),
        ([1], [], "scratch", {"gpu.devices"}),
        ([1, 24], ["gpu.devices=[0]"], "scratch", {"gpu.devices"}),
        ([24], ["gpu.devices=[1]"], "no GPU 1", {"gpu.devices"}),
        ([], ["gpu.devices=[0]"], "no GPU 0", {"gpu.devices"}),
    ],
)
def test_a_refusal_gives_its_cause_and_settings_that_fit(
    plan, hollow, machine, gpus, settings, cause, changed
):
    case = hollow(MODEL_406_GB), machine(128 * GIB, [size * GIB for size in gpus]), *settings
    refusal = plan(*case)
    assert cause in refusal["reason"]
    keys = {setting.partition("=")[0] for setting in refusal["try"]}
    assert keys <= changed if changed else len(keys) == 1
    found = plan(*case, *refusal["try"])
    assert found["fits"]
    assert bool(found["gpus"]) == (24 in gpus), "a GPU that is large enough is kept"


def test_nothing_is_suggested_when_nothing_fits(plan, hollow, machine):
    refusal = plan(hollow(MODEL_406_GB), machine(4 * GIB))
    assert "4.00 GiB" in refusal["reason"]
    assert refusal["try"] == []


def test_the_text_has_a_bar_for_each_tier_or_else_the_remedy(moraine, hollow, machine):
    command = ["plan", hollow(MODEL_19_GB), *machine(64 * GIB, [12 * GIB])]
    text = moraine(*command).stdout.decode()
    bars = dict(re.findall(r"^(GPU 0|RAM|Disk) +\[(.{60})\] +\d+%$", text, re.MULTILINE))
    assert re.fullmatch("D+E+K+S+", bars["GPU 0"].rstrip("."))
    assert re.fullmatch(r"D?E+K+S+\.+", bars["RAM"])
    assert re.fullmatch(r"K+\.+", bars["Disk"])
    assert max(map(len, text.splitlines())) <= 100
    refused = moraine(*command, "--set", "kv.vram=1TiB")
    assert refused.returncode == 3
    assert b"--set kv.vram=auto" in refused.stdout


def test_a_bad_machine_file_is_bad_input(moraine, tmp_path):
    path = tmp_path / "machine.toml"
    for text in [None, "[host]\nmemroy = 1"]:
        if text:
            path.write_text(text)
        result = moraine("plan", SMALL, "--machine", path, "--json")
        assert (result.returncode, result.stdout) == (2, b"")
        assert b"machine.toml" in result.stderr


@pytest.mark.parametrize("command", [["plan"], ["run", "Hello"], ["bench"], ["serve", "--port", "0"]])
def test_a_gpu_that_is_absent_is_never_replaced_by_the_cpu(moraine, monkeypatch, command):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = moraine(command[0], SMALL, *command[1:], "--set", "gpu.devices=[0]")
    assert result.returncode == 3
    assert b"--set gpu.devices=none" in result.stdout + result.stderr
    assert b"loaded" not in result.stderr


@pytest.mark.parametrize("device", ["cpu", "emulated"])
def test_serving_at_full_context_and_batch_stays_within_the_plan(plan, hollow, serve, device):
    context, parallel = 192, 4
    settings = [f"gpu.devices={DEVICES[device]}", f"model.context={context}", f"server.parallel={parallel}"]
    # Every tier is small enough to fill, so that none leaves slack for another part to overrun.
    settings += ["gpu.memory=600MiB", "kv.vram=2MiB", "kv.host=4MiB", "kv.disk=8MiB", "experts.mode=pinned"]
    model = hollow(MODEL_1_GB)
    found = plan(model, [], *settings)
    server = serve(model, *options(settings))

    def fill(first):
        body = {"prompt": list(range(first, first + context - 2)), "ignore_eos": True, "logprobs": 1}
        return server.post("/v1/completions", body).json()["usage"]["total_tokens"]

    with ThreadPoolExecutor(parallel) as pool:
        assert list(pool.map(fill, range(parallel))) == [context] * parallel

    status = server.get("/status").json()["kv"]
    assert status["vram"]["capacity"] == sum(gpu["kv"] for gpu in found["gpus"])
    assert (status["host"]["capacity"], status["disk"]["capacity"]) == (
        found["host"]["kv"],
        found["disk"]["kv"],
    )
    planned = sum(tier["used"] for tier in [found["host"], *found["gpus"]])  # an emulated device is RAM too
    planned -= found["host"]["requests"]  # These take next to none of it.
    assert 0.8 * planned < server.resident_bytes(peak=True) <= planned


@pytest.mark.parametrize(
    ("example", "recipe", "ram", "vram"),
    [
        ("desktop-24gb", ("gpt-oss-120b",), 60, 23),
        ("workstation-96gb", MODEL_142_GB, 250, 95),
        ("server", MODEL_713_GB, 1000, 79),
    ],
)
def test_an_example_file_holds_a_large_model_in_the_memory_of_its_machine(
    plan, hollow, machine, example, recipe, ram, vram
):
    file = ROOT / "deploy" / "examples" / f"{example}.toml"
    found = plan(hollow(recipe), [*machine(ram * GIB, [vram * GIB], 2 * TIB), "--config", file])
    assert found["disk"]["experts"] == 0
    assert kv_tokens_in(found) >= found["context"] == tomllib.loads(file.read_text())["model"]["context"]


SETTINGS = '[model]\npath = "modèles à moi/m.gguf"\n[gpu]\nmemory = "24GB"\n[kv]\nhost = "1.5GiB"\n'
AS_SAVED = {
    "byte-order mark": SETTINGS.encode("utf-8-sig"),
    "CRLF": SETTINGS.replace("\n", "\r\n").encode(),
    "UTF-16": SETTINGS.replace("\n", "\r\n").encode("utf-16"),
    "big-endian UTF-16": f"\ufeff{SETTINGS}".encode("utf-16-be"),
    "lower case": SETTINGS.replace("24GB", "24gb").encode(),
    "spaces": SETTINGS.replace("GB", " GB").replace("GiB", "\u00a0GiB").encode(),
    "decimal comma": SETTINGS.replace("1.5", "1,5").encode(),
}


def test_a_file_as_people_save_it_gives_the_same_plan(plan, hollow, machine, tmp_path):
    (tmp_path / "modèles à moi").mkdir()
    (tmp_path / "modèles à moi" / "m.gguf").symlink_to(hollow(MODEL_19_GB))

    def plan_of(content):
        (tmp_path / "réglages 1.toml").write_bytes(content)
        return plan(f"--config={tmp_path}/réglages 1.toml", machine(64 * GIB, [80 * GIB]))

    clean = plan_of(SETTINGS.encode())
    assert (clean["gpus"][0]["capacity"], clean["host"]["kv"]) == (24 * 10**9, 1.5 * GIB)
    for name, content in AS_SAVED.items():
        assert plan_of(content) == clean, name


@pytest.mark.parametrize(
    ("option", "text"),
    [("--config", '[kv]\nhost = "1,500 MB"'), ("--machine", '[host]\nmemory = "1,024 GiB"')],
)
def test_an_ambiguous_size_is_refused_by_its_line(moraine, tmp_path, option, text):
    (tmp_path / "file.toml").write_text(text)
    result = moraine("plan", SMALL, option, tmp_path / "file.toml")
    assert result.returncode == 2
    assert re.search(rb"line 2: .*decimal point", result.stderr)


@pytest.mark.parametrize(
    ("preset", "vram", "ram", "ample_ram"),
    [("qwen3.8-flash-next", 12, 96, 192), ("deepseek-v4.1-flash", 24, 192, 768)],
)
def test_an_ngram_table_takes_no_vram_and_only_spare_ram(
    plan, hollow, machine, moraine, preset, vram, ram, ample_ram
):
    model = hollow((preset,))
    tight, ample = (plan(model, machine(size * GIB, [vram * GIB])) for size in (ram, ample_ram))
    table = tight["disk"]["table"]
    assert table > 25e9 and tight["host"]["table"] == 0
    assert (ample["host"]["table"], ample["disk"]["table"]) == (table, 0)
    assert tight["predicted"]["decode_tps"] < ample["predicted"]["decode_tps"]
    shown = moraine("plan", model, *machine(ram * GIB, [vram * GIB])).stdout.decode()
    assert "rows, are read from the model file" in " ".join(shown.split())


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_plans_at_its_full_size(plan, hollow, machine, preset):
    model = hollow((preset,))
    found = plan(model, machine(2 * TIB, [96 * GIB]))
    assert found["fits"] and found["predicted"]["decode_tps"] > 1
    assert found["gpus"][0]["dense"] > 0 and found["disk"]["experts"] == 0
