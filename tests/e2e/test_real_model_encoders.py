"""Published encoders, and perplexity, against transformers. `make test-real` runs this."""

import json
import math
import os

import numpy as np
import pytest

from harness import ROOT

if not os.environ.get("MORAINE_REAL_MODEL"):
    pytest.skip("MORAINE_REAL_MODEL names no model: see `make test-real`", allow_module_level=True)

import torch
import transformers
from huggingface_hub import snapshot_download

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LICENCE = (ROOT / "LICENSE").read_text()
TEXTS = [
    *(" ".join(paragraph.split()) for paragraph in LICENCE.split("\n\n") if paragraph.strip()),
    "Les abeilles font du miel à Zürich.",
    "蜜蜂酿造蜂蜜。",
    "Пчёлы делают мёд 🐝",
]


@pytest.fixture(scope="module")
def server(serve_for_module):
    names = {"minilm": MINILM, "multilingual": MULTILINGUAL, "marco": MARCO}
    return serve_for_module(None, *(f"--set=models.{key}.path=hf:{name}" for key, name in names.items()))


@pytest.mark.parametrize(("key", "name"), [("minilm", MINILM), ("multilingual", MULTILINGUAL)])
@torch.no_grad()
def test_embeddings_are_transformers(server, key, name):
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(name),
        transformers.AutoModel.from_pretrained(name),
    )
    states = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0) for text in TEXTS]
    expected = torch.nn.functional.normalize(torch.stack(states)).numpy()
    data = server.post("/v1/embeddings", {"model": key, "input": TEXTS}).json()["data"]
    cosines = np.sum(expected * [entry["embedding"] for entry in data], axis=1)
    print(f"{name}: the least cosine of {len(TEXTS)} is {cosines.min():.6f}")
    assert cosines.min() >= 0.999


@torch.no_grad()
def test_the_reranker_ranks_as_in_transformers(server):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MARCO)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MARCO)
    for query in ("Do I get a patent licence?", "Is there any warranty?", "What do bees make?"):
        expected = np.array(
            [model(**tokenizer(query, text, return_tensors="pt")).logits.item() for text in TEXTS]
        )
        results = server.post("/v1/rerank", {"query": query, "documents": TEXTS}).json()["results"]
        order = [result["index"] for result in results]
        errors = np.abs(expected[order] - [result["relevance_score"] for result in results])
        print(f"{query} The scores differ by at most {errors.max():.4f}")
        assert errors.max() < 0.05 and order[:5] == list(np.argsort(-expected)[:5])


@torch.no_grad()
def test_perplexity_is_transformers(moraine, tmp_path):
    text = (ROOT / "docs" / "glossary.md").read_text()[:4000]
    (tmp_path / "text.txt").write_text(text)
    tokens = transformers.AutoTokenizer.from_pretrained(SMOLLM2)(text, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    expected = math.exp(model(tokens, labels=tokens).loss.item())

    folder = snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.jinja", "*.safetensors"])
    assert moraine("import", folder, tmp_path / "f16.gguf", "--type=f16").returncode == 0
    found = json.loads(moraine("perplexity", tmp_path / "f16.gguf", tmp_path / "text.txt", "--json").stdout)
    print(f"perplexity {found['perplexity']:.4f}, and {expected:.4f} in transformers")
    assert found["tokens"] == tokens.shape[1] - 1
    assert found["perplexity"] == pytest.approx(expected, rel=0.01)
