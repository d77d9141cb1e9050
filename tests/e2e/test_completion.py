"""Each shell's completion, by pressing Tab in it."""

import os
import re
import select
import shlex
import shutil
import subprocess
import tomllib

import pytest

from harness import MODELS, ROOT, TIMEOUT

SCRIPTS = ROOT / "deploy" / "completion"
SHELLS = {
    "bash": (["--norc", "-i"], f"source {shlex.quote(str(SCRIPTS))}/moraine.bash"),
    "zsh": (
        ["-f", "-i"],
        f"bindkey -e; fpath+=({shlex.quote(str(SCRIPTS))}); autoload compinit; compinit -u -D",
    ),
    "fish": (["--no-config", "-i"], f"source {shlex.quote(str(SCRIPTS))}/moraine.fish"),
}
# What is typed after the program's name, and the words that result.
CASES = {
    "ser\tX": ["serve", "X"],
    "kv ver\t--js\t": ["kv", "verify", "--json"],
    "run my\t": ["run", "my model.gguf"],
    "run m 'two words' --think me\t": ["run", "m", "two words", "--think", "medium"],
    "plan --set kv.ty\tq\t": ["plan", "--set", "kv.type=q8_0"],
    "plan --set=experts.mo\tp\t": ["plan", "--set=experts.mode=pinned"],
    "plan --set model.path=my\t": ["plan", "--set", "model.path=my model.gguf"],
    "doctor --config=my\t": ["doctor", "--config=my model.gguf"],
    "run org/\t": ["run", "org/m:Q4_0"],
    "remove x org/m:Q\t": ["remove", "x", "org/m:Q4_0"],
    "profile --output r\tX": ["profile", "--output", "reports/X"],
}


def type_into(shell, keys, folder, program):
    """Returns once the shell has left."""
    terminal, its_side = os.openpty()
    environment = {"PATH": f"{program.parent}:{os.environ['PATH']}", "HOME": str(folder), "TERM": "vt100"}
    command = ["setsid", "--ctty", "--wait", shell, *SHELLS[shell][0]]
    process = subprocess.Popen(
        command, stdin=its_side, stdout=its_side, stderr=its_side, cwd=folder, env=environment
    )
    os.close(its_side)
    try:
        os.write(terminal, keys.encode())
        while select.select([terminal], [], [], TIMEOUT)[0] and os.read(terminal, 4096):
            pass
    except OSError:  # which is how a terminal tells of the end
        pass
    finally:
        os.close(terminal)
        process.kill()
        process.wait()


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes(moraine_binary, tmp_path, shell):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    (tmp_path / "my model.gguf").touch()
    snapshot = tmp_path / ".cache/huggingface/hub/models--org--m/snapshots/0"
    snapshot.mkdir(parents=True)
    (snapshot / "m-Q4_0.gguf").symlink_to(MODELS / "llama.gguf")
    (tmp_path / "readme").touch()
    (tmp_path / "reports").mkdir()
    # Ctrl-A goes to the start of the line, where a command is put that writes down its words.
    lines = [f"moraine {typed}\x01printf '%s\\n' >>words " for typed in CASES]
    type_into(shell, "\n".join([SHELLS[shell][1], *lines, "exit\n"]), tmp_path, moraine_binary)
    found = [line.splitlines() for line in (tmp_path / "words").read_text().split("moraine\n")[1:]]
    assert found == list(CASES.values())


def choices(moraine, *words):
    return [line.split("\t")[0] for line in moraine("__complete", *words).stdout.decode().splitlines()[1:]]


def test_every_command_has_help_with_an_example_and_offers_its_options(moraine):
    commands = choices(moraine, "")
    assert commands == re.findall(r"(?m)^  (\w+)  ", moraine("--help").stdout.decode())
    for command in commands:
        text = moraine(command, "--help").stdout.decode()
        assert f"Examples:\n  moraine {command} " in text
        assert choices(moraine, command, "-") == re.findall(r"(?m)^  (?:-\w,)?(--[\w-]+)", text)


def test_every_key_is_offered_and_every_offered_value_is_accepted(moraine):
    sections = tomllib.loads(moraine("config").stdout.decode())
    keys = choices(moraine, "serve", "--set", "")
    assert keys == [f"{section}.{key}=" for section, table in sections.items() for key in table]
    settings = [f"--set={key}{word}" for key in keys for word in choices(moraine, "serve", "--set", key)]
    assert "--set=gpu.devices=none" in settings
    result = moraine("kv", "list", *settings)
    assert result.returncode == 0, result.stderr
