"""Fixtures that plan hollow full-size models for machines that are described in a file."""

import functools
import json
import subprocess
import sys

import pytest

from harness import ROOT

GIB = 1 << 30
TIB = 1 << 40
TOOL = ROOT / "tools" / "synth_model.py"
PARTS = ("dense", "experts", "table", "kv", "scratch")


def options(settings):
    return [word for setting in settings for word in ("--set", setting)]


@pytest.fixture(scope="module")
def hollow(tmp_path_factory):
    """hollow(MODEL_...) is the path of a sparse file."""

    @functools.cache
    def write(recipe):
        path = tmp_path_factory.mktemp("hollow") / "model.gguf"
        subprocess.run([sys.executable, TOOL, "--hollow", *recipe, path], check=True, capture_output=True)
        return path

    return write


@pytest.fixture
def machine(tmp_path):
    """machine(ram, gpus) gives the arguments that describe one."""

    def write(ram, gpus=(), disk=TIB, disk_rate="3GB/s"):
        text = f'[host]\nmemory = {ram}\ncores = 32\n[disk]\nfree = {disk}\nbandwidth = "{disk_rate}"\n'
        path = tmp_path / "machine.toml"
        path.write_text(text + "".join(f"[[gpu]]\nmemory = {memory}\n" for memory in gpus))
        return ["--machine", path]

    return write


@pytest.fixture
def plan(moraine):
    """plan(model, arguments, *settings) is the JSON, once its sums and its exit status are checked."""

    def run(model, arguments, *settings):
        result = moraine("plan", model, "--json", *arguments, *options(settings))
        found = json.loads(result.stdout)
        assert result.returncode == (0 if found["fits"] else 3), result.stderr
        if found["fits"]:
            for tier in [*found["gpus"], found["host"]]:
                assert sum(tier.get(part, 0) for part in PARTS) == tier["used"]
                assert tier["used"] <= tier["capacity"]
            assert found["disk"]["kv"] <= found["disk"]["used"] <= found["disk"]["capacity"]
        return found

    return run
