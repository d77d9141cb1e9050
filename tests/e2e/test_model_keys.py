"""Every key of a model is applied, known to be harmless, or refused by name. `A.` is the architecture."""

import json

import pytest

from harness import DEVICES, MODELS, TIMEOUT, require_device
from model_copy import Copy
from oracle.check import measure

# What transformers predicts for fixtures with changed keys; tools/oracle/variants.py wrote it.
VARIANTS = json.loads((MODELS.parent / "model_variants.json").read_text())["variants"]
CPU = "--set=gpu.devices=none"


def check(server, model, cases=None):
    deviation = measure(server.port, cases or model.expected["cases"], TIMEOUT)
    assert deviation.within(model.expected["tolerance"]), (deviation.wrong_tokens, deviation.largest)


def variant(name):
    return Copy(VARIANTS[name]["fixture"]).put(VARIANTS[name]["keys"]), VARIANTS[name]["cases"]


@pytest.mark.parametrize("name", VARIANTS)
def test_a_key_that_changes_the_arithmetic_is_applied(serve, tmp_path, name):
    """A variant's routers may have near ties, so it runs on the kernels that keep activations in float."""
    model, cases = variant(name)
    check(serve(model.write(tmp_path), "--set=cpu.isa=portable"), model, cases)


@pytest.mark.parametrize("device", ["emulated", "simulated", "cuda"])
@pytest.mark.parametrize("name", ["temperature", "latent-temperature"])
def test_the_temperature_follows_the_position_in_a_replayed_step(
    serve, moraine_binary, monkeypatch, tmp_path, name, device
):
    """The shortest prompt passes the temperature's first length while it is continued."""
    model, cases = variant(name)
    if device == "simulated":
        module = moraine_binary.parent / "libmoraine_cuda_simulated.so"
        if not module.exists():
            pytest.skip("the simulator is not built")
        monkeypatch.setenv("MORAINE_CUDA_MODULE", str(module))
    devices = DEVICES["cuda" if device == "simulated" else require_device(device, moraine_binary)]
    settings = [f"gpu.devices={devices}", "model.context=384", "server.parallel=1"]
    length = VARIANTS[name]["keys"]["A.attention.temperature_length"]
    assert len(cases[0]["prompt"]) < length < len(cases[0]["prompt"] + cases[0]["tokens"]) - 1
    check(serve(model.write(tmp_path), *(f"--set={setting}" for setting in settings)), model, cases[:2])


@pytest.mark.parametrize(
    ("names", "beta_fast", "warns"),
    [
        ({"name": "Kimi K2 Instruct Bf16 Safetensors"}, 1, False),
        ({"name": "Models", "basename": "Kimi-K2", "finetune": "Instruct"}, 1, False),
        ({"name": "Kimi-K2-0905"}, 1, False),
        ({"name": "Pruned", "base_model.0.name": "Kimi K2 Instruct 0905"}, 1, False),
        ({"name": "Kimi-K2.5", "base_model.0.name": "Kimi K2 Instruct"}, 32, False),
        ({"name": "Kimi K2 Thinking"}, 1, True),
        ({"name": "Models"}, 32, True),
    ],
)
def test_kimi_k2_without_beta_fast_goes_by_its_names(serve, tmp_path, names, beta_fast, warns):
    model = Copy("deepseek2-odd-new").put({"tokenizer.ggml.pre": "kimi-k2"})
    model.put({f"general.{key}": value for key, value in names.items()})
    server = serve(model.write(tmp_path), "--set=cpu.isa=portable")
    check(server, model, VARIANTS["beta-fast-1"]["cases"] if beta_fast == 1 else None)
    assert ("deepseek2.rope.scaling.yarn_beta_fast" in server.log()) == warns


