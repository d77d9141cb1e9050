"""A model file that changes while it is in use gives an error that names it, and never a wrong answer."""

import json
import os
import random
import shutil
import subprocess

import gguf
import pytest

from answers import answer, assert_equal, prompt_of
from harness import DEVICES, ROOT, TIMEOUT, begin_reply

MODEL = ROOT / "tests/fixtures/models/mixtral.gguf"  # in floats, so that placement barely changes an answer
MODES = {"mmap": "experts.mode=mmap", "cached": "experts.host=256KiB", "pinned": "experts.mode=pinned"}
ENDLESS_CONTEXT = "--set=model.context=100000"
pytestmark = pytest.mark.parametrize("device", ["cpu", "emulated"])
reading_modes = pytest.mark.parametrize("mode", ["mmap", "cached"])


def settings(device, mode):
    keys = [f"gpu.devices={DEVICES[device]}", MODES[mode], "cpu.threads=1"]
    return [f"--set={key}" for key in keys + ["experts.vram=64KiB"] * (device != "cpu")]


def empty(path):
    os.truncate(path, 0)


def cut_within_a_page(path):
    """A mapping shows the rest of that page as zeros, and raises no signal."""
    last = [tensor for tensor in gguf.GGUFReader(MODEL).tensors if "_exps" in tensor.name][-1]
    os.truncate(path, last.data_offset + last.n_bytes - 1)


def copy_another_over(path):
    """As `cp` does. The size ends as it was."""
    path.write_bytes(random.Random(1).randbytes(path.stat().st_size))


@pytest.fixture
def model(tmp_path):
    return shutil.copy2(MODEL, tmp_path / "served.gguf")


@reading_modes
@pytest.mark.parametrize(
    ("change", "cause"),
    [(empty, "truncated"), (cut_within_a_page, "truncated"), (copy_another_over, "written to")],
)
def test_requests_fail_and_store_nothing(serve, moraine, model, tmp_path, device, mode, change, cause):
    folder = f"--set=kv.dir={tmp_path}/kv"
    server = serve(model, *settings(device, mode), folder)
    assert server.get("/status").json()["experts"]["mode"] == mode
    change(model)
    for seed in range(2):
        reply = server.post("/v1/completions", {"prompt": prompt_of(300, seed)})
        assert reply.status == 500
        assert "served.gguf" in reply.json()["error"]["message"]
        assert cause in reply.json()["error"]["message"]
    health = server.get("/health")
    assert (health.status, cause in health.json()["cause"]) == (503, True)
    server.process.terminate()
    assert server.process.wait(TIMEOUT) == 0
    assert json.loads(moraine("kv", "list", "--json", folder).stdout)["tokens"] == 0


@reading_modes
def test_a_running_stream_ends_with_the_error(serve, model, device, mode):
    server = serve(model, *settings(device, mode), ENDLESS_CONTEXT)
    body = {"prompt": "It is", "stream": True, "ignore_eos": True, "max_tokens": 10**9}
    with server.start("/v1/completions", body) as connection, begin_reply(connection) as reply:
        while not reply.readline().startswith(b"data: "):
            pass
        empty(model)
        last = [line for line in reply.read().splitlines() if line.startswith(b"data: {")][-1]
    assert "served.gguf" in json.loads(last.removeprefix(b"data: "))["error"]["message"]


@reading_modes
def test_run_ends_with_a_line_that_names_the_file(moraine_binary, model, device, mode):
    # A chat loads once and then waits, which a terminal on standard input asks for.
    terminal, its_side = os.openpty()
    command = [moraine_binary, "run", model, *settings(device, mode), "--set=kv.disk=0"]
    with subprocess.Popen(command, stdin=its_side, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as run:
        try:
            assert any(b"loaded" in line for line in run.stderr)
            empty(model)
            os.write(terminal, b"Good evening.\n/exit\n")
            errors = run.communicate(timeout=TIMEOUT)[1].decode()
        finally:
            run.kill()
            os.close(terminal)
            os.close(its_side)
    assert run.returncode == 1
    assert "served.gguf" in errors.splitlines()[-1]
    assert "truncated" in errors.splitlines()[-1]


def test_pinned_experts_no_longer_need_the_file(serve, model, device):
    server, whole = (serve(path, *settings(device, "pinned")) for path in (model, MODEL))
    empty(model)
    assert_equal(answer(server, prompt_of(40, 1))[0], answer(whole, prompt_of(40, 1))[0])
    assert server.get("/health").status == 200


@reading_modes
def test_replacing_the_file_by_renaming_does_no_harm(serve, model, tmp_path, device, mode):
    server, whole = (serve(path, *settings(device, mode)) for path in (model, MODEL))
    (tmp_path / "new.gguf").write_bytes(b"another model")
    (tmp_path / "new.gguf").replace(model)
    assert_equal(answer(server, prompt_of(40, 1))[0], answer(whole, prompt_of(40, 1))[0])
