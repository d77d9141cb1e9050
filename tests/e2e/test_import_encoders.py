"""`moraine import` of BERT, XLM-RoBERTa and Nomic BERT."""

import numpy as np
import pytest

from checkpoint import stored
from encoder_checkpoint import POOLING, EncoderCheckpoint, module, unigram

# The converter's keys that say nothing of the model.
NOT_WRITTEN = ("GGUF.", "general.name", "general.size_label", "tokenizer.ggml.pre")


def xlm_roberta():
    checkpoint = EncoderCheckpoint("bert-rerank").use(unigram([("▁", -1.0), ("a", -2.5)]))
    checkpoint.config |= {"model_type": "xlm-roberta", "type_vocab_size": 1, "pad_token_id": 1}
    checkpoint.config["architectures"] = ["XLMRobertaForSequenceClassification"]
    for old, new in [
        ("classifier", "classifier.out_proj"),
        ("bert.pooler", "classifier"),
        ("bert", "roberta"),
    ]:
        checkpoint.weights = {name.replace(old, new): values for name, values in checkpoint.weights.items()}
    types = "roberta.embeddings.token_type_embeddings.weight"
    checkpoint.weights[types] = checkpoint.weights[types][:1]
    return checkpoint


@pytest.mark.parametrize("name", ["bert-mean", "bert-cls", "bert-rerank", "nomic-bert"])
def test_gives_the_converters_file_back(importer, name):
    checkpoint = EncoderCheckpoint(name)
    keys, tensors = importer.read(checkpoint, *(["--type", "q8_0"] if name == "bert-cls" else []))
    pooler = {"cls.weight", "cls.bias"} if name == "bert-rerank" else set()
    assert tensors.keys() == checkpoint.tensors.keys() | pooler
    for tensor, (values, kind, data) in checkpoint.tensors.items():
        assert (tensors[tensor][0].shape, *tensors[tensor][1:]) == (values.shape, kind, data), tensor

    def telling(keys):
        head_sizes = ("key_length", "value_length")
        return {k: v for k, v in keys.items() if not k.startswith(NOT_WRITTEN) and not k.endswith(head_sizes)}

    assert telling(keys) == telling(checkpoint.keys)


def test_a_reranker_keeps_its_pooler(importer):
    checkpoint = EncoderCheckpoint("bert-rerank")
    tensors = importer.read(checkpoint)[1]
    assert tensors["cls.weight"][2] == stored(checkpoint.weights["bert.pooler.dense.weight"], "F16")
    assert tensors["cls.bias"][2] == stored(checkpoint.weights["bert.pooler.dense.bias"], "F32")


def test_xlm_roberta_loses_the_positions_up_to_its_padding(importer):
    checkpoint = xlm_roberta()
    keys, tensors = importer.read(checkpoint)
    assert (keys["general.architecture"], keys["bert.context_length"]) == ("bert", 510)
    np.testing.assert_array_equal(
        tensors["position_embd.weight"][0], checkpoint.tensors["position_embd.weight"][0][2:]
    )
    assert tensors["cls.weight"][2] == stored(checkpoint.weights["classifier.dense.weight"], "F16")
    assert tensors["cls.output.weight"][2] == checkpoint.tensors["cls.output.weight"][2]
    expected = {
        "model": "t5",
        "bos_token_id": 0,
        "eos_token_id": 2,
        "unknown_token_id": 3,
        "add_sep_token": True,
    }
    expected |= {"token_type": [3, 3, 3, 2, 1, 1, 5, 5, 5], "scores": [0, 0, 0, 0, -1, -2.5, *[-10000] * 3]}
    assert {key: keys[f"tokenizer.ggml.{key}"] for key in expected} == expected


def test_an_old_masked_language_model_loses_its_head(importer):
    checkpoint = EncoderCheckpoint("bert-mean")
    checkpoint.config["architectures"] = ["BertForMaskedLM"]
    checkpoint.weights = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): values
        for name, values in checkpoint.weights.items()
    }
    checkpoint.weights["cls.predictions.bias"] = np.zeros(4, np.float32)
    tensors = importer.read(checkpoint)[1]
    assert {name: t[2] for name, t in tensors.items()} == {
        name: t[2] for name, t in checkpoint.tensors.items()
    }


