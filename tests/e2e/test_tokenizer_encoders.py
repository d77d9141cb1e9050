"""WordPiece and Unigram against Hugging Face's tokenizers, on random vocabularies that are imported."""

import random
import struct
import unicodedata

import pytest
from tokenizers import normalizers, pre_tokenizers

from encoder_checkpoint import assert_imports_tokenizer, unigram, wordpiece

PARTS = [
    *"     \n\t\r\0\x0b\x1c\x85\xa0\xad\u200b\u200d\u2028\u3000\ue000\ufffd\u0301\u0323\ufe0f",
    *"aaabbeeAE01.,#$^`€—。½ﬁ\uff41éÉệßøİΣЖй中\uf900𠀀あがｶﾞ한ไकि😀",
    *["\r\n", "e\u0301", "🇫🇷", "👩🏽\u200d🔬"],
]


def random_text(rng, parts):
    return "".join(rng.choices(PARTS, k=parts))


def corpus():
    return random_text(random.Random(2), 30_000) + f" {'a' * 100} {'a' * 101} a▁▁b  "


def random_pieces(rng):
    """In each form that normalizing may give. Some characters have no piece."""
    texts = [random_text(rng, rng.randint(1, 3)) for _ in range(3000)]
    forms = [unicodedata.normalize(form, text) for text in texts for form in ("NFD", "NFKC")]
    pieces = {piece for text in texts + forms for piece in (text, text.lower(), *text)}
    return sorted(piece for piece in pieces if piece.split() == [piece] and not set(piece) & set("ไø😀"))


def charsmap(rules):
    """A double-array trie in which each node has a block of 256 units for its children."""
    units, replacements = [256 << 10] + [0] * 511, b""
    for text, replacement in rules.items():
        node = 0
        for byte in text.encode():
            node ^= (units[node] >> 10) ^ byte
            if not units[node]:
                units[node] = (node ^ len(units)) << 10 | byte
                units += [0] * 256
        units[node] |= 1 << 8
        units[node ^ (units[node] >> 10)] = 1 << 31 | len(replacements)
        replacements += replacement.encode() + b"\0"
    return struct.pack(f"<{len(units) + 1}I", 4 * len(units), *units) + replacements


@pytest.mark.parametrize(
    ("lowercase", "strip_accents"), [(True, None), (False, None), (True, False), (False, True)]
)
def test_wordpiece(importer, lowercase, strip_accents):
    pieces = [piece for piece in random_pieces(random.Random(1)) if not piece.startswith("##")]
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces, *(f"##{piece}" for piece in pieces)]
    tokenizer = wordpiece(pieces, lowercase=lowercase, strip_accents=strip_accents)
    assert_imports_tokenizer(importer, tokenizer, corpus())


@pytest.mark.parametrize("spaces", ["collapsed", "always", "never"])
def test_unigram(importer, spaces):
    rng = random.Random(1)
    pieces = random_pieces(rng)
    pieces += ["▁", *(f"▁{piece}" for piece in pieces[::2])]
    tokenizer = unigram([(piece, -float(rng.randint(1, 6))) for piece in pieces])  # whole scores make ties
    rules = {
        text: unicodedata.normalize("NFKC", text) for text in [*"½ﬁ\uff41ｶ\xa0", "e\u0301", "e\u0323\u0301"]
    }
    tokenizer.normalizer = normalizers.Precompiled(charsmap(rules | {"\r": " ", "\x1c": "", "\u200b": " "}))
    if spaces != "collapsed":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=spaces)
    word_of_several_windows = "".join(rng.choices("abe中あ", k=40_000))
    assert_imports_tokenizer(importer, tokenizer, f"a{corpus()}{word_of_several_windows} ")