GRANITE_4_WITHOUT_MAMBA = {
    "A.attention.head_count_kv": [1, 1],
    "A.rope.scaling.finetuned": True,
    **{
        f"A.ssm.{key}": 4
        for key in ("conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank")
    },
}
OLLAMA_QWEN35 = {
    "A.attention.head_count_kv": [0, 0, 0, 1],
    "A.feed_forward_length": 0,
    "A.mrope_sections": [6, 5, 5],
    "A.rope.mrope_section": [6, 5, 5],
    "A.rope.mrope_interleaved": True,
    "A.norm_top_k_prob": True,
    "A.ssm.v_head_reordered": True,
    "A.image_token_id": 7,
    "A.vision_start_token_id": 8,
    "A.vision_end_token_id": 9,
}
NEUTRAL = {
    "A.attention.causal": True,
    "A.attention.max_alibi_bias": 0.0,
    "A.attention.rope_pattern": [True, True],
    "A.attention.sliding_window": 4096,
    "A.attention.temperature_scale": 0.0,
    "A.attention.temperature_length": 8,
    "A.embedding_scale": 1.0,
    "A.expert_group_count": 1,
    "A.expert_group_used_count": 1,
    "A.final_logit_softcapping": 0.0,
    "A.rope.freq_base_swa": 1e6,
    "A.rope.scaling.type": "",
}
SAME_MODEL = {
    "antirez": ("deepseek4-odd", {"A.nextn_predict_layers": 1}),
    "counted-mtp-block-left-out": ("qwen3next-odd", {"A.block_count": 7, "A.nextn_predict_layers": 2}),
    "mtp-block-unannounced": ("glm4moe-odd", {"A.nextn_predict_layers": None}),
    "mtp-block-uncounted": ("glm4moe-odd", {"A.block_count": 2}),
    "more-mtp-blocks-announced": ("glm4moe-odd", {"A.nextn_predict_layers": 2}),
    "glm-4.7-flash": ("deepseek2-odd-new", {"A.expert_gating_func": None}),
    "gating-of-0": ("deepseek2-odd-old", {"A.expert_gating_func": 0}),
    "stated-beta-fast": (
        "deepseek2-odd-new",
        {
            "tokenizer.ggml.pre": "kimi-k2",
            "general.name": "Kimi K2 Instruct",
            "A.rope.scaling.yarn_beta_fast": 32.0,
        },
    ),
    "no-shared-width": ("qwen3next-odd", {"A.expert_shared_feed_forward_length": None}),
    "neutral-values": ("mixtral", NEUTRAL),
    "llama.cpp-deepseek4": (
        "deepseek4-odd",
        {"A.embedding_length_out": 128, "A.swiglu_clamp_shexp": [10.0] * 3, "A.rope.freq_base_swa": 160000.0},
    ),
    "llama.cpp-gpt-oss": (
        "gpt-oss-odd",
        {"A.rope.scaling.yarn_truncate": False, "A.rope.scaling.yarn_beta_fast": 32.0},
    ),
    "llama.cpp-glm-4.5v": ("glm4moe-odd", {"A.rope.dimension_sections": [2, 3, 3, 0]}),
    "llama.cpp-granite-4": ("granitemoe", GRANITE_4_WITHOUT_MAMBA),
    "llama.cpp-qwen3": (
        "qwen3",
        {"A.rope.scaling.yarn_ext_factor": 1.0, "A.rope.scaling.yarn_attn_factor": 1.0},
    ),
    "recurrent-layers-overrule-the-interval": (
        "qwen35moe-odd",
        {"A.attention.recurrent_layers": [True, True, True, False], "A.full_attention_interval": 2},
    ),
    "ollama-llama": ("llama", {"A.attention.head_dim": 64, "A.attention.layer_norm_epsilon": 1e-5}),
    "ollama-qwen3moe": (
        "qwen3moe-kquants",
        {"A.expert_feed_forward_length": None, "A.norm_top_k_prob": True},
    ),
    "ollama-qwen35moe": ("qwen35moe-odd", OLLAMA_QWEN35),
    "ollama-gemma3": (
        "gemma3-odd",
        {
            "A.attention.sliding_window_pattern": [layer != 5 for layer in range(7)],
            "A.rope.local.freq_base": 10000.0,
            "A.mm.tokens_per_image": 256,
        },
    ),
    "provenance": (
        "qwen3",
        {"general.anything": 3, "quantize.imatrix.file": "x", "mradermacher.quantize_version": "2"},
    ),
}


