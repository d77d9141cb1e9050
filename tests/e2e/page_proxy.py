"""Stands between a browser and a server, so that a test of a page can choose answers and pace a stream."""

import json
import queue
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness import TIMEOUT, Client


def refusal(status, message, **fields):
    return status, {"error": {"message": message}, **fields}


class Stream:
    """A chat completion that goes on as the test says."""

    def __init__(self, model="a"):
        self.model = model
        self.lines = queue.Queue()  # None closes the connection
        self.abandoned = threading.Event()

    def event(self, **fields):
        self.lines.put(f"data: {json.dumps(fields)}\n\n")
        return self

    def say(self, text, field="content"):
        return self.event(model=self.model, choices=[{"delta": {field: text}, "finish_reason": None}])

    def finish(self, reason="stop"):
        timings = {
            "cache_n": 30,
            "prompt_n": 10,
            "prompt_ms": 250,
            "predicted_n": 9,
            "predicted_per_second": 12.34,
        }
        self.event(model=self.model, choices=[{"delta": {}, "finish_reason": reason}], timings=timings)
        self.lines.put("data: [DONE]\n\n")
        return self.close()

    def close(self):
        self.lines.put(None)
        return self

    def pieces(self):
        """What the test sends, with a heartbeat in each pause."""
        while True:
            try:
                line = self.lines.get(timeout=0.05)
            except queue.Empty:
                line = ": heartbeat\n\n"
            if line is None:
                return
            yield line.encode()


class Handler(BaseHTTPRequestHandler):
    timeout = TIMEOUT

    def answer(self):
        proxy = self.server.proxy
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))) or None
        answer = proxy.answers.get(self.path)
        proxy.requests.append((self.path, body and json.loads(body)))
        if isinstance(answer, Stream):
            self.begin(200, {"Content-Type": "text/event-stream"})
            try:
                self.wfile.writelines(answer.pieces())
            except OSError:
                answer.abandoned.set()
        elif answer:
            status, content = answer
            self.begin(status, {})
            self.wfile.write((content if isinstance(content, str) else json.dumps(content)).encode())
        else:
            reply = proxy.upstream.request(self.command, self.path, body)
            self.begin(
                reply.status, {name: reply.headers[name] for name in proxy.headers if name in reply.headers}
            )
            self.wfile.write(reply.body)

    do_GET = do_POST = answer

    def begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def handle(self):
        with suppress(ConnectionError):  # The browser has left the page.
            super().handle()

    def log_message(self, *_):
        pass


class PageProxy(Client):
    """Passes each request to `upstream`, unless `answers` has a Stream or a (status, body) for its path."""

    def __init__(self, upstream):
        self.upstream = upstream
        self.answers = {}
        self.headers = ["Content-Type", "Content-Security-Policy"]  # of upstream's, to pass on
        self.requests = []  # (path, JSON body or None)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.proxy = self
        super().__init__(self._server.server_port)

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
