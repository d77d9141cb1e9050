"""Round a model to its storage types and write it as GGUF."""

import itertools
import math
import subprocess
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from oracle.layout import Placement, placements
from oracle.metadata import NAMES, hyperparameters
from oracle.quant import dequantise, quantise
from oracle.spec import Spec
from oracle.vocab import CHAT_TEMPLATE, SPECIALS, Vocab

ALWAYS_F32 = ("ffn_gate_inp", "ssm_conv1d", ".bias", "indexer.proj")
ALWAYS_F16 = ("hc_", "compressor", "indexer")
FILE_TYPES = {"F16": 1, "Q8_0": 7, "BF16": 32, "MXFP4": 38}


@dataclass(frozen=True)
class Stored:
    placement: Placement
    type_name: str
    data: np.ndarray | None  # None for F32 and I32, which are read from the model when it is written


def source_of(model: PreTrainedModel, placement: Placement) -> Tensor:
    module, attribute = placement.source.rsplit(".", 1)
    return getattr(model.get_submodule(module), attribute)


def put_back(model: PreTrainedModel, placement: Placement, values: Tensor) -> None:
    """Set the model's weights from values that are in file order."""
    source = source_of(model, placement)
    positions = placement.arrange(torch.arange(source.numel()).view(source.shape))
    source.view(-1)[positions.flatten().long()] = values.flatten()


def is_kept_in_f32(name: str, values: Tensor) -> bool:
    return values.ndim == 1 or any(part in name for part in ALWAYS_F32)


def round_to_storage(spec: Spec, model: PreTrainedModel) -> list[Stored]:
    """Encode every tensor, leaving in the model exactly the values that the file will hold."""
    expert_types, matrix_types = itertools.cycle(spec.expert_types), itertools.cycle(spec.matrix_types)
    fixed = {"token_embd.weight": spec.embedding_type, "output.weight": spec.output_type}
    result = []
    for placement in placements(model, spec.split_kv_b):
        name, values = placement.name, placement.arrange(source_of(model, placement))
        if is_kept_in_f32(name, values):
            result.append(Stored(placement, "F32", None))
        elif not values.is_floating_point():
            result.append(Stored(placement, "I32", None))
        else:
            if any(part in name for part in ALWAYS_F16):
                type_name = "F16"
            else:
                type_name = fixed.get(name) or next(expert_types if "_exps" in name else matrix_types)
            data = quantise(values.numpy(), type_name)
            if placement.used:
                put_back(model, placement, torch.tensor(dequantise(data, type_name)))
            result.append(Stored(placement, type_name, data))
    return result


def add_tokenizer(writer: gguf.GGUFWriter, vocab: Vocab, pre_tokenizer: str) -> None:
    kinds = [gguf.TokenType.NORMAL] * vocab.first_special + [gguf.TokenType.CONTROL] * len(SPECIALS)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(vocab.tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges(vocab.merges)
    writer.add_bos_token_id(vocab.tokens.index("<|endoftext|>"))
    writer.add_pad_token_id(vocab.tokens.index("<|endoftext|>"))
    writer.add_eos_token_id(vocab.tokens.index("<|im_end|>"))
    writer.add_add_bos_token(False)
    writer.add_chat_template(CHAT_TEMPLATE)


def start_gguf(path: Path, name: str, config: PreTrainedConfig, split_kv_b: bool = False) -> gguf.GGUFWriter:
    """Return a writer that holds the model's general keys and hyper-parameters."""
    architecture, _ = NAMES[config.model_type]
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type("model")
    writer.add_name(name)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    adders: dict[type, Callable[[str, Any], None]] = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
    }
    for key, value in hyperparameters(config, split_kv_b).items():
        adders[type(value)](f"{architecture}.{key}", value)
    return writer


def finish_gguf(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf(path: Path, spec: Spec, model: PreTrainedModel, tensors: list[Stored], vocab: Vocab) -> None:
    writer = start_gguf(path, f"oracle {spec.name}", model.config, spec.split_kv_b)
    if len(spec.expert_types) == 1 and spec.expert_types[0] in FILE_TYPES:
        writer.add_file_type(FILE_TYPES[spec.expert_types[0]])
    _, pre_tokenizer = NAMES[spec.family]
    add_tokenizer(writer, vocab, pre_tokenizer)
    for tensor in tensors:
        if tensor.data is None:
            values = tensor.placement.arrange(source_of(model, tensor.placement)).numpy()
            dtype = np.int32 if tensor.type_name == "I32" else np.float32
            writer.add_tensor(tensor.placement.name, np.ascontiguousarray(values, dtype=dtype))
        else:
            writer.add_tensor(
                tensor.placement.name, tensor.data, raw_dtype=gguf.GGMLQuantizationType[tensor.type_name]
            )
    finish_gguf(writer)


def split_gguf(path: Path, tensor_count: int, shards: int) -> Path:
    """Replace the file by its shards and return the first of them."""
    limit = str(math.ceil(tensor_count / shards))
    command = ["llama-gguf-split", "--split", "--split-max-tensors", limit]
    subprocess.run([*command, path, path.with_suffix("")], check=True, capture_output=True)
    path.unlink()
    return path.with_name(f"{path.stem}-00001-of-{shards:05}.gguf")


def type_counts(tensors: list[Stored]) -> dict[str, int]:
    return dict(sorted(Counter(tensor.type_name for tensor in tensors).items()))
