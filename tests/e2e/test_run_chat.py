"""The chat's commands, and the commands that talk to a running server: `run --url`, `ps` and `stop`."""

import json
import re
import socket
import stat
import threading
import time
from contextlib import ExitStack, closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from agent import PLAN
from harness import TIMEOUT, wait_for
from scripted import HELLO
from test_run_input import CPU, Chat

UP = b"\x1b[A"


def event(delta=None, reason=None, **fields):
    chunk = {"choices": [{"delta": delta or {}, "finish_reason": reason}], **fields}
    return f"data: {json.dumps(chunk)}\n\n"


class Recorder:
    """A server that keeps what is posted. Its Nth reply is `reply N`, unless `answers` has the path."""

    def __init__(self):
        self.posted = []
        self.hung_up = threading.Event()
        self.answers = {"/v1/models": (200, json.dumps({"data": [{"id": "one"}, {"id": "org/two:Q4"}]}))}
        recorder = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                recorder.posted.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                self.do_GET()

            def do_GET(self):
                usual = event({"content": f"reply {len(recorder.posted)}"}, "stop")
                status, body = recorder.answers.get(self.path, (200, usual))
                self.send_response(status)
                self.end_headers()
                self.wfile.write(body.encode())
                if "stall" in body and self.rfile.read() == b"":
                    recorder.hung_up.set()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.port = self._server.server_port
        self.url = f"--url=127.0.0.1:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def conversation(self):
        return [(message["role"], message["content"]) for message in self.posted[-1]["messages"]]

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class Session(Chat):
    def enter(self, *lines):
        """Types each line, waits for the next prompt, and returns what the last brought to the screen."""
        for line in lines:
            start = len(self.screen)
            self.send((line if isinstance(line, bytes) else line.encode()) + b"\r")
            wait_for(lambda start=start: re.search(rb"\n(> |\.\.\. )$", self.screen[start:]), line)
        return self.screen[start:].decode()


@pytest.fixture
def recorder():
    with closing(Recorder()) as server:
        yield server


