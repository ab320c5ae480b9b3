"""A web server on this computer, with as much of the Hugging Face Hub as a download needs."""

import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

COMMIT = "b" * 40
NO_REVISION = "X-Error-Code", "RevisionNotFound"


def _tag(content):
    return hashlib.sha1(content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._answer()

    def do_GET(self):
        self.wfile.write(self._answer())

    def _answer(self):
        asked = re.search("/(?:resolve|revision|tree)/([^/?]+)", self.path)
        commit, files = self.server.find(unquote(asked[1]) if asked else "main")
        content = self._content(commit, files) if files else b""
        self.send_response(200 if files else 404)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", _tag(content))
        self.send_header(*(("X-Repo-Commit", commit) if files else NO_REVISION))
        self.end_headers()
        return content

    def _content(self, commit, files):
        if "/resolve/" in self.path:
            return files[self.path.rpartition("/")[2]]
        answer = {"id": "a/b", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        if "/tree/" in self.path:
            answer = [
                {"type": "file", "path": name, "size": len(content), "oid": _tag(content)}
                for name, content in files.items()
            ]
        return json.dumps(answer).encode()

    def log_message(self, *args):
        pass


@contextmanager
def hub_serving(files, find=None):
    """Gives the environment for a process whose hub has `files`, by name, in every model.

    Or `find` gives a revision's commit and its files, which are None if there is no such revision.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.find = find or (lambda revision: (COMMIT, files))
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
