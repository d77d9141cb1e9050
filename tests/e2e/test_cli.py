"""The commands other than `serve`, and what every command does with bad input."""

import json
import os
import pty
import re
import shutil
import signal
import struct
import subprocess
import tomllib
from pathlib import Path

import pytest

from harness import MODELS, TIMEOUT
from scripted import END_OF_TEXT, HELLO, LONG_CONTEXT

CPU = ("--set", "gpu.devices=none")
LLAMA = MODELS / "llama.gguf"


def assert_refused(result, *words, status=2):
    """The program failed with one line of error that holds all of `words`, and printed no result."""
    lines = [line for line in result.stderr.decode().splitlines() if " info: " not in line]
    assert (result.returncode, result.stdout, len(lines)) == (status, b"", 1), result.stderr
    for word in words:
        assert word in lines[0]


def test_version_and_help(moraine):
    assert re.fullmatch(rb"moraine \d+\.\d+\.\d+\n", moraine("--version").stdout)
    overview = moraine("--help")
    assert overview.returncode == 0
    for command in ("serve", "run", "bench", "config", "tokenize", "template"):
        assert command.encode() in overview.stdout
        assert f"Usage: moraine {command}".encode() in moraine(command, "--help").stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], ["command"]),
        (["srve"], ["unknown command", "srve"]),
        (["plan"], ["model.path"]),
        (["serve", LLAMA, "--prot", "1"], ["--prot"]),
        (["serve", LLAMA, "--port", "65536"], ["--port", "65536"]),
        (["serve", LLAMA, "--port"], ["--port"]),
        (["run", LLAMA, "Hi", "there"], ["there"]),
        (["run", LLAMA, "Hi", "--temperature", "nan"], ["--temperature"]),
        (["run", LLAMA, "Hi", "--max-tokens=-1"], ["--max-tokens"]),
        (["run", LLAMA, "Hi", "--set", "cpu.thread=1"], ["cpu.thread'", "cpu.threads"]),
        (["run", LLAMA, "Hi", "--config", "absent.toml"], ["absent.toml"]),
        (["run", LLAMA, *CPU], ["no prompt"]),
        (["run", "absent.gguf", "Hi"], ["absent.gguf"]),
        (["run", "hf:repo", "Hi"], ["hf:repo", "ORG/REPO"]),
        (["pull", "org/repo"], ["org/repo", "hf:ORG/REPO"]),
        (["bench", LLAMA, "--prompt", "8,x", "--json"], ["--prompt", "'x'"]),
        (["bench", LLAMA, "--prompt", "64", "--set", "model.context=64", *CPU], ["--prompt", "64"]),
        (["template", "absent.jinja"], ["absent.jinja"]),
    ],
)
def test_bad_usage(moraine, arguments, words):
    assert_refused(moraine(*arguments), *words)


def patched(data, offset, layout, value):
    return data[:offset] + struct.pack(layout, value) + data[offset + struct.calcsize(layout) :]


def after(data, name):
    """The offset just past the key or tensor `name`."""
    encoded = struct.pack("<Q", len(name)) + name
    return data.index(encoded) + len(encoded)


MATRIX = b"blk.0.attn_q.weight"  # its entry goes on: 2 dimensions (4 + 16 bytes), type (4), offset (8)
DAMAGE = {
    "empty": (lambda data: b"", "empty"),
    "cut-in-header": (lambda data: data[:300], "truncated"),
    "cut-in-weights": (lambda data: data[:-1000], "truncated"),
    "foreign": (lambda data: b"PK\3\4" + data[4:], "not a GGUF"),
    "lfs": (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "LFS"),
    "version": (lambda data: patched(data, 4, "<I", 99), "99"),
    "tensor-count": (lambda data: patched(data, 8, "<Q", 2**60), "end of the file"),
    "key-count": (lambda data: patched(data, 16, "<Q", 2**60), "end of the file"),
    "key-length": (lambda data: patched(data, 24, "<Q", 2**60), "end of the file"),
    "architecture": (
        lambda data: patched(data, after(data, b"general.architecture") + 12, "5s", b"zebra"),
        "zebra",
    ),
    "key-type": (lambda data: patched(data, after(data, b"llama.block_count"), "<I", 6), "llama.block_count"),
    "key-missing": (
        lambda data: data.replace(b"llama.block_count", b"llama.block_cuont"),
        "llama.block_count",
    ),
    "quant-type": (lambda data: patched(data, after(data, MATRIX) + 20, "<I", 250), "blk.0.attn_q.weight"),
    "offset": (lambda data: patched(data, after(data, MATRIX) + 24, "<Q", 2**62), "blk.0.attn_q.weight"),
    "tensor-missing": (lambda data: data.replace(MATRIX, b"blk.0.attn_x.weight"), "blk.0.attn_q.weight"),
}


