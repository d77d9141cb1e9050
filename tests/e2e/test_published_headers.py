"""No key of a published file is refused. Each real header gets tensors of its own sizes, in a sparse file."""

import json

import pytest

import synth_model
from harness import SHARED
from synth_shapes import Tensor, feed_forward, matrix

HEADERS = SHARED / "published-headers.json"
SUPPORTED = {"deepseek2", "gemma3", "llama", "qwen3", "qwen3moe"}  # of the architectures that it has
TYPE = "q4_0"


def published():
    if not HEADERS.exists():
        return [pytest.param(None, marks=pytest.mark.skip(reason=f"{HEADERS} is absent"))]
    files = json.loads(HEADERS.read_text())["files"]
    return [
        pytest.param(file, id=f"{index}-{file['architecture']}")
        for index, file in enumerate(files)
        if file["architecture"] in SUPPORTED
    ]


def latent_attention(keys):
    width, heads, rank = (
        keys["embedding_length"],
        keys["attention.head_count"],
        keys["attention.kv_lora_rank"],
    )
    key, value = (
        keys.get(f"attention.{x}_length_mla", keys[f"attention.{x}_length"]) for x in ("key", "value")
    )
    rotary = keys["rope.dimension_count"]
    if narrow := keys.get("attention.q_lora_rank"):
        shapes = {"q_a": (width, narrow), "q_a_norm": (narrow,), "q_b": (narrow, heads * key)}
    else:
        shapes = {"q": (width, heads * key)}
    if "attention.key_length_mla" in keys:
        shapes |= {"k_b": (key - rotary, rank, heads), "v_b": (rank, value, heads)}
    else:
        shapes["kv_b"] = (rank, heads * (key - rotary + value))
    return shapes | {
        "kv_a_mqa": (width, rank + rotary),
        "kv_a_norm": (rank,),
        "output": (heads * value, width),
    }


def grouped_query_attention(keys, head_norms):
    width, heads = keys["embedding_length"], keys["attention.head_count"]
    size = keys.get("attention.key_length", width // heads)
    kv = (width, keys["attention.head_count_kv"] * size)
    shapes = {"q": (width, heads * size), "k": kv, "v": kv, "output": (heads * size, width)}
    return shapes | ({"q_norm": (size,), "k_norm": (size,)} if head_norms else {})


def layer_tensors(architecture, keys, layer):
    block, width, types = f"blk.{layer}", keys["embedding_length"], (TYPE, TYPE)
    is_latent = architecture == "deepseek2"
    attention = (
        latent_attention(keys) if is_latent else grouped_query_attention(keys, architecture != "llama")
    )
    for part, shape in attention.items():
        yield matrix(f"{block}.attn_{part}.weight", shape, TYPE)
    norms = ["attn", "ffn", *(["post_attention", "post_ffw"] if architecture == "gemma3" else [])]
    yield from (Tensor(f"{block}.{norm}_norm.weight", (width,)) for norm in norms)
    if "expert_count" not in keys or layer < keys.get("leading_dense_block_count", 0):
        yield from feed_forward(block, "", width, keys["feed_forward_length"], types)
        return
    experts, hidden = keys["expert_count"], keys["expert_feed_forward_length"]
    yield Tensor(f"{block}.ffn_gate_inp.weight", (width, experts))
    yield from feed_forward(block, "_exps", width, hidden, types, (experts,))
    if shared := keys.get("expert_shared_count"):
        yield from feed_forward(block, "_shexp", width, shared * hidden, types)
    if keys.get("expert_gating_func") == 2:
        yield Tensor(f"{block}.exp_probs_b.bias", (experts,))


@pytest.mark.parametrize("file", published())
def test_a_published_header_plans_without_a_word_on_its_keys(moraine, tmp_path, file):
    architecture, vocabulary = file["architecture"], 512
    # The logs lack vocabularies and most texts, so those are made up.
    metadata = synth_model.header(architecture, {}, vocabulary)
    for key, (kind, value) in file["keys"].items():
        if not key.startswith("tokenizer.") and key != "split.count":
            metadata[key] = "unknown" if value is None else float(value) if kind == "f32" else value
    if file["keys"].get("tokenizer.ggml.pre") == ["str", "kimi-k2"]:
        metadata["tokenizer.ggml.pre"] = "kimi-k2"

    keys = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    width = keys["embedding_length"]
    tensors = [matrix("token_embd.weight", (width, vocabulary), TYPE), Tensor("output_norm.weight", (width,))]
    for layer in range(keys["block_count"]):
        tensors += layer_tensors(architecture, keys, layer)
    head, _, size = synth_model.file_start(metadata, tensors)
    with (tmp_path / "model.gguf").open("wb") as out:
        out.truncate(out.write(head) + size)

    (tmp_path / "machine.toml").write_text("[host]\nmemory = '1024GiB'\ncores = 8\n")
    result = moraine("plan", tmp_path / "model.gguf", "--json", "--machine", tmp_path / "machine.toml")
    assert (result.returncode, result.stderr) == (0, b"")
