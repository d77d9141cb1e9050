"""Runs the real program as a user would."""

import http.client
import json
import os
import re
import socket
import subprocess
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import openai
import pytest

ROOT = Path(__file__).resolve().parents[2]
MODELS = ROOT / "tests" / "fixtures" / "models"
MODELS_2 = MODELS.with_name("models-2")
ENCODERS = MODELS.with_name("encoders")
# Third-party test data, which may be absent.
SHARED = Path(os.environ.get("MORAINE_SHARED", ROOT.parent / "shared"))
TIMEOUT = int(os.environ.get("MORAINE_TEST_TIMEOUT", 120))  # seconds; only a hang reaches it
DEVICES = {"cpu": "none", "emulated": '["emulated"]', "cuda": "[0]"}


def fixture_file(name, suffix=".gguf"):
    """A file of either set of oracle models."""
    newer = MODELS_2 / f"{name}{suffix}"
    return newer if newer.exists() else MODELS / f"{name}{suffix}"


def require_device(device, binary):
    """Return `device`, or skip the test if it is not at hand."""
    if device == "cuda":
        if not Path("/dev/nvidiactl").exists():
            pytest.skip("no NVIDIA GPU")
        if not any(binary.parent.glob("*moraine_cuda*.so")):
            pytest.skip("built without CUDA")
    return device


def wait_for(condition, what):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + TIMEOUT
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return value


def post_bytes(path, body, *headers, version="1.1"):
    """A request as it is on the wire. `body` is sent as it is if it is bytes, and as JSON otherwise."""
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    lines = [f"POST {path} HTTP/{version}", "Host: localhost", f"Content-Length: {len(body)}", *headers]
    return "\r\n".join([*lines, "", ""]).encode() + body


def begin_reply(connection):
    """The reply on a socket, read as far as its headers. It holds the socket open until it is closed."""
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)


class Client:
    """Speaks HTTP to a loopback port."""

    def __init__(self, port):
        self.port = port

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def openai_client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT)

    def open_socket(self):
        return socket.create_connection(("127.0.0.1", self.port), TIMEOUT)

    def start(self, path, body):
        """A socket on which a request has been sent, and whose reply is left to the caller."""
        connection = self.open_socket()
        connection.sendall(post_bytes(path, body))
        return connection

    def request(self, method, path, body=None, headers=None):
        """Send `body` as it is if it is bytes, and as JSON otherwise."""
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        with closing(self.connect()) as connection:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    def get(self, path, headers=None):
        return self.request("GET", path, headers=headers)

    def post(self, path, body, headers=None):
        return self.request("POST", path, body, headers)


class Server(Client):
    """`moraine serve` on a free loopback port. Unless told, it runs on the CPU with a new KV folder."""

    def __init__(self, binary, model, *arguments):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        super().__init__(port=None)
        defaults = ["--port", "0", "--set", "gpu.devices=none", "--set", f"kv.dir={self._folder.name}/kv"]
        command = [binary, "serve", *([model] if model else []), *defaults, *arguments]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def log(self):
        return self._log.read_text(errors="replace")

    def resident_bytes(self, peak=False):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(re.search(rf"{'VmHWM' if peak else 'VmRSS'}:\s+(\d+)", status)[1])

    def is_sanitized(self):
        """Then its memory grows by design. Leaks are looked for at exit, where `serve` checks the status."""
        return b"__asan_init" in Path(f"/proc/{self.process.pid}/exe").read_bytes()

    def wait_until_listening(self):
        self.port = int(self._wait(lambda: re.search(r"listening on http://\S+:(\d+)\s", self.log()))[1])

    def wait_until_healthy(self):
        self.wait_until_listening()
        self._wait(self._healthy)

    def wait_for_load(self, running, queued):
        def reached():
            requests = self.get("/status").json()["requests"]
            return (requests["running"], requests["queued"]) == (running, queued)

        wait_for(reached, f"{running} running and {queued} queued")

    def close(self):
        """Stop the server and return its exit status."""
        self.process.terminate()
        try:
            return self.process.wait(TIMEOUT)
        finally:
            self.process.kill()
            self._folder.cleanup()

    def _healthy(self):
        try:
            return self.get("/health").status == 200
        except (OSError, http.client.HTTPException):
            return False

    def _wait(self, condition):
        def check():
            assert self.process.poll() is None, f"exit status {self.process.returncode}:\n{self.log()}"
            return condition()

        return wait_for(check, "the server")
