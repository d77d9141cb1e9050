"""Models that Ollama has downloaded."""

import hashlib
import json

import pytest
from gguf import GGUFReader, GGUFWriter

from harness import ROOT

DEMO = ROOT / "models/demo.gguf"
GREEDY = ("Hello", "--temperature", "0", "--max-tokens", "8", "--set", "gpu.devices=none")


def write_manifest(blob, name, *kinds):
    layers = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": blob.name.replace("-", ":")}
        for kind in kinds
    ]
    path = blob.parents[1] / "manifests" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"schemaVersion": 2, "layers": layers}))
    return path


@pytest.fixture
def blob(tmp_path, monkeypatch):
    data = DEMO.read_bytes()
    blob = tmp_path / ".ollama/models/blobs" / f"sha256-{hashlib.sha256(data).hexdigest()}"
    blob.parent.mkdir(parents=True)
    blob.write_bytes(data)
    for name in (
        "registry.ollama.ai/library/demo3.1/latest",
        "registry.ollama.ai/me/demo/3m",
        "hf.co/org/Demo/Q8_0",
    ):
        write_manifest(blob, name, "license", "model", "template")
    monkeypatch.setenv("OLLAMA_MODELS", str(blob.parents[1]))
    return blob


@pytest.mark.parametrize(
    ("name", "served"),
    [("demo3.1", "demo3.1:latest"), ("me/demo:3m", "demo:3m"), ("hf.co/org/demo:q8_0", "Demo:Q8_0")],
)
def test_a_model_is_served_under_its_name(blob, serve, name, served):
    assert serve(f"ollama:{name}").get("/api/tags").json()["models"][0]["name"] == served


def test_an_embedding_model_needs_no_template(blob, moraine):
    fixtures = ROOT / "tests/fixtures/encoders"
    blob.write_bytes((fixtures / "nomic-bert.gguf").read_bytes())
    write_manifest(blob, "registry.ollama.ai/library/nomic-embed-text/latest", "model", "license", "params")
    case = json.loads((fixtures / "nomic-bert.expected.json").read_text())["cases"][0]
    result = moraine("tokenize", "ollama:nomic-embed-text", input=case["text"].encode())
    assert ([int(token) for token in result.stdout.split()], result.stderr) == (case["tokens"][1:-1], b"")


def test_a_blob_is_named_by_its_header(blob, serve):
    assert (
        serve(blob).get("/v1/models").json()["data"][0]["id"]
        == GGUFReader(DEMO).fields["general.name"].contents()
    )


def test_the_home_folder_and_a_configuration_file(blob, moraine, monkeypatch, tmp_path):
    monkeypatch.delenv("OLLAMA_MODELS")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "m.toml").write_text("model.path = 'ollama:library/demo3.1:latest'")
    result = moraine("run", "--config", tmp_path / "m.toml", *GREEDY)
    assert (result.returncode, result.stdout) == (0, moraine("run", DEMO, *GREEDY).stdout)


def test_what_cannot_be_served(blob, moraine):
    def error(name):
        result = moraine("plan", f"ollama:{name}")
        assert result.returncode == 2
        return result.stderr.decode()

    assert "'demo3.1:latest', 'hf.co/org/Demo:Q8_0', 'me/demo:3m'" in error("demo")
    path = "registry.ollama.ai/library/odd/latest"
    write_manifest(blob, path, "model", "adapter")
    assert "LoRA" in error("odd")
    manifest = write_manifest(blob, path)
    assert "cloud" in error("odd")
    manifest.write_text('{"layers": [3]}')
    assert "not an Ollama manifest" in error("odd")
    blob.unlink()
    assert blob.name in error("demo3.1")


@pytest.mark.parametrize(
    ("architecture", "key"),
    [("gptoss", "block_count"), ("gemma3", "rope.global.freq_base"), ("qwen35moe", "vision.block_count")],
)
def test_ollamas_own_layouts_are_refused_by_name(moraine, tmp_path, architecture, key):
    writer = GGUFWriter(tmp_path / "blob", architecture)
    writer.add_uint32(f"{architecture}.{key}", 1)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    result = moraine("plan", tmp_path / "blob")
    assert result.returncode == 2
    assert f"'{architecture}' in Ollama's own layout".encode() in result.stderr
