"""`moraine run` loses no input, from a terminal or from a pipe."""

import fcntl
import os
import re
import signal
import struct
import subprocess
import termios
import threading
from contextlib import closing, suppress
from pathlib import Path

import pytest

from harness import TIMEOUT, wait_for
from scripted import HELLO, LONG_CONTEXT

CPU = ("--set=gpu.devices=none", "--set=kv.disk=0")
START, END = b"\x1b[200~", b"\x1b[201~"
MARKING_ON, MARKING_OFF = b"\x1b[?2004h", b"\x1b[?2004l"
LINES = "  def f():\n\treturn 'é 中 😀'\n/clear\n\nlast"
# A refusal by the template shows exactly what a turn held, with no long prompt to compute.
CHECKING = """{% set text = messages[-1].content %}
{% if text == expected %}{{ raise_exception('<as expected>') }}{% endif %}
{% set got = '<got ' ~ text[:60] ~ ', ' ~ text | length ~ ' characters>' %}
{% if text != 'Hi' %}{{ raise_exception(got) }}{% endif %}Hi"""


def expecting(folder, text):
    """Settings whose template fails with <as expected> for exactly this text, and answers only `Hi`."""
    literal = text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    path = folder / "checking.jinja"
    path.write_text(f'{{% set expected = "{literal}" %}}{CHECKING}', "utf-8")
    return f"--set=model.chat_template={path}"