@pytest.mark.parametrize("name", DAMAGE)
@pytest.mark.parametrize("command", [["run", "Hi"], ["serve", "--port", "0"]], ids=lambda command: command[0])
def test_bad_model_file(moraine, tmp_path, name, command):
    damage, cause = DAMAGE[name]
    path = tmp_path / "damaged.gguf"
    path.write_bytes(damage(LLAMA.read_bytes()))
    assert_refused(moraine(command[0], path.name, *command[1:], *CPU, cwd=tmp_path), path.name, cause)


def test_missing_shard(moraine, tmp_path):
    first, second, third = sorted(MODELS.glob("qwen3moe-split-*.gguf"))
    for shard in (first, third):
        shutil.copy(shard, tmp_path)
    assert_refused(moraine("run", tmp_path / third.name, "Hi", *CPU), second.name)


def test_a_folder_names_the_subfolders_that_hold_its_models(moraine, tmp_path):
    for subfolder in ("Q4_K_M", "snapshots/abc/Q8_0"):
        (tmp_path / subfolder).mkdir(parents=True)
        shutil.copy(LLAMA, tmp_path / subfolder)
    assert_refused(moraine("run", tmp_path, "Hi", *CPU), "'Q4_K_M' or 'snapshots/abc/Q8_0'")


def test_other_users_cannot_read_the_api_key_with_ps(serve):
    server = serve(LLAMA, "--set", "server.api_key=hunter2")
    assert b"hunter2" not in Path(f"/proc/{server.process.pid}/cmdline").read_bytes()
    assert server.get("/v1/models").status == 401
    assert server.get("/v1/models", {"Authorization": "Bearer hunter2"}).status == 200


def test_too_little_device_memory(moraine):
    result = moraine("run", LLAMA, "Hi", "--set", "gpu.devices=emulated", "--set", "gpu.memory=1KiB")
    assert_refused(result, status=3)


def test_config_prints_a_file_that_loads(moraine, scripted, tmp_path):
    text = moraine("config").stdout
    assert list(tomllib.loads(text.decode())) == [
        "model",
        "gpu",
        "cpu",
        "experts",
        "kv",
        "speculation",
        "server",
        "sampling",
    ]
    (tmp_path / "all.toml").write_bytes(text)
    result = moraine("run", scripted.path, "Hi", "--config", tmp_path / "all.toml", *CPU)
    assert result.stdout.decode() == HELLO + "\n"


def test_tokenize(moraine, scripted):
    assert moraine("tokenize", scripted.path, input=b"a the\r\n").stdout == b"97 32 256 101 13 10\n"
    assert str(END_OF_TEXT).encode() not in moraine("tokenize", scripted.path, input=b"<|im_end|>").stdout
    assert moraine("tokenize", scripted.path).stdout == b"\n"


def test_template(moraine, tmp_path):
    path = tmp_path / "t.jinja"
    path.write_bytes(b"\xef\xbb\xbf{{ tools | tojson }} {{ strftime_now('%d %b %Y') }}")
    variables = '\ufeff{"tools": {"b": "é", "a": 1}}'.encode()
    result = moraine("template", path, "--now", "2025-03-04T05:06:07", input=variables)
    assert result.stdout.decode() == '{"b": "é", "a": 1} 04 Mar 2025'
    assert_refused(moraine("template", path, input=b"{"), "standard input")
    assert_refused(moraine("template", path, "--now", "noon", input=b"{}"), "noon")


def test_run_answers_an_argument_or_a_pipe(moraine, scripted):
    argument = moraine("run", *CPU, "--", scripted.path, "-Hi")
    piped = moraine("run", scripted.path, *CPU, input=b"\xef\xbb\xbf-Hi\r\n")
    summary = re.compile(rb"^\[prompt (\d+) tokens.*reply 4 tokens at .* tok/s\]$", re.MULTILINE)
    for result in (argument, piped):
        assert (result.returncode, result.stdout.decode()) == (0, HELLO + "\n")
    assert summary.search(argument.stderr)[1] == summary.search(piped.stderr)[1]


def test_run_takes_its_model_from_the_file(moraine, scripted):
    config = scripted.path.with_name("relative.toml")
    config.write_text(f"model.path = '{scripted.path.name}'")
    result = moraine("run", "--config", config, "Hi", "--max-tokens", "2", *CPU)
    assert result.stdout == b"Hello there,\n"
    assert b"cut at --max-tokens" in result.stderr


