"""A web server on this computer, with as much of the Hugging Face Hub as a download needs."""

import hashlib
import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

COMMIT = "b" * 40


def _tag(content):
    return hashlib.sha1(content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        content = self._content()
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", _tag(content))
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self._content())

    def _content(self):
        files = self.server.files
        if "/resolve/" in self.path:
            return files[self.path.rpartition("/")[2]]
        answer = {"id": "a/b", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
        if "/tree/" in self.path:
            answer = [
                {"type": "file", "path": name, "size": len(content), "oid": _tag(content)}
                for name, content in files.items()
            ]
        return json.dumps(answer).encode()

    def log_message(self, *args):
        pass


@contextmanager
def hub_serving(files):
    """Gives the environment for a process whose hub has `files`, by name, in every model."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.files = files
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield {name: value for name, value in os.environ.items() if "HF_" not in name} | {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HOME": str(Path("hub-home").resolve()),
                "HF_HUB_DISABLE_TELEMETRY": "1",
                "no_proxy": "127.0.0.1",
            }
        finally:
            server.shutdown()