class Chat:
    """`moraine run` on a terminal of its own, which is its controlling one."""

    def __init__(self, command, **environment):
        self.keyboard, self.terminal = os.openpty()
        fcntl.ioctl(self.terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
        self.modes = termios.tcgetattr(self.terminal)
        self.screen = b""
        self.process = subprocess.Popen(
            ["env", "--default-signal=HUP", "setsid", "--ctty", *command],
            stdin=self.terminal,
            stdout=self.terminal,
            stderr=self.terminal,
            env=os.environ | {"TERM": "xterm", "LC_ALL": "C"} | environment,
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with suppress(OSError):
            while data := os.read(self.keyboard, 65536):
                self.screen += data

    def send(self, data):
        while data:
            data = data[os.write(self.keyboard, data) :]

    def wait_for(self, text, count=1):
        def shown():
            ended = self.process.poll() is not None and text != MARKING_OFF
            assert self.screen.count(text) >= count or not ended, self.screen
            return self.screen.count(text) >= count

        wait_for(shown, text)

    def wait_for_prompt(self):
        wait_for(lambda: self.screen.endswith(b"> "), "the prompt")

    def verdicts(self, count=1):
        """Wait for so many refusals by the checking template, leave the chat, and give what they said."""
        self.wait_for(b"moraine: error", count)
        self.wait_for_prompt()
        self.send(b"\x04")
        assert self.process.wait(TIMEOUT) == 0
        return re.findall(r"error: .*?<(as expected|got .*)>", self.screen.decode(errors="replace"))

    def is_restored(self):
        self.wait_for(MARKING_OFF)
        marks = self.screen.rfind(MARKING_ON) > self.screen.rfind(MARKING_OFF)
        return termios.tcgetattr(self.terminal) == self.modes and not marks

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.terminal)
        self._reader.join(TIMEOUT)
        os.close(self.keyboard)


@pytest.fixture
def chat(moraine_binary, scripted):
    chats = []

    def start(*arguments, model=scripted.path, **environment):
        chats.append(Chat([moraine_binary, "run", model, *CPU, *arguments], **environment))
        return chats[-1]

    yield start
    for each in chats:
        each.close()


def as_sent(text, marked):
    data = text.replace("\n", "\r").encode()
    return (START + data + END if marked else data) + b"\r"


PASTES = {"lines": LINES, "7000": "é\tabcd" * 1000, "100000": "é\tabcdefg" * 10_000, "tall": LINES * 200}
marking = pytest.mark.parametrize("marked", [True, False], ids=["bracketed", "plain"])


@marking
@pytest.mark.parametrize("name", PASTES)
def test_a_paste_is_one_turn(chat, tmp_path, name, marked):
    session = chat(expecting(tmp_path, PASTES[name]))
    session.wait_for_prompt()
    session.send(as_sent(PASTES[name], marked))
    assert session.verdicts() == ["as expected"]


@marking
def test_a_paste_while_the_model_loads(chat, tmp_path, marked):
    text = PASTES["7000"] + "\n" + LINES
    setting = expecting(tmp_path, text)
    template = Path(setting.rpartition("=")[2])
    source = template.read_bytes()
    template.unlink()
    os.mkfifo(template)  # The load waits for it.
    session = chat(setting)
    with template.open("wb") as fifo:
        session.send(as_sent(text, marked))
        fifo.write(source)
    assert session.verdicts() == ["as expected"]


@pytest.fixture
def endless_model(scripted, tmp_path):
    data = scripted.path.read_bytes().replace(b"<|im_end|>", b"<|im_und|>")
    at = data.index(b"tokenizer.ggml.eos_token_id") + len(b"tokenizer.ggml.eos_token_id") + 4
    path = tmp_path / "endless.gguf"
    path.write_bytes(data[:at] + bytes(4) + data[at + 4 :])
    return path


@marking
def test_a_paste_while_the_model_answers_outlives_ctrl_c(chat, endless_model, tmp_path, marked):
    text = PASTES["7000"] + "\n" + LINES
    session = chat(expecting(tmp_path, text), *LONG_CONTEXT, model=endless_model)
    session.wait_for_prompt()
    session.send(b"Hi\r")
    session.wait_for(b"Hello")
    session.send(as_sent(text, marked) + b"\x03")
    session.wait_for(b"interrupted")
    assert session.verdicts() == ["as expected"]


def test_a_marked_paste_waits_for_enter_and_can_be_added_to(chat, tmp_path):
    session = chat(expecting(tmp_path, f"Sum up: {PASTES['7000']}\nThanks"))
    session.wait_for_prompt()
    session.send(START + PASTES["7000"].encode() + b"\r" + END)
    session.wait_for(b"[paste 1: ")
    session.send(b"Thanks\x01Sum up: \r")
    assert session.verdicts() == ["as expected"]


@pytest.mark.parametrize("term", ["xterm", "dumb", "emacs", "no-such-terminal"])
def test_editing_and_history_leave_no_file(chat, tmp_path, term):
    home = tmp_path / "home"
    home.mkdir()
    session = chat(expecting(tmp_path, "hé\tllo"), TERM=term, HOME=str(home))
    session.wait_for_prompt()
    session.send("hé\tlo中\x7f\x1b[Dl\r".encode())
    session.wait_for(b"moraine: error")
    session.send(b"\x1b[A\r")
    assert session.verdicts(2) == ["as expected"] * 2
    assert list(home.iterdir()) == []


def test_a_line_break_can_be_typed_and_a_turn_searched_for(chat, tmp_path):
    session = chat(expecting(tmp_path, "one\ntwo"))
    session.wait_for_prompt()
    session.send(b"one\x16\ntwo\rother\r\x12tw\r")
    assert session.verdicts(3) == ["as expected", "got other, 5 characters", "as expected"]


def test_a_long_paste_comes_back_from_the_history(chat, tmp_path):
    session = chat(expecting(tmp_path, PASTES["tall"]))
    session.wait_for_prompt()
    session.send(as_sent(PASTES["tall"], True) + b"\x1b[A\r")
    assert session.verdicts(2) == ["as expected"] * 2


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        (b"/exit\r", 0),
        (b"\x04", 0),
        (b"half a line\x03", 0),
        (signal.SIGTERM, 0),
        (signal.SIGHUP, -signal.SIGHUP),
    ],
)
def test_every_way_out_restores_the_terminal(chat, ending, status):
    session = chat()
    session.wait_for_prompt()
    assert termios.tcgetattr(session.terminal) != session.modes
    session.send(ending) if isinstance(ending, bytes) else session.process.send_signal(ending)
    assert session.process.wait(TIMEOUT) == status
    assert session.is_restored()


