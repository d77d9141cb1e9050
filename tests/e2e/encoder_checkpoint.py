"""Makes encoders' checkpoints by undoing the fixtures, which llama.cpp's converter wrote."""

import json

import numpy as np
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, processors

from checkpoint import header_of, read_gguf
from harness import MODELS

ENCODERS = MODELS.parent / "encoders"
TABLES = {
    "token_embd": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "cls.output": "classifier",
}
BERT = {
    "token_embd_norm": "embeddings.LayerNorm",
    "attn_q": "attention.self.query",
    "attn_k": "attention.self.key",
    "attn_v": "attention.self.value",
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
}
NOMIC = {
    "token_embd_norm": "emb_ln",
    "attn_qkv": "attn.Wqkv",
    "attn_output": "attn.out_proj",
    "attn_output_norm": "norm1",
    "ffn_up": "mlp.fc11",
    "ffn_gate": "mlp.fc12",
    "ffn_down": "mlp.fc2",
    "layer_output_norm": "norm2",
}
# By GGUF's key: transformers' name, and Nomic's.
SIZES = {
    "block_count": ("num_hidden_layers", "n_layer"),
    "embedding_length": ("hidden_size", "n_embd"),
    "feed_forward_length": ("intermediate_size", "n_inner"),
    "attention.head_count": ("num_attention_heads", "n_head"),
}
POOLING = "1_Pooling/config.json"


def module(kind, path=""):
    return {"path": path, "type": f"sentence_transformers.models.{kind}"}


def wordpiece(pieces, **normalizer):
    ids = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(models.WordPiece(ids, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(**normalizer)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.add_special_tokens(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"])
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [(name, ids[name]) for name in ("[CLS]", "[SEP]")]
    )
    return tokenizer


def unigram(scored_pieces):
    specials = ["<s>", "<pad>", "</s>", "<unk>"]
    tokenizer = tokenizers.Tokenizer(models.Unigram([(name, 0.0) for name in specials] + scored_pieces, 3))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    )
    tokenizer.add_special_tokens(specials)
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    return tokenizer


class EncoderCheckpoint:
    """`config`, `weights` and `files` may change before `write`. `keys` and `tensors` are the fixture's."""

    def __init__(self, name):
        self.keys, self.tensors = read_gguf(ENCODERS / f"{name}.gguf")
        architecture = self.keys["general.architecture"]
        is_nomic, is_reranker = architecture == "nomic-bert", "cls.output.weight" in self.tensors
        self.config = {names[is_nomic]: self.keys[f"{architecture}.{key}"] for key, names in SIZES.items()}
        self.config["vocab_size"] = len(self.keys["tokenizer.ggml.tokens"])
        if is_nomic:
            self.config |= {
                "model_type": "nomic_bert",
                "architectures": ["NomicBertModel"],
                "n_positions": 8192,
            }
            self.config |= {"rotary_emb_base": 1000, "auto_map": {"AutoModel": "modeling.NomicBertModel"}}
        else:
            self.config |= {"model_type": "bert", "max_position_embeddings": self.keys["bert.context_length"]}
        if is_reranker:
            self.config |= {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
        self.undo_tensors(is_nomic, "bert." if is_reranker else "")

        typed = zip(self.keys["tokenizer.ggml.tokens"], self.keys["tokenizer.ggml.token_type"], strict=True)
        pieces = [text if kind == 3 else text[1:] if text[0] == "▁" else f"##{text}" for text, kind in typed]
        tokenizer = wordpiece(pieces, lowercase=self.keys["tokenizer.ggml.normalizer.lowercase"])
        self.files = {"tokenizer.json": json.loads(tokenizer.to_str())}
        if not is_reranker:
            is_mean = self.keys[f"{architecture}.pooling_type"] == 1
            self.files[POOLING] = {"pooling_mode_mean_tokens": is_mean, "pooling_mode_cls_token": not is_mean}
            self.files["modules.json"] = [
                module("Transformer"),
                module("Pooling", "1_Pooling"),
                module("Normalize"),
            ]

    def undo_tensors(self, is_nomic, body):
        modules, layers = (TABLES | NOMIC, "layers") if is_nomic else (TABLES | BERT, "layer")
        self.weights = {}
        for name, (values, _, _) in self.tensors.items():
            stem, part = name.rsplit(".", 1)
            prefix = "" if stem == "cls.output" else body
            if stem.startswith("blk."):
                _, layer, stem = stem.split(".")
                prefix += f"encoder.{layers}.{layer}."
            self.weights[f"{prefix}{modules[stem]}.{part}"] = values
        if not is_nomic:
            width, rng = self.config["hidden_size"], np.random.default_rng(1)
            self.weights[f"{body}pooler.dense.weight"] = rng.normal(size=(width, width)).astype(np.float32)
            self.weights[f"{body}pooler.dense.bias"] = rng.normal(size=width).astype(np.float32)
            self.weights[f"{body}embeddings.position_ids"] = np.arange(512, dtype=np.int64)[None]

    def use(self, tokenizer):
        """Takes another tokenizer, with embeddings of zeros and some to spare."""
        self.files["tokenizer.json"] = json.loads(tokenizer.to_str())
        self.config["vocab_size"] = tokenizer.get_vocab_size() + 3
        name = next(name for name in self.weights if "word_embeddings" in name)
        self.weights[name] = np.zeros((self.config["vocab_size"], self.weights[name].shape[1]), np.float32)
        return self

    def write(self, folder):
        for name, content in (self.files | {"config.json": self.config}).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(json.dumps(content))
        entries = {
            name: ("I64" if values.dtype == np.int64 else "F32", values.shape, values.nbytes)
            for name, values in self.weights.items()
        }
        data = b"".join(values.tobytes() for values in self.weights.values())
        (folder / "model.safetensors").write_bytes(header_of(entries) + data)
        return folder


def assert_imports_tokenizer(importer, tokenizer, text):
    result = importer.run(EncoderCheckpoint("bert-mean").use(tokenizer))
    assert result.returncode == 0, result.stderr
    result = importer.moraine("tokenize", importer.output, input=text.encode())
    assert (result.returncode, result.stderr) == (0, b"")
    assert [int(token) for token in result.stdout.split()] == tokenizer.encode(
        text, add_special_tokens=False
    ).ids