@pytest.mark.parametrize(
    ("pooling", "expected"),
    [
        (None, 1),
        ({"pooling_mode_lasttoken": True}, 3),
        ({"pooling_mode": "cls"}, 2),
        ({"pooling_mode": ["mean"]}, 1),
    ],
)
def test_pooling(importer, pooling, expected):
    checkpoint = EncoderCheckpoint("bert-cls")
    checkpoint.files |= {POOLING: pooling, "sentence_bert_config.json": {"max_seq_length": 128}}
    if pooling is None:
        del checkpoint.files["modules.json"], checkpoint.files[POOLING]
    keys = importer.read(checkpoint)[0]
    assert (keys["bert.pooling_type"], keys["bert.context_length"]) == (expected, 256)


@pytest.mark.parametrize(
    ("file", "strips"), [("tokenizer_config.json", None), ("sentence_bert_config.json", False)]
)
def test_another_file_may_lower_the_case(importer, file, strips):
    checkpoint = EncoderCheckpoint("bert-cls")
    checkpoint.files[file] = {"do_lower_case": True}
    keys = importer.read(checkpoint)[0]
    assert keys["tokenizer.ggml.normalizer.lowercase"]
    assert keys.get("tokenizer.ggml.normalizer.strip_accents") == strips


@pytest.mark.parametrize(
    ("name", "change", "word"),
    [
        ("bert-mean", {"architectures": ["BertForTokenClassification"]}, "BertModel"),
        ("bert-mean", {"position_embedding_type": "alibi"}, "absolute"),
        ("bert-mean", {"hidden_act": "relu"}, "gelu"),
        ("bert-mean", {"is_decoder": True}, "false"),
        ("bert-mean", {"auto_map": {"AutoModel": "own.Model"}}, "own code"),
        ("bert-mean", {"num_attention_heads": 7}, "divisor"),
        ("bert-rerank", {"id2label": {"0": "no", "1": "maybe", "2": "yes"}}, "3 labels"),
        ("bert-rerank", {"id2label": None}, "2 labels"),
        ("nomic-bert", {"moe_every_n_layers": 2}, "mixture of experts"),
        ("nomic-bert", {"prenorm": True}, "false"),
        ("nomic-bert", {"rotary_emb_fraction": 0.5}, "only 1"),
    ],
)
def test_refuses_a_config_by_name(importer, name, change, word):
    checkpoint = EncoderCheckpoint(name)
    checkpoint.config |= change
    importer.assert_refused(checkpoint, *change, word)


@pytest.mark.parametrize(
    ("file", "content", "word"),
    [
        (POOLING, {"pooling_mode_max_tokens": True}, "pooling_mode_max_tokens"),
        (POOLING, {"pooling_mode": "weightedmean"}, "weightedmean"),
        (POOLING, {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}, "several"),
        ("modules.json", [module("Pooling", "1_Pooling"), module("Dense", "2_Dense")], "Dense"),
        ("modules.json", [module("Pooling", "../1_Pooling")], "path"),
        ("tokenizer_config.json", {"tokenize_chinese_chars": False}, "tokenize_chinese_chars"),
    ],
)
def test_refuses_what_would_give_other_vectors(importer, file, content, word):
    checkpoint = EncoderCheckpoint("bert-mean")
    checkpoint.files[file] = content
    importer.assert_refused(checkpoint, file, word)


@pytest.mark.parametrize(
    ("is_unigram", "part", "change", "word"),
    [
        (False, "model", {"type": "BPE"}, "WordPiece and Unigram"),
        (False, "model", {"continuing_subword_prefix": "@@"}, "##"),
        (False, "model", {"vocab": {"a": 9999}}, "vocab_size"),
        (False, "normalizer", {"type": "NFKC"}, "BertNormalizer"),
        (False, "post_processor", {"pair": []}, "101 A 102 B:1 102:1"),
        (True, "model", {"byte_fallback": True}, "byte_fallback"),
        (True, "model", {"unk_id": 6}, "unk_id"),
        (True, "normalizer", {"type": "Precompiled", "precompiled_charsmap": "?"}, "base64"),
        (True, "pre_tokenizer", {"type": "Whitespace"}, "Metaspace"),
    ],
)
def test_refuses_a_tokenizer_by_name(importer, is_unigram, part, change, word):
    checkpoint = xlm_roberta() if is_unigram else EncoderCheckpoint("bert-rerank")
    tokenizer = checkpoint.files["tokenizer.json"]
    tokenizer[part] = (tokenizer[part] or {}) | change
    importer.assert_refused(checkpoint, part, word)


def test_refuses_a_tensor_that_has_no_place(importer):
    checkpoint = EncoderCheckpoint("bert-mean")
    checkpoint.weights["linear.weight"] = np.zeros((2, 2), np.float32)
    importer.assert_refused(checkpoint, "linear.weight", "no place")
