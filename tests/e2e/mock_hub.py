"""A Hugging Face hub on loopback, with a second server for the storage that large files are redirected to."""

import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit


@dataclass
class Seen:
    method: str
    target: str  # as sent, so a whole URL if the server was taken for a proxy
    headers: Message

    @property
    def path(self):
        return unquote(urlsplit(self.target).path)


@dataclass
class Answer:
    status: int
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    cut_at: int | None = None  # the connection is dropped after so many bytes of the body...
    hold: threading.Event | None = None  # ...or, with this, the rest is sent once it is set


class Site:
    """Answers with `route(seen)`, unless `intercept(seen, answer)` gives another answer."""

    def __init__(self, route, tls=None):
        self.route = route
        self.seen = []
        self.sent = 0
        self.intercept = lambda seen, answer: None
        site = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def do_GET(self):
                seen = Seen(self.command, self.path, self.headers)
                site.seen.append(seen)
                answer = route(seen)
                answer = site.intercept(seen, answer) or answer
                self.send_response(answer.status)
                for name, value in {"Content-Length": len(answer.body), **answer.headers}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                if self.command == "HEAD":
                    return
                site.sent += len(answer.body[: answer.cut_at])
                self.wfile.write(answer.body[: answer.cut_at])
                if answer.hold:
                    answer.hold.wait()
                    self.wfile.write(answer.body[answer.cut_at :])
                elif answer.cut_at is not None:
                    self.close_connection = True

            do_HEAD = do_GET

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *_: None  # A client that hangs up is no fault.
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def git_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def is_large(path):
    return ".gguf" in path or path.endswith(".safetensors")


def as_json(value, headers=None):
    return Answer(200, {"Content-Type": "application/json", **(headers or {})}, json.dumps(value).encode())


def content(seen, data, headers):
    asked = re.fullmatch(r"bytes=(\d+)-(\d*)", seen.headers.get("Range", ""))
    if not asked:
        return Answer(200, headers, data)
    first, last = int(asked[1]), min(int(asked[2] or len(data)), len(data) - 1)
    if first > last:
        return Answer(416)
    return Answer(
        206, {**headers, "Content-Range": f"bytes {first}-{last}/{len(data)}"}, data[first : last + 1]
    )


class Hub(Site):
    """Holds the one repository org/model."""

    def __init__(self, files, tls=None):
        self.files = files
        self.page = 1000
        self.prefix = ""
        self.storage = Site(self._stored, tls)
        super().__init__(self._route, tls)

    @property
    def commit(self):
        return git_id(repr({path: sha256(data) for path, data in self.files.items()}).encode())

    def close(self):
        self.storage.close()
        super().close()

    def _stored(self, seen):
        data = next(data for data in self.files.values() if seen.path == "/" + sha256(data))
        return content(seen, data, {"ETag": f'"{sha256(b"not the file")}"'})

    def _route(self, seen):
        revision = f"(?:main|v1|{self.commit})"
        if re.fullmatch(f"{self.prefix}/api/models/org/model(/revision/{revision})?", seen.path):
            siblings = [{"rfilename": path} for path in self.files]
            return as_json({"id": "org/model", "sha": self.commit, "siblings": siblings})
        if found := re.fullmatch(f"{self.prefix}/api/models/org/model/tree/{revision}/?(.*)", seen.path):
            return self._tree(seen, found[1])
        found = re.fullmatch(f"{self.prefix}/org/model/resolve/{revision}/(.*)", seen.path)
        if found and found[1] in self.files:
            return self._resolve(seen, found[1])
        return Answer(404, {"X-Error-Code": "EntryNotFound" if found else "RepoNotFound"})

    def _tree(self, seen, folder):
        folders = {path.rpartition("/")[0] for path in self.files} - {"", folder}
        entries = [{"type": "directory", "path": path, "size": 0} for path in sorted(folders)]
        for path, data in self.files.items():
            entry = {"type": "file", "path": path, "size": len(data), "oid": git_id(data)}
            if is_large(path):
                entry |= {"oid": git_id(b"pointer"), "lfs": {"oid": sha256(data), "size": len(data)}}
            entries.append(entry)
        entries = [entry for entry in entries if entry["path"].startswith(folder)]
        start = int(parse_qs(urlsplit(seen.target).query).get("cursor", [0])[0])
        end = start + self.page
        link = {"Link": f'<{self.url}{quote(seen.path)}?recursive=true&cursor={end}>; rel="next"'}
        return as_json(entries[start:end], link if end < len(entries) else {})

    def _resolve(self, seen, path):
        data = self.files[path]
        headers = {"X-Repo-Commit": self.commit}
        if not is_large(path):
            return content(seen, data, {**headers, "ETag": f'"{git_id(data)}"'})
        linked = {"X-Linked-Etag": f'"{sha256(data)}"', "X-Linked-Size": len(data)}
        return Answer(
            302, {**headers, **linked, "Location": f"{self.storage.url}/{sha256(data)}?signature=s3cret"}
        )
