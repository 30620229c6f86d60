"""As much of the Hugging Face hub's HTTP API as its client needs to download a model, on loopback."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

NAME = "owner/model"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.requests, self.downloads = {}, [], []
        self.outage = None  # a status, "reset" or "silence"
        self.lists_trees = True
        self.tags = {}
        self.halfway = lambda name: None  # called in the middle of each file
        self.ended = threading.Event()

    def publish(self, folder):
        """Make the folder's files the new head of the main branch."""
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        self.head = digest(repr(sorted(files.items())).encode())
        self.commits[self.head] = files


@contextlib.contextmanager
def serving():
    with MockHub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.ended.set()
            hub.shutdown()


def digest(data):
    return hashlib.sha1(data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        if hub.outage == "silence":
            hub.ended.wait()
        if hub.outage:
            return self.answer(hub.outage) if isinstance(hub.outage, int) else None
        route = re.fullmatch(rf"(?:/api/models)?/{NAME}(?:/(revision|tree|resolve)/(\w+)/?(.*))?", path)
        if not route:
            return self.answer(404, error="RepoNotFound")
        kind, commit, name = route[1], (hub.tags | {None: hub.head, "main": hub.head}).get(route[2], route[2]), route[3]
        if (files := hub.commits.get(commit)) is None:
            return self.answer(404, error="RevisionNotFound")
        if kind == "resolve":
            if name not in files:
                return self.answer(404, error="EntryNotFound", commit=commit)
            hub.downloads += [name] * (self.command == "GET")
            return self.answer(200, files[name], commit=commit)
        if kind == "tree" and not hub.lists_trees:
            return self.answer(404)
        if kind == "tree":
            inside = {path: data for path, data in files.items() if path.startswith(name)}
            body = [{"type": "file", "path": path, "size": len(x), "oid": digest(x)} for path, x in inside.items()]
        else:
            sizes = {path: {"size": len(x)} if "blobs=true" in self.path.lower() else {} for path, x in files.items()}
            body = {"id": NAME, "sha": commit, "siblings": [{"rfilename": path} | sizes[path] for path in files]}
        return self.answer(200, json.dumps(body).encode())

    do_HEAD = do_GET

    def answer(self, status, body=b"", error="", commit=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": f'"{digest(body)}"', "X-Error-Code": error}
        for name, value in (headers | {"X-Repo-Commit": commit}).items():
            if value != "":
                self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body[: len(body) // 2])
                self.server.halfway(self.path.rpartition("/")[2])
                self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *_):
        pass
