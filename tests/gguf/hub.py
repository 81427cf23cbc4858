"""A model hub on loopback, with one repository. It answers huggingface_hub and llama.cpp."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPOSITORY = "owner/tiny-GGUF"
COMMIT = "c0ffee" + "0" * 34


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder = folder  # the repository's files
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.sent = {}  # bytes, by file
        self.token = None  # that a request must bring
        self.honours_ranges = True

    def files(self):
        paths = [each for each in self.folder.rglob("*") if each.is_file()]
        return dict(sorted((each.relative_to(self.folder).as_posix(), each) for each in paths))


def _digest(path):
    return hashlib.sha256(str(path).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _reply(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | dict(headers)).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body)

    def _about(self, question):
        files = self.server.files()
        if question == "/refs":
            return dict(branches=[dict(name="main", ref="refs/heads/main", targetCommit=COMMIT)], tags=[])
        if question.startswith("/tree/"):
            return [
                dict(type="file", path=name, size=each.stat().st_size, oid=_digest(each)[:40])
                for name, each in files.items()
            ]
        siblings = [dict(rfilename=name, size=each.stat().st_size) for name, each in files.items()]
        return dict(id=REPOSITORY, sha=COMMIT, siblings=siblings)

    def _send_file(self, name):
        path = self.server.files()[name]
        body = path.read_bytes()
        status = 200
        headers = {"ETag": f'"{_digest(path)[:40]}"', "X-Repo-Commit": COMMIT}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if wanted and self.server.honours_ranges:
            status = 206
            headers["Content-Range"] = f"bytes {wanted[1]}-{wanted[2]}/{len(body)}"
            body = body[int(wanted[1]) : int(wanted[2]) + 1]
        if self.command == "GET":
            self.server.sent[name] = self.server.sent.get(name, 0) + len(body)
        self._reply(status, body, headers)

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        file = re.fullmatch(rf"/{REPOSITORY}/resolve/\w+/(.+)", path)
        if self.server.token and self.headers.get("Authorization") != f"Bearer {self.server.token}":
            self._reply(401)
        elif path.startswith(api := f"/api/models/{REPOSITORY}"):
            self._reply(200, json.dumps(self._about(path.removeprefix(api))).encode())
        elif file and file[1] in self.server.files():
            self._send_file(file[1])
        else:
            self._reply(404, headers={"X-Error-Code": "EntryNotFound" if file else "RepoNotFound"})

    do_HEAD = do_GET


@contextlib.contextmanager
def serving(folder):
    folder.mkdir(parents=True, exist_ok=True)
    with Hub(folder) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
