"""Plans with no settings for machines of every shape, and the figures that a buyer reads in them."""

import json
import re

import pytest

from answers import answer, assert_equal, prompt_of
from harness import MODELS
from planning import GIB

V3_Q8_0 = ("deepseek-v3", "--mix", "q8_0")
QWEN3_30B = ("qwen3-30b-a3b",)
QWEN3_235B = ("qwen3-235b-a22b",)


def kv_tokens_in_vram(found):
    return sum(gpu["kv"] + gpu["shared"] for gpu in found["gpus"]) // found["kv_bytes_per_token"]


@pytest.fixture
def described(tmp_path):
    def write(text):
        (tmp_path / "described.toml").write_text(text)
        return ["--machine", tmp_path / "described.toml"]

    return write


@pytest.mark.parametrize(
    ("recipe", "ram", "gpus"),
    [
        (("qwen3.5-27b", "--mix", "q8_0"), 64, [24, 24]),
        (("deepseek-v4-flash",), 256, [8]),
        (V3_Q8_0, 1000, [16]),
        (V3_Q8_0, 1000, [12, 12]),
        (V3_Q8_0, 1000, [80] * 8),
        (QWEN3_30B, 64, [24, 24]),
    ],
)
def test_no_card_is_refused_or_left_idle(plan, hollow, machine, recipe, ram, gpus):
    found = plan(hollow(recipe), machine(ram * GIB, [size * GIB for size in gpus]))
    assert found["device"] == "cuda" and found["disk"]["experts"] == 0
    assert all(gpu["used"] > 0.95 * gpu["capacity"] for gpu in found["gpus"])
    runs = sorted((gpu["first_layer"], gpu["layers"]) for gpu in found["gpus"] if gpu["layers"])
    assert [first for first, _ in runs] == [0] + [first + count for first, count in runs[:-1]]


def test_a_dense_model_and_its_context_are_split_over_two_cards(plan, hollow, machine):
    model = hollow(("qwen3.5-27b", "--mix", "q8_0"))
    assert model.stat().st_size > 27e9
    both, one = (plan(model, machine(64 * GIB, [24 * GIB] * count)) for count in (2, 1))
    assert all(gpu["dense"] > 10 * GIB for gpu in both["gpus"])
    assert kv_tokens_in_vram(both) >= both["context"]
    assert both["host"]["dense"] < 2 * GIB < one["host"]["dense"]
    assert both["predicted"]["decode_tps"] > 1.25 * one["predicted"]["decode_tps"]
    assert any("stay in RAM" in note for note in one["notes"])


def test_a_slow_card_that_would_help_only_long_texts_is_offered_with_its_settings(plan, hollow, described):
    cards = {"RTX 3090": 24, "RTX 3060": 12}
    text = "".join(f'[[gpu]]\nname = "{name}"\nmemory = "{size}GiB"\n' for name, size in cards.items())
    machine = described(f'[host]\nmemory = "64GiB"\ncores = 8\n{text}')
    case = hollow(("qwen2.5-32b",)), machine, "model.context=32768"
    alone = plan(*case)
    (advice,) = [note for note in alone["notes"] if "with another split" in note]
    split = plan(*case, *re.findall(r"--set '(.*?)'", advice))
    before, after = (found["predicted"]["depths"][-1]["decode_tps"] for found in (alone, split))
    assert after > 1.25 * before and f"decode is {after:.0f} tok/s at 32768" in advice
    assert split["predicted"]["decode_tps"] < alone["predicted"]["decode_tps"]
    for layers in range(2, 24, 2):
        by_hand = plan(*case, f"gpu.layers=[{64 - layers},{layers}]")
        assert by_hand["predicted"]["mean_decode_tps"] <= 1.05 * alone["predicted"]["mean_decode_tps"]


def test_a_stated_context_takes_ram_from_the_experts_and_says_what_that_costs(plan, hollow, machine):
    case = hollow(QWEN3_235B), machine(128 * GIB, [24 * GIB])
    long, by_hand = (plan(*case, "model.context=131072", *more) for more in ([], ["kv.host=0"]))
    assert (
        long["predicted"]["depths"][-1]["decode_tps"] > 5 * by_hand["predicted"]["depths"][-1]["decode_tps"]
    )
    (note,) = [note for note in long["notes"] if "short ones decode" in note]
    short = plan(*case, re.search(r"--set (\S+),", note)[1])
    assert f"at {short['predicted']['decode_tps']:.0f} tok/s" in note


