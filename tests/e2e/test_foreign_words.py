"""The flags, commands and model names of llama.cpp and Ollama get Moraine's equivalent in the error."""

import re
import shlex

import pytest

from harness import MODELS, ROOT

LLAMA = MODELS / "llama.gguf"


@pytest.fixture
def refusal(moraine, monkeypatch, tmp_path):
    """The one line with which a command line is refused."""
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "HF_HOME", "HF_HUB_CACHE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def run(line):
        result = moraine(*shlex.split(line))
        assert (result.returncode, result.stdout) == (2, b""), result.stderr
        [error] = result.stderr.decode().splitlines()
        return error

    return run


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("serve m.gguf -c 8192", "for -c, use --set model.context=8192"),
        ("serve --ctx_size=8192 m.gguf", "--set model.context=8192"),
        ("serve m.gguf -c", "--set model.context=N"),
        ("serve m.gguf -c '1; reboot'", "--set model.context=N"),
        ("serve m.gguf -ngl 0", "--set gpu.devices=none"),
        ("serve m.gguf -ngl 99", "gpu.dense"),
        ("serve m.gguf -fa -np 4", "for -np, use --set server.parallel=4"),
        ("serve m.gguf -ctk q4_0", "--set kv.type=q8_0"),
        ("serve m.gguf --temp 0.6", "--set sampling.temperature=0.6"),
        ("run m.gguf --temp 0.6", "use --temperature 0.6"),
        ("run m.gguf -n -1", "for -n, leave it out"),
        ("bench m.gguf -n 64", "--generate 64"),
        ("run -hf org/repo:Q4_K_M", "give hf:org/repo:Q4_K_M as MODEL"),
        ("-m m.gguf --port 1", "`moraine serve` or `moraine run`; for -m, give m.gguf as MODEL"),
        ("ls", "moraine list"),
        ("rm x", "moraine remove"),
        ("show x", "moraine plan"),
        ("run org/repo Hi", "write hf:org/repo"),
        ("pull hf.co/org/repo:Q4_K_M", "write hf:org/repo:Q4_K_M"),
        ("plan https://huggingface.co/org/repo/resolve/main/a/m.gguf?download=true", "hf:org/repo:a/m.gguf"),
        ("serve qwen3:30b --port 0", "write ollama:qwen3:30b"),
        ("pull llama3.2", "write ollama:llama3.2"),
        ("remove ollama:qwen3", "ollama rm"),
    ],
)
def test_advice(refusal, line, advice):
    assert advice in refusal(line)


def test_secrets_and_prompts_are_not_repeated(refusal):
    error = refusal("serve m.gguf --api-key hush --api-key=hush -hft hush -p hush")
    assert "server.api_key=KEY" in error and "hush" not in error


@pytest.mark.parametrize("path", ["models/absent.gguf", "./absent", "/absent/model"])
def test_a_missing_file_is_not_taken_for_a_name(refusal, path):
    error = refusal(f"tokenize {path}")
    assert path in error and "hf:" not in error


def test_values_and_prompts_may_look_like_flags(moraine):
    moraine(
        "run",
        LLAMA,
        "--stop",
        "-c",
        "--raw",
        "--max-tokens=1",
        "--set=gpu.devices=none",
        "--",
        "-m",
        check=True,
    )


def test_every_key_in_the_advice_exists(moraine):
    keys = re.findall(r"^(\S+)=\t", moraine("__complete", "plan", "--set", "").stdout.decode(), re.MULTILINE)
    advised = re.findall(r"\b([a-z]+\.[a-z_]+)=", (ROOT / "app/cli/foreign_flags.cpp").read_text())
    assert len(advised) > 40 and set(advised) <= set(keys)
