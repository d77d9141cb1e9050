"""Published WordPiece and Unigram vocabularies against Hugging Face's. `make test-real` runs this."""

import os
import random
import unicodedata

import pytest
import tokenizers

from encoder_checkpoint import assert_imports_tokenizer
from test_tokenizer_encoders import PARTS

if not os.environ.get("MORAINE_REAL_MODEL"):
    pytest.skip("MORAINE_REAL_MODEL names no model: see `make test-real`", allow_module_level=True)

from huggingface_hub import hf_hub_download

MULTILINGUAL = "FacebookAI/xlm-roberta-base"


def published(name):
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


@pytest.fixture(scope="module")
def text():
    """Pieces of a hundred languages, with odd characters between them."""
    words = [
        word.replace("▁", " ") for word in sorted(published(MULTILINGUAL).get_vocab()) if "<" not in word
    ]
    rng = random.Random(1)
    mixed = "".join(rng.choice(PARTS if rng.random() < 0.25 else words) for _ in range(100_000))
    return mixed + mixed.upper() + unicodedata.normalize("NFD", mixed)


@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-cased", MULTILINGUAL]
)
def test_same_tokens_as_hugging_face(importer, text, name):
    assert_imports_tokenizer(importer, published(name), text)