def test_a_failed_load_restores_the_terminal(chat):
    session = chat(model="absent.gguf")
    assert session.process.wait(TIMEOUT) == 2
    assert session.is_restored()


def test_ctrl_z_gives_the_terminal_back_until_the_chat_goes_on(moraine_binary, scripted):
    script = '"$@"; echo suspended; read x; fg'
    with closing(Chat(["sh", "-mc", script, "sh", moraine_binary, "run", scripted.path, *CPU])) as session:
        session.wait_for_prompt()
        session.send(b"\x1a")
        session.wait_for(b"suspended")
        assert session.is_restored()
        session.send(b"\r")
        session.wait_for(MARKING_ON, 2)
        session.send(b"Hi\r\x04")
        assert session.process.wait(TIMEOUT) == 0
        session.wait_for(HELLO.encode())


def test_an_end_of_file_from_before_the_start_is_kept(moraine_binary, scripted):
    keyboard, terminal = os.openpty()
    os.write(keyboard, b"Hi\n\x04")
    command = [moraine_binary, "run", scripted.path, *CPU]
    result = subprocess.run(command, stdin=terminal, capture_output=True, timeout=TIMEOUT)
    os.close(keyboard)
    os.close(terminal)
    assert (result.returncode, result.stdout.decode()) == (0, HELLO + "\n")


def test_piped_text_comes_before_the_prompt(moraine, scripted, tmp_path):
    setting = expecting(tmp_path, f"{LINES}\n\nSummarise")
    result = moraine("run", scripted.path, "Summarise", setting, *CPU, input=LINES.encode() + b"\n")
    assert b"<as expected>" in result.stderr


def test_a_pipeline_is_waited_for_however_slow(moraine_binary, scripted, tmp_path):
    """The text is sent only once the program has said that it waits."""
    setting = expecting(tmp_path, "notes\n\nSummarise")
    command = [moraine_binary, "run", scripted.path, "Summarise", setting, *CPU]
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as source,
        subprocess.Popen(command, stdin=source.stdout, stderr=subprocess.PIPE) as run,
    ):
        waits = any(b"waiting for the end" in line for line in run.stderr)
        source.stdin.write(b"notes\n")
        source.stdin.close()
        assert waits
        assert b"<as expected>" in run.stderr.read()


def test_a_silent_pipe_that_a_parent_holds_does_not_block_the_prompt(moraine_binary, scripted):
    command = [moraine_binary, "run", scripted.path, "Hi", *CPU]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, **pipes) as run:
        assert run.wait(TIMEOUT) == 0
        assert run.stdout.read().decode() == HELLO + "\n"
        assert b"open but silent" in run.stderr.read()


@pytest.mark.parametrize("piped", [b"", b"\n \n", b"\xef\xbb\xbf"])
def test_an_empty_prompt_is_refused_before_the_model_is_opened(moraine, piped):
    result = moraine("run", "absent.gguf", input=piped)
    assert (result.returncode, b"no prompt" in result.stderr) == (2, True)


def test_settings_on_standard_input_are_no_prompt(moraine_binary, moraine, scripted, tmp_path):
    config = tmp_path / "m.toml"
    config.write_text(f"model.path = '{scripted.path}'")
    arguments = ["run", "--config=/dev/stdin", "Summarise", expecting(tmp_path, "Summarise"), *CPU]
    assert b"<as expected>" in moraine(*arguments, input=config.read_bytes()).stderr
    with config.open("rb") as file:
        result = subprocess.run(
            [moraine_binary, *arguments], stdin=file, capture_output=True, timeout=TIMEOUT
        )
    assert b"<as expected>" in result.stderr


def test_bytes_that_are_not_utf8_are_reported(moraine, scripted):
    assert b"not UTF-8 at byte 3" in moraine("run", scripted.path, *CPU, input=b"caf\xe9").stderr
