"""Safetensors that `moraine pull` imports, from a hub on loopback or from a folder."""

import json
import os

import pytest

from checkpoint import read_gguf
from encoder_checkpoint import POOLING, EncoderCheckpoint, module
from mock_hub import Answer
from pulling import CPU, DATA, GREEDY, MODEL, assert_fails


def test_safetensors_are_imported_once(hub, checkpoint, moraine, pull, repository, tmp_path):
    needed = set(hub.files)
    hub.files |= {"pytorch_model.bin": DATA, "onnx/model.safetensors": DATA}
    assert_fails(moraine("plan", MODEL, *CPU), 2, "moraine pull")
    assert_fails(moraine("pull", f"{MODEL}:Q4_K_M"), 2, "Q4_K_M", "Q8_0")
    assert hub.storage.seen == []
    path = pull()
    made = path.stat().st_mtime_ns
    assert path == tmp_path / "cache/moraine/imported/models--org--model" / hub.commit / "model-Q8_0.gguf"
    assert set(os.listdir(repository / "snapshots" / hub.commit)) == needed
    assert pull(f"{MODEL}:q8_0").stat().st_mtime_ns == made

    hub.seen.clear()
    moraine("import", checkpoint, tmp_path / "own.gguf", check=True)
    result = moraine("run", MODEL, *GREEDY)
    assert (result.returncode, result.stdout) == (0, moraine("run", tmp_path / "own.gguf", *GREEDY).stdout)
    assert hub.seen == []


def test_cached_safetensors_are_imported_offline(hub, checkpoint, pull, monkeypatch):
    path = pull()
    data = path.read_bytes()
    path.unlink()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert pull().read_bytes() == data


def test_an_unsupported_model_is_refused_before_its_weights(hub, checkpoint, moraine):
    hub.files["config.json"] = b'{"model_type": "mpnet"}'
    assert_fails(moraine("pull", MODEL), 2, "mpnet")
    assert hub.storage.seen == []


def test_an_unsupported_tokenizer_is_refused_before_the_weights(hub, checkpoint, moraine):
    tokenizer = json.loads(hub.files["tokenizer.json"]) | {"normalizer": {"type": "Lowercase"}}
    hub.files["tokenizer.json"] = json.dumps(tokenizer).encode()
    assert_fails(moraine("pull", MODEL), 2, "normalizer")
    assert hub.storage.seen == []


@pytest.fixture
def encoder(hub, tmp_path):
    """A folder of sentence-transformers, which the hub has too."""
    folder = EncoderCheckpoint("bert-cls").write(tmp_path / "encoder")
    hub.files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*.*")}
    return folder


def test_an_encoder_is_imported_at_f16_with_its_pooling(hub, encoder, moraine, pull, repository, monkeypatch):
    needed = set(hub.files)
    hub.files |= {"pytorch_model.bin": DATA, "onnx/model.onnx": DATA, "openvino/config.json": DATA}
    assert_fails(moraine("pull", f"{MODEL}:Q8_0"), 2, "imported at 'F16'")
    path = pull()
    keys = read_gguf(path)[0]
    assert (path.name, keys["general.file_type"], keys["bert.pooling_type"]) == ("model-F16.gguf", 1, 2)
    snapshot = repository / "snapshots" / hub.commit
    assert {str(file.relative_to(snapshot)) for file in snapshot.rglob("*.*")} == needed
    assert pull(f"{MODEL}:f16") == path
    assert_fails(moraine("pull", f"{MODEL}:Q8_0"), 2, "imported at 'F16'")
    path.unlink()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert read_gguf(pull())[0] == keys


def test_a_dense_module_is_refused_before_the_weights(hub, encoder, moraine):
    hub.files["modules.json"] = json.dumps([module("Dense", "2_Dense")]).encode()
    assert_fails(moraine("pull", MODEL), 2, "Dense")
    assert hub.storage.seen == []


def test_a_folder_is_imported_again_when_its_pooling_changes(encoder, pull):
    assert read_gguf(pull(encoder))[0]["bert.pooling_type"] == 2
    (encoder / POOLING).write_text('{"pooling_mode": "mean"}')
    assert read_gguf(pull(encoder))[0]["bert.pooling_type"] == 1


def test_an_older_import_still_opens_without_its_safetensors(hub, checkpoint, pull, moraine, repository):
    path = pull()
    next(path.parent.glob("revision-*")).unlink()
    next(repository.glob("snapshots/*/*.safetensors")).unlink()
    assert moraine("run", MODEL, *GREEDY).returncode == 0


def test_a_small_file_is_checked_too(hub, checkpoint, moraine):
    def damage(seen, answer):
        return seen.path.endswith("/tokenizer.json") and Answer(200, {}, answer.body[::-1])

    hub.intercept = damage
    assert_fails(moraine("pull", MODEL), 1, "tokenizer.json", "SHA-1")


def test_a_folder_is_imported_again_when_it_changes(checkpoint, serve, pull):
    assert serve(checkpoint).get("/v1/models").json()["data"][0]["id"] == "My model-Q8_0"
    path = pull(f"{checkpoint}/")
    assert pull(checkpoint) == path
    (checkpoint / "chat_template.jinja").write_text("A new template")
    assert b"A new template" in pull(checkpoint).read_bytes()
    assert not path.exists()
