"""Write what transformers predicts for fixtures whose keys are changed, and whose weights are not."""

import argparse
import json
import random
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import gguf
import torch
import transformers
from transformers import PreTrainedModel
from transformers.models.ministral3.modeling_ministral3 import get_llama_4_attn_scale

from oracle.check import SUFFIX, Case
from oracle.generate import to_json
from oracle.layout import placements
from oracle.reference import continuation_logits, deviation_of, find_ending, top_steps
from oracle.spec import Spec, load_specs
from oracle.storage import put_back
from oracle.vocab import build_vocab
from oracle.weights import instantiate

RELOAD_TOLERANCE = {"max": 1e-3, "mean": 1e-4}  # only the order of sums may differ


@dataclass(frozen=True)
class Variant:
    fixture: str
    keys: dict[str, Any]  # for the GGUF file, where `A.` is the architecture and None removes a key
    # The same change, as transformers is told of it. None removes a RoPE parameter.
    config: dict[str, Any] = field(default_factory=dict)
    rope: dict[str, Any] = field(default_factory=dict)
    temperature: tuple[float, int] | None = None  # scale and length


TEMPERATURE = {"A.attention.temperature_scale": 0.3, "A.attention.temperature_length": 8}
VARIANTS = {
    "temperature": Variant("llama", TEMPERATURE, temperature=(0.3, 8)),
    "latent-temperature": Variant(  # Every expert is used, so that a GPU's rounding cannot change the routes.
        "deepseek2-odd-new",
        TEMPERATURE | {"A.expert_used_count": 8},
        config={"num_experts_per_tok": 8},
        temperature=(0.3, 8),
    ),
    "temperature-without-a-length": Variant(
        "deepseek2-odd-old", {"A.attention.temperature_scale": 0.5}, temperature=(0.5, 128)
    ),
    "beta-fast-1": Variant(
        "deepseek2-odd-new", {"A.rope.scaling.yarn_beta_fast": 1.0}, rope={"beta_fast": 1.0}
    ),
    "no-log-multiplier": Variant(
        "deepseek2-odd-new", {"A.rope.scaling.yarn_log_multiplier": None}, rope={"mscale_all_dim": None}
    ),
    "cancelled-magnitude": Variant(  # 1 / (1 + 0.1 ln 8)
        "qwen3", {"A.rope.scaling.yarn_attn_factor": 0.827853}, rope={"attention_factor": 1.0}
    ),
    "rounded-ramp": Variant("gpt-oss-odd", {"A.rope.scaling.yarn_truncate": True}, rope={"truncate": True}),
    "unnormalised-routing": Variant(
        "qwen3moe-kquants", {"A.norm_top_k_prob": False}, config={"norm_topk_prob": False}
    ),
}


def load_fixture(spec: Spec, path: Path, variant: Variant) -> PreTrainedModel:
    rope = {
        key: value
        for key, value in (spec.config["rope_parameters"] | variant.rope).items()
        if value is not None
    }
    model = instantiate(spec.family, spec.config | variant.config | {"rope_parameters": rope})
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for placement in placements(model, spec.split_kv_b):
        if placement.name != "rope_freqs.weight":  # transformers derives it from the configuration
            tensor = tensors[placement.name]
            put_back(model, placement, torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)))
    if variant.temperature:
        add_temperature(model, *variant.temperature)
    return model


def add_temperature(model: PreTrainedModel, scale: float, length: int) -> None:
    """Scale queries as Ministral 3 does. RoPE is linear, so it makes no difference that this comes first."""

    def warm(_module: torch.nn.Module, _inputs: Any, queries: torch.Tensor) -> torch.Tensor:
        positions = torch.arange(queries.shape[1])[None]
        return queries * get_llama_4_attn_scale(positions, scale, length).reshape(1, -1, 1)

    for name, module in model.named_modules():
        if name.endswith((".q_proj", ".q_b_proj")):
            module.register_forward_hook(warm)


def continue_prompts(model: PreTrainedModel, spec: Spec, originals: list[Case]) -> list[Case]:
    vocab, rng = build_vocab(model.config.vocab_size), random.Random(spec.seed)
    cases = [find_ending(model, original["prompt"], vocab, rng) for original in originals]
    for case in cases:
        case["top_logprobs"] = top_steps(continuation_logits(model, case["prompt"], case["tokens"]))
    return cases


def predict(spec: Spec, directory: Path, variant: Variant) -> dict[str, Any]:
    path = directory / f"{spec.name}.gguf"
    original = json.loads((directory / f"{spec.name}{SUFFIX}").read_text())
    unchanged = load_fixture(spec, path, Variant(spec.name, {}))
    if not deviation_of(unchanged, original["cases"]).within(RELOAD_TOLERANCE):
        raise RuntimeError(f"{path} does not give its own expected values")
    cases = continue_prompts(load_fixture(spec, path, variant), spec, original["cases"])
    ignoring = (
        load_fixture(spec, path, replace(variant, temperature=None)) if variant.temperature else unchanged
    )
    if deviation_of(ignoring, cases).within(original["tolerance"]):
        raise RuntimeError(f"ignoring {variant.keys} would pass")
    return {"fixture": variant.fixture, "keys": variant.keys, "cases": cases}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spec", type=Path, help="JSON file with the fixtures' shapes")
    parser.add_argument("directory", type=Path, help="of the fixtures")
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    specs = {spec.name: spec for spec in load_specs(args.spec)}
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    variants = {name: predict(specs[each.fixture], args.directory, each) for name, each in VARIANTS.items()}
    reference = f"transformers {transformers.__version__}, float32"
    args.output.write_text(to_json({"reference": reference, "variants": variants}))


if __name__ == "__main__":
    main()
