"""A web server on this computer, standing in for the download sites."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from cnnlab.data import download


class _Handler(BaseHTTPRequestHandler):
    """The first part of the path picks the behaviour: good, missing, wrong, cut or stall.

    `cut-good` is cut at the first request, and good from then on.
    """

    def do_GET(self):
        self.server.requests.append(self.path)
        behaviours, content = self.path.split("/")[1].split("-"), self.server.content
        behaviour = behaviours[: self.server.requests.count(self.path)][-1]
        if behaviour == "missing":
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        half = content[: len(content) // 2]
        bodies = {"good": content, "wrong": content[::-1], "cut": half, "stall": half}
        self.wfile.write(bodies[behaviour])
        if behaviour == "stall":
            self.server.closing.wait()

    def log_message(self, *args):
        pass


@contextmanager
def serving(content, monkeypatch, retries=0):
    """Allow downloads, and serve `content`. The server has a `url` and a list of `requests`.

    pooch waits for seconds between its attempts, so a test gets retries only by asking.
    """
    monkeypatch.setattr(download, "RETRIES", retries)
    monkeypatch.delenv("CNNLAB_OFFLINE")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.content, server.requests, server.closing = content, [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
