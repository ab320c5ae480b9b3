import hashlib
import sys

import pytest

from cnnlab.data import download
from cnnlab.support.errors import InputError, RunError
from tests.data.loopback import serving

CONTENT = bytes(range(256)) * 1000
SHA256 = hashlib.sha256(CONTENT).hexdigest()


@pytest.fixture
def server(monkeypatch):
    with serving(CONTENT, monkeypatch) as server:
        yield server


def fetch(server, *behaviours):
    return download.fetch("set.gz", SHA256, [f"{server.url}/{name}/" for name in behaviours])


def test_the_data_folder_is_the_one_in_the_environment(tmp_path):
    assert download.data_folder() == tmp_path / "data"


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME is a Linux convention")
def test_the_data_folder_is_otherwise_in_the_users_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("CNNLAB_DATA")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert download.data_folder() == tmp_path / "cache" / "cnnlab"


def test_a_download_shows_its_progress_on_standard_error(server, tmp_path, capsys):
    path = fetch(server, "good")
    assert path == tmp_path / "data" / "set.gz"
    assert path.read_bytes() == CONTENT
    printed = capsys.readouterr()
    assert printed.out == ""
    assert f"{server.url}/good/set.gz" in printed.err
    assert "100%" in printed.err


def test_mirrors_are_tried_in_order_until_one_delivers(server):
    path = fetch(server, "missing", "cut", "wrong", "good", "missing")
    assert server.requests == [f"/{name}/set.gz" for name in ("missing", "cut", "wrong", "good")]
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("behaviour", "cause"),
    [("missing", "404"), ("cut", "Incomplete"), ("wrong", "wrong SHA-256"), ("stall", "timed out")],
)
def test_a_failed_download_keeps_nothing_and_says_what_to_do(
    server, tmp_path, monkeypatch, behaviour, cause
):
    if behaviour == "stall":
        monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.3)
    with pytest.raises(RunError, match=cause) as caught:
        fetch(server, behaviour)
    assert f"{server.url}/{behaviour}/set.gz by hand" in str(caught.value)
    assert str(tmp_path / "data" / "set.gz") in str(caught.value)
    assert list((tmp_path / "data").iterdir()) == []


@pytest.mark.parametrize("slash", ["", "/"])
def test_the_users_mirror_replaces_the_others(server, monkeypatch, slash):
    monkeypatch.setenv("CNNLAB_MIRROR", f"{server.url}/missing{slash}")
    with pytest.raises(RunError):
        fetch(server, "good")
    assert server.requests == ["/missing/set.gz"]


def test_a_mirror_that_is_no_url_is_named(server, monkeypatch):
    monkeypatch.setenv("CNNLAB_MIRROR", "my-folder")
    with pytest.raises(RunError, match=r"my-folder/set\.gz: Invalid URL"):
        fetch(server, "good")


def test_offline_asks_no_server(server, monkeypatch):
    monkeypatch.setenv("CNNLAB_OFFLINE", "1")
    with pytest.raises(InputError, match=r"(?s)CNNLAB_OFFLINE.*good/set\.gz by hand"):
        fetch(server, "good")
    assert server.requests == []


def test_a_data_folder_that_cannot_be_written_is_explained(server, tmp_path):
    (tmp_path / "data").write_text("a file is in the way")
    with pytest.raises(InputError, match=r"(?s)Cannot download into .*data.*--data-dir"):
        fetch(server, "good")
    assert server.requests == []