@pytest.fixture
def attach(moraine_binary, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with ExitStack() as sessions:

        def start(*arguments):
            session = sessions.enter_context(closing(Session([moraine_binary, "run", *arguments])))
            session.wait_for_prompt()
            return session

        yield start


def test_commands_change_the_conversation(attach, recorder, tmp_path):
    session = attach(recorder.url, "--system=first")
    assert "/retry" in session.enter("/?")
    assert "no turn" in session.enter("/retry")
    assert "first" in session.enter("/system")
    session.enter("a", "b", "/undo", "/system Be brief.", "c", "/set nothink", "/retry", "d")
    assert recorder.conversation() == [
        ("system", "Be brief."),
        *[("user", "a"), ("assistant", "reply 1"), ("user", "c"), ("assistant", "reply 4"), ("user", "d")],
    ]
    assert recorder.posted[-1]["enable_thinking"] is False
    assert "medium" in session.enter("/set think hard")
    session.enter("/clear", "/system none", "e")
    assert recorder.conversation() == [("user", "e")]
    session.send(b"/bye\r")
    assert session.process.wait(TIMEOUT) == 0
    assert list(tmp_path.iterdir()) == []


def test_lines_between_marks_are_one_turn(attach, recorder):
    session = attach(recorder.url)
    session.enter('/set system """', "Be", 'brief."""')
    assert session.enter('"""one', "", "  /exit").endswith("... ")
    session.enter('"""')
    assert recorder.conversation() == [("system", "Be\nbrief."), ("user", "one\n\n  /exit")]


def test_only_commands_are_kept_from_the_model(attach, recorder):
    session = attach(recorder.url)
    for line in ("/hlep", "/set parameter num_ctx 8192"):
        assert "/help lists" in session.enter(line)
    assert recorder.posted == []
    for line in (
        "/etc",
        "/absent/file.txt",
        "/absent is full",
        "/clear the table",
        "/no_think",
        '"""doc""" x = 1',
    ):
        session.enter(line)
        assert recorder.conversation()[-1] == ("user", line)
    session.enter('"""/hlep"""')
    assert recorder.conversation()[-1] == ("user", "/hlep")


def test_a_local_chat_has_the_commands_too(attach, scripted):
    session = attach(scripted.path, *CPU)
    lines = ("Hi", "/retry", "/system Be brief.", "/retry")
    said = [session.enter(line) for line in lines]
    first, again, longer = (int(re.search(r"\[prompt (\d+)", text)[1]) for text in said if HELLO in text)
    assert first == again < longer


def test_history_is_kept_only_in_a_private_file_that_is_asked_for(attach, recorder, tmp_path):
    file = tmp_path / "history"
    attach(recorder.url, f"--history={file}").enter("one é 中")
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    attach(recorder.url, f"--history={file}").enter(UP)
    assert [body["messages"][-1]["content"] for body in recorder.posted] == ["one é 中"] * 2


def test_another_file_is_not_taken_for_a_history(moraine_binary, recorder, tmp_path):
    file = tmp_path / "notes"
    file.write_text("mine\n")
    with closing(Chat([moraine_binary, "run", recorder.url, f"--history={file}"])) as session:
        assert session.process.wait(TIMEOUT) == 2
    assert file.read_text() == "mine\n"


def test_ctrl_c_and_a_servers_failure_keep_the_conversation(attach, recorder):
    session = attach(recorder.url)
    recorder.answers["/v1/chat/completions"] = (200, event({"content": "stall"}))
    session.send(b"a\r")
    session.wait_for(b"stall")
    session.send(b"\x03")
    session.wait_for(b"[interrupted]")
    assert recorder.hung_up.wait(TIMEOUT)
    session.wait_for_prompt()
    full = json.dumps({"error": {"message": "Too long.", "code": "context_length_exceeded"}})
    for answer, said in [
        ((400, full), "400: Too long. Type /clear"),
        ((502, "<html>"), "answered 502"),
        ((200, event({"content": "half"})), "before it was whole"),
        ((200, 'data: {"error": {"message": "broke"}}\n\n'), "failed: broke"),
        ((200, "data: [1\n\n"), "the server's reply"),
    ]:
        recorder.answers["/v1/chat/completions"] = answer
        assert said in session.enter("b")
    assert recorder.conversation() == [("user", "a"), ("assistant", "stall"), ("user", "b")]


def test_a_moraine_server_is_asked_how_far_the_prompt_has_come(moraine, recorder):
    report = {"total": 5000, "cache": 1000, "processed": 2000, "time_ms": 10_000, "time_left_ms": 65_000}
    recorder.answers = {
        "/v1/models": (200, json.dumps({"data": [{"id": "one", "owned_by": "moraine"}]})),
        "/v1/chat/completions": (200, event(prompt_progress=report) + event({"content": "late"}, "stop")),
    }
    done = moraine("run", recorder.url, "Hi", check=True)
    assert recorder.posted[0]["return_progress"] is True and done.stdout == b"late\n"
    assert b"prompt: 25% of 4000 tokens, 100 tok/s, 1:05 left" in done.stderr


def test_only_the_flags_that_are_given_are_sent(moraine, recorder):
    assert moraine("run", recorder.url, "Hi", check=True).stdout == b"reply 1\n"
    assert recorder.posted[0].keys() == {"messages", "stream", "stream_options"}
    flags = ("--temperature=0.6", "--top-k=5", "--seed=1", "--stop=x", "--think=low", "--max-tokens=9")
    moraine("run", recorder.url, "Hi", *flags, check=True)
    given = {
        "temperature": 0.6,
        "top_k": 5,
        "seed": 1,
        "stop": ["x"],
        "reasoning_effort": "low",
        "max_tokens": 9,
    }
    assert recorder.posted[1] == recorder.posted[0] | given


def test_a_lone_argument_is_a_model_if_the_server_has_it(moraine, recorder):
    for arguments, model, prompt in [
        (["ONE:latest"], "one", "piped"),
        (["org/two:Q4", "one"], "org/two:Q4", "piped\n\none"),
        (["Summarise:"], None, "piped\n\nSummarise:"),
    ]:
        moraine("run", recorder.url, *arguments, input=b"piped", check=True)
        assert (recorder.posted[-1].get("model"), recorder.conversation()) == (model, [("user", prompt)])
    for arguments in (["org/two:Q5"], ["llama3.2"], ["Hello", "there"]):
        result = moraine("run", recorder.url, *arguments)
        assert result.returncode == 2 and b"it has 'one', 'org/two:Q4'" in result.stderr


def test_a_real_server(moraine, serve, scripted):
    server = serve(scripted.path, "--set=server.api_key=k")
    url, key = f"--url={server.url}/v1", "--set=server.api_key=k"
    result = moraine("run", url, key, "Hi", check=True)
    assert result.stdout.decode() == HELLO + "\n"
    assert re.search(rb"\[prompt \d+ tokens at .*, reply 4 tokens at .* tok/s\]", result.stderr)
    assert b"cut at --max-tokens" in moraine("run", url, key, "Hi", "--max-tokens=1", "--top-k=1").stderr
    listed = moraine("ps", key, "--set=server.host=0.0.0.0", f"--set=server.port={server.port}", check=True)
    assert re.fullmatch(rb"NAME .*\nscripted .* forever\n", listed.stdout)
    for command in (["run", "Hi"], ["ps"], ["stop", "scripted"]):
        result = moraine(*command, url)
        assert result.returncode == 2 and b"server.api_key" in result.stderr


def test_a_servers_reasoning_stays_off_standard_output(moraine, recorder):
    usage = {"prompt_tokens": 3, "completion_tokens": 7}
    stream = (
        ": beat\n\n" + event({"reasoning_content": PLAN}) + event({"content": "Yes."}, "stop", usage=usage)
    )
    recorder.answers["/v1/chat/completions"] = (200, stream + "data: [DONE]\n\n")
    result = moraine("run", recorder.url, "Hi", check=True)
    assert result.stdout == b"Yes.\n"
    assert result.stderr.decode().endswith(f"[thinking] {PLAN}\n\n[prompt 3 tokens, reply 7 tokens]\n")


def test_ps_and_stop(moraine, recorder):
    expiry = time.strftime("%FT%TZ", time.gmtime(time.time() + 3 * 3600 + 1800))
    loaded = {
        "models": [
            {"name": "one", "size": 2048, "size_vram": 1024, "context_length": 9, "expires_at": expiry}
        ]
    }
    recorder.answers["/api/ps"] = (200, json.dumps(loaded))
    assert json.loads(moraine("ps", recorder.url, "--json").stdout) == loaded
    row = moraine("ps", recorder.url).stdout.decode().splitlines()[1]
    assert re.split(r" {3,}", row) == ["one", "2.00 KiB", "1.00 KiB", "9", "3 hours from now"]

    for answer, status, said in [
        ((200, '{"done_reason": "unload"}'), 0, b"stopped one"),
        ((200, '{"done_reason": "load"}'), 1, b"keeps 'one' loaded"),
        ((404, '{"error": "no such model"}'), 2, b"no such model"),
    ]:
        recorder.answers["/api/generate"] = answer
        result = moraine("stop", "one", f"--set=server.port={recorder.port}")
        assert result.returncode == status and said in result.stdout + result.stderr
        assert recorder.posted[-1] == {"model": "one", "keep_alive": 0, "stream": False}

    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        result = moraine("ps", f"--url=127.0.0.1:{unheard.getsockname()[1]}")
    assert result.returncode == 1 and b"is `moraine serve` running" in result.stderr