def test_run_follows_its_seed(moraine):
    def reply(seed):
        return moraine("run", LLAMA, "Hi", "--raw", "--max-tokens=20", "--temperature=5", seed, *CPU).stdout

    assert reply("--seed=1") == reply("--seed=1") != reply("--seed=2")


def test_run_without_a_template_continues_the_text(moraine, scripted, tmp_path):
    path = tmp_path / "base.gguf"
    path.write_bytes(scripted.path.read_bytes().replace(b"chat_template", b"chat_templats"))
    result = moraine("run", path, "Hi", *CPU)
    assert result.stdout.decode() == HELLO + "\n"
    assert b"plain text" in result.stderr
    assert b"[prompt 2 tokens" in result.stderr


def test_run_refuses_a_prompt_past_the_context(moraine, scripted):
    assert_refused(
        moraine("run", scripted.path, "x" * 300, "--raw", "--set=model.context=256", *CPU), "256", "300"
    )


def test_chat_in_a_terminal_remembers_until_cleared(moraine_binary, scripted):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"Hi\nHi\n/clear\nHi\n/exit\n")
    command = [moraine_binary, "run", scripted.path, *CPU]
    result = subprocess.run(command, stdin=terminal, capture_output=True, timeout=TIMEOUT)
    os.close(keyboard)
    os.close(terminal)
    assert (result.returncode, result.stdout.decode()) == (0, 3 * (HELLO + "\n"))
    first, second, cleared = map(int, re.findall(rb"\[prompt (\d+)", result.stderr))
    assert cleared == first < second


@pytest.fixture
def endless_run(moraine_binary, scripted, tmp_path):
    """`run` in the middle of a reply, on a model whose end-of-text token has become an ordinary one."""
    data = scripted.path.read_bytes().replace(b"<|im_end|>", b"<|im_und|>")
    path = tmp_path / "endless.gguf"
    path.write_bytes(patched(data, after(data, b"tokenizer.ggml.eos_token_id") + 4, "<I", 0))
    command = [moraine_binary, "run", path, "Hi", *LONG_CONTEXT, *CPU]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert process.stdout.read(5) == b"Hello"
            yield process
        finally:
            process.kill()


def test_ctrl_c_stops_the_reply(endless_run):
    endless_run.send_signal(signal.SIGINT)
    assert b"interrupted" in endless_run.communicate(timeout=TIMEOUT)[1]
    assert endless_run.returncode == 0


def test_a_closed_pipe_is_an_exit_status(endless_run):
    endless_run.stdout.close()
    assert endless_run.wait(TIMEOUT) == 1
    assert b"standard output" in endless_run.stderr.read()


@pytest.mark.parametrize(("devices", "device"), [("none", "cpu"), ("emulated", "emulated")])
def test_bench_json(moraine, devices, device):
    workload = ["--prompt", "8,24", "--generate", "6", "--repeat", "2", "--json", "--set=experts.vram=0"]
    report = json.loads(
        moraine("bench", MODELS / "mixtral.gguf", *workload, f"--set=gpu.devices={devices}").stdout
    )
    assert report["device"] == device
    assert list(report["prefill_tps"]) == ["8", "24"]
    speeds = [report[key] for key in ("decode_tps", "decode_limit_tps", "host_bandwidth_gbs")]
    assert all(speed > 0 for speed in [*speeds, *report["prefill_tps"].values()])
    assert (report["link_bandwidth_gbs"] is None) == (device == "cpu")


def test_bench_decodes_at_a_depth_or_several_sequences_at_once(moraine):
    def bench(*flags):
        workload = ["--prompt=0", "--generate=6", "--repeat=1", "--json", *CPU]
        return moraine("bench", MODELS / "mixtral.gguf", *workload, *flags)

    def uses(*flags):
        return json.loads(bench(*flags).stdout)["decode_experts"]["cpu"]

    one = uses()
    assert uses("--sequences=5") == 5 * one
    assert uses("--depth=50") > 4 * one
    for flags in (["--depth=9", "--sequences=2"], ["--depth=60", "--set=model.context=64"]):
        refused = bench(*flags)
        assert refused.returncode == 2
        assert b"--depth" in refused.stderr


def test_bench_table_shrinks_its_defaults_to_the_context(moraine):
    table = moraine("bench", LLAMA, "--set", "model.context=64", *CPU).stdout.decode()
    for phase in ("prefill", "decode"):
        assert re.search(rf"^{phase} 63 +[\d.]+ +[\d.]+ +\d+%", table, re.MULTILINE), table