def test_prompts_that_would_cost_too_much_decode_are_offered_with_their_setting(plan, hollow, described):
    host = '[host]\nmemory = "1000GiB"\ncores = 16\nbandwidth = "80GB/s"\n'
    case = hollow(V3_Q8_0), described(f'{host}[[gpu]]\nmemory = "6GiB"')
    automatic = plan(*case)
    (note,) = [note for note in automatic["notes"] if "made for decode" in note]
    own, other = automatic["predicted"], plan(*case, re.search(r"--set (\S+),", note)[1])["predicted"]
    gain = own["first_token"]["seconds"] / other["first_token"]["seconds"]
    assert gain > 2 and f"{gain:.1f} times as fast" in note
    stated = int(re.search(r"up to (\d+)% slower", note)[1])
    assert 4 <= 100 * (1 - other["mean_decode_tps"] / own["mean_decode_tps"]) < stated + 1


def test_notes_say_what_would_help_a_small_machine(plan, hollow, described):
    machine = described('[host]\nmemory = "8GiB"\n[[gpu]]\nmemory = "20GiB"')
    model = hollow(("qwen2.5-32b",))
    usual = plan(model, machine)
    notes = " ".join(usual["notes"])
    assert "put kv.dir on a disk with room" in notes and "kv.type=q8_0" in notes
    smaller = plan(model, machine, "kv.type=q8_0")
    assert smaller["context"] > usual["context"] and not any("q8_0" in note for note in smaller["notes"])


def test_more_ram_does_not_send_a_likely_text_to_disk(plan, hollow, described):
    def deep_decode(ram):
        host = f'[host]\nmemory = "{ram}GiB"\ncores = 16\nbandwidth = "80GB/s"\n[disk]\nfree = "1TiB"\n'
        found = plan(hollow(QWEN3_30B), described(f'{host}[[gpu]]\nname = "RTX 4060"\nmemory = "8GiB"'))
        return next(at["decode_tps"] for at in found["predicted"]["depths"] if at["tokens"] == 32768)

    least = deep_decode(13)
    assert all(deep_decode(ram) >= least for ram in (13.5, 14, 15))


def test_a_note_says_why_requests_would_wait(plan, hollow, machine):
    case = hollow(("deepseek-v4-flash",)), machine(256 * GIB, [8 * GIB])
    automatic = plan(*case)
    assert any(f"it runs {automatic['parallel']} sequence" in note for note in automatic["notes"])
    assert not any("at once" in note for note in plan(*case, "server.parallel=1")["notes"])


def test_a_cache_of_experts_in_ram_leaves_the_headroom_to_the_page_cache(plan, hollow, machine):
    case = hollow(QWEN3_235B), machine(104 * GIB, [24 * GIB])
    automatic = plan(*case)
    host = automatic["host"]
    assert automatic["expert_mode"] == "cached" and host["capacity"] - host["used"] > 1.9 * GIB
    by_hand = plan(*case, f"experts.host={host['experts'] + host['capacity'] - host['used']}")
    assert by_hand["predicted"]["decode_tps"] <= 1.05 * automatic["predicted"]["decode_tps"]


@pytest.mark.parametrize("ram", [19.4, 20, 20.8])
@pytest.mark.parametrize("settings", [[], ["model.context=262144"]])
def test_a_model_that_just_fits_keeps_its_experts_and_its_context(plan, hollow, machine, ram, settings):
    found = plan(hollow(QWEN3_30B), machine(int(ram * GIB)), *settings)
    assert (found["disk"]["experts"], found["context"]) == (0, 262144)


@pytest.mark.parametrize("ram", [14.5, 17, 19])
def test_kv_leaves_ram_to_the_rest_of_the_machine(plan, hollow, machine, ram):
    host = plan(hollow(("qwen2.5-32b",)), machine(int(ram * GIB), [12 * GIB]))["host"]
    assert host["capacity"] - host["used"] > host["capacity"] / 128


def test_a_stated_context_gets_the_vram_that_a_hand_would_give_it(plan, hollow, machine):
    case = hollow(QWEN3_235B), machine(256 * GIB, [24 * GIB]), "model.context=65536"
    automatic, by_hand = plan(*case)["predicted"], plan(*case, "kv.vram=12GiB")["predicted"]
    assert automatic["depths"][-1]["tokens"] == 65536
    assert by_hand["depths"][-1]["decode_tps"] <= 1.05 * automatic["depths"][-1]["decode_tps"]
    assert by_hand["decode_tps"] <= 1.05 * automatic["decode_tps"]


def test_a_short_chat_has_the_cache_that_a_long_one_borrows(plan, hollow, machine):
    (gpu,) = plan(hollow(QWEN3_235B), machine(256 * GIB, [24 * GIB]))["gpus"]
    assert gpu["kv"] < GIB and gpu["experts"] >= gpu["shared"] > 10 * GIB


