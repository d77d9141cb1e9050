"""What the tests of `moraine pull` share: a hub on loopback, and the cache that it fills."""

import os
import random
from contextlib import closing
from pathlib import Path

import pytest

from checkpoint import Checkpoint
from mock_hub import Answer, Hub

MODEL = "hf:org/model"
NAME = "tiny-Q4_K_M.gguf"
DATA = random.Random(1).randbytes(300_000)
CPU = ("--set", "gpu.devices=none")
GREEDY = ("Hello", "--raw", "--temperature", "0", "--max-tokens", "8", *CPU)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.upper().startswith(("HF_", "HUGGING", "TRANSFORMERS_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with closing(Hub({"README.md": b"Hello", NAME: DATA})) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        yield hub


@pytest.fixture
def repository(tmp_path):
    return tmp_path / "home/hub/models--org--model"


@pytest.fixture
def pull(moraine):
    """Pulls, expecting success, and gives the model's path."""

    def run(model=MODEL, *arguments):
        result = moraine("pull", model, *arguments)
        assert result.returncode == 0, result.stderr
        return Path(result.stdout.decode().removesuffix("\n"))

    return run


def assert_fails(result, status, *words):
    error = result.stderr.decode().splitlines()[-1]
    assert (result.returncode, result.stdout) == (status, b""), result.stderr
    for word in words:
        assert word in error


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def cut(at, hold=None):
    return lambda seen, answer: Answer(answer.status, answer.headers, answer.body, at, hold)


@pytest.fixture
def checkpoint(hub, tmp_path):
    """A folder of safetensors, which the hub has too."""
    folder = Checkpoint("llama").write(tmp_path / "My model", shards=2)
    hub.files = {file.name: file.read_bytes() for file in folder.iterdir()}
    return folder