@pytest.mark.parametrize(("name", "keys"), SAME_MODEL.values(), ids=SAME_MODEL)
def test_other_converters_keys_give_the_same_model(serve, tmp_path, name, keys):
    model = Copy(name).put(keys)
    server = serve(model.write(tmp_path))
    check(server, model)
    assert "unknown keys" not in server.log()


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen3", "A.a_key_from_the_future", 1),
        ("qwen3", "A.a_table_from_the_future", [[1], [2]]),
        ("deepseek4-odd", "A.attention.temperature_scale", 0.1),
        ("llama", "A.attention.temperature_scale", 0.1),  # Nothing gives its length.
        ("qwen3", "A.attention.causal", False),
        ("llama", "A.attention.sliding_window", 128),
        ("llama", "A.attention.rope_pattern", [True, False]),
        ("llama", "A.attention.head_count_kv", [2, 3]),
        ("llama", "A.attention.head_dim", 32),
        ("llama", "A.logit_scale", 2.0),
        ("llama", "A.ssm.state_size", 16),
        ("gemma3-odd", "A.attn_logit_softcapping", 50.0),
        ("gemma3-odd", "A.final_logit_softcapping", 30.0),
        ("granitemoe", "A.rope.scaling.finetuned", False),
        ("mixtral", "A.expert_gating_func", 2),
        ("mixtral", "A.expert_weights_norm", False),
        ("gpt-oss-odd", "A.rope.freq_base_swa", 10000.0),
        ("qwen3", "A.rope.scaling.yarn_attn_factor", 1.5),
        ("llama", "A.rope.scaling.yarn_attn_factor", 1.5),
        ("qwen3", "A.rope.scaling.yarn_ext_factor", 0.5),
        ("qwen3", "prism.hadamard.version", 1),
        ("qwen3", "adapter.type", "lora"),
        ("qwen3", "acme.rotated", ["blk.0.attn_q.weight"]),
        ("qwen3", "tokenizer.ggml.pre", "from-the-future"),
        ("qwen3", "tokenizer.ggml.model", "rwkv"),
        ("qwen3", "tokenizer.ggml.tokens", None),
        ("qwen3", "tokenizer.ggml.eos_token_id", 1000),
    ],
)
def test_plan_and_serve_refuse_a_key_alike(moraine, tmp_path, name, key, value):
    model = Copy(name).put({key: value})
    path = model.write(tmp_path)
    plan, serve = moraine("plan", path, "--json", CPU), moraine("serve", path, "--port=0", CPU)
    assert (plan.returncode, serve.returncode, plan.stdout) == (2, 2, b"")
    assert plan.stderr.splitlines()[-1] == serve.stderr.splitlines()[-1]
    assert model.full_name(key).removesuffix("_scale") in plan.stderr.decode()


def test_a_refusal_gives_every_key_its_value_and_the_one_expected(moraine, tmp_path):
    path = Copy("llama").put({"A.attention.causal": False, "A.novel": "yes"}).write(tmp_path)
    error = moraine("plan", path, CPU).stderr.decode()
    assert "'llama.attention.causal' = false (expected true), 'llama.novel' = 'yes'" in error


def test_plan_refuses_the_template_that_serve_does(moraine, tmp_path):
    (tmp_path / "broken.jinja").write_text("{% if %}")
    result = moraine("plan", MODELS / "llama.gguf", CPU, f"--set=model.chat_template={tmp_path}/broken.jinja")
    assert result.returncode == 2
    assert b"broken.jinja" in result.stderr


def test_an_unknown_namespace_is_named_in_a_warning(moraine, tmp_path):
    result = moraine("plan", Copy("llama").put({"acme.build": 7}).write(tmp_path), CPU)
    assert result.returncode == 0
    assert b"'acme.build'" in result.stderr


@pytest.mark.parametrize(
    ("name", "keys", "cause"),
    [
        (
            "gemma3-odd",
            {
                "A.rope.local.freq_base": 1e4,
                "A.context_length": 131072,
                "A.rope.scaling.type": None,
                "A.rope.scaling.factor": None,
            },
            "Ollama's own layout",
        ),
        ("llama", {"A.attention.head_dim": 64, "A.rope.dimension_count": 32}, "rope.dimension_count"),
    ],
)
def test_a_rope_that_ollama_create_gets_wrong_is_refused(moraine, tmp_path, name, keys, cause):
    result = moraine("plan", Copy(name).put(keys).write(tmp_path), CPU)
    assert result.returncode == 2
    assert cause in result.stderr.decode()