def test_a_named_card_is_priced_by_its_bandwidth(plan, hollow, described):
    def plan_on(keys):
        text = f'[host]\nmemory = "64GiB"\n[[gpu]]\nmemory = "24GiB"\n{keys}'
        return plan(hollow(QWEN3_30B), described(text))

    slow, fast, unknown = (plan_on(f'name = "{name}"') for name in ("NVIDIA L4", "RTX 4090", "Voodoo 2"))
    assert fast["predicted"]["decode_tps"] > 2 * slow["predicted"]["decode_tps"]
    given = plan_on('name = "RTX 4090"\nbandwidth = "300GB/s"')
    assert given["predicted"]["decode_tps"] == pytest.approx(slow["predicted"]["decode_tps"], rel=0.05)
    sources = [
        {rate["name"]: rate["source"] for rate in one["rates"]}["VRAM"] for one in (fast, given, unknown)
    ]
    assert sources == ["published", "given", "assumed"]
    assert any("Voodoo 2" in note for note in unknown["notes"])
    speeds = [depth["decode_tps"] for depth in fast["predicted"]["depths"]]
    assert len(speeds) >= 3 and speeds == sorted(speeds, reverse=True)
    first_token = fast["predicted"]["first_token"]
    assert first_token["seconds"] > first_token["prompt_tokens"] / fast["predicted"]["prefill_tps"] / 2


@pytest.fixture
def with_cards(hollow, described):
    def case(*cards, host=""):
        gpus = "".join(f"[[gpu]]\n{keys}\n" for keys in cards)
        return hollow(QWEN3_30B), described(f'[host]\nmemory = "64GiB"\n{host}\n{gpus}')

    return case


def test_a_name_gives_a_cards_memory_unless_it_leaves_doubt(moraine, plan, with_cards):
    assert plan(*with_cards('name = "RTX 4090"')) == plan(*with_cards('name = "RTX 4090"\nmemory = "24GiB"'))
    assert plan(*with_cards('name = "RTX 4090"\nmemory = "48GiB"'))["gpus"][0]["capacity"] == 48 * GIB
    model, machine = with_cards('name = "2x RTX 3090"')
    refused = moraine("plan", model, *machine)
    assert refused.returncode == 2
    assert re.search("2x RTX 3090.*each card.*memory", refused.stderr.decode())


@pytest.mark.parametrize("memory", ["", 'memory = "64GiB"'])
def test_a_spark_has_one_pool_without_being_told(plan, with_cards, memory):
    card = f'name = "DGX Spark"\n{memory}'
    assert plan(*with_cards(card)) == plan(*with_cards(card, host="unified = true"))


def test_a_card_that_is_too_old_is_not_counted_on(moraine, plan, with_cards):
    model, machine = with_cards('name = "Tesla P40"')
    alone = json.loads(moraine("plan", model, "--json", *machine).stdout)
    assert (alone["fits"], alone["try"]) == (False, ["gpu.devices=none"]) and "Turing" in alone["reason"]
    both = plan(*with_cards('name = "Tesla P40"', 'name = "RTX 4060"'))
    assert both["predicted"] == plan(*with_cards('name = "RTX 4060"'))["predicted"]
    assert ["Turing" in note for note in both["notes"] if "P40" in note] == [True]


def test_a_slow_plan_leads_with_its_speed_and_the_cause(moraine, hollow, machine):
    text = moraine("plan", hollow(("deepseek-v3",)), *machine(128 * GIB, [24 * GIB])).stdout.decode()
    assert text.startswith("It is slow: about 0.") and "read from disk" in text.splitlines()[0]


@pytest.mark.parametrize("recipe", [("gpt-oss-120b",), QWEN3_235B])
def test_unified_memory_holds_one_copy(plan, hollow, described, recipe):
    model = hollow(recipe)
    found = plan(model, described('[host]\nmemory = "120GiB"\nunified = true\n[[gpu]]\nname = "DGX Spark"'))
    tiers = [*found["gpus"], found["host"]]
    assert sum(tier["used"] for tier in tiers) <= 120 * GIB
    weights = sum(tier["dense"] + tier["experts"] for tier in tiers) + found["disk"]["experts"]
    assert weights == pytest.approx(model.stat().st_size, rel=0.02)


def test_a_gpu_that_shares_ram_is_noticed_and_answers_rightly(serve, simulate, moraine):
    model, prompt = MODELS / "mixtral.gguf", prompt_of(20, 1)
    expected = answer(serve(model), prompt)[0]
    simulate("unified")
    settings = ["--set=gpu.devices=[0]", "--set=model.context=256", "--set=kv.disk=0"]
    found = json.loads(moraine("plan", model, "--json", *settings).stdout)
    assert found["host"]["unified"] and found["host"]["kv"] == found["host"]["experts"] == 0
    assert_equal(answer(serve(model, *settings), prompt)[0], expected)
