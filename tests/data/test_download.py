import hashlib
import os
import sys
import time

import pytest

from cnnlab.data import download
from cnnlab.support.errors import InputError, RunError
from tests.data.loopback import serving
from tests.windows_acl import forbid_writing

CONTENT = bytes(range(256)) * 1000
SHA256 = hashlib.sha256(CONTENT).hexdigest()


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between pooch's attempts
    with serving(CONTENT, monkeypatch, download.RETRIES) as server:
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
    asked = [*["missing"] * 3, *["cut"] * 3, *["wrong"] * 3, "good"]
    assert server.requests == [f"/{name}/set.gz" for name in asked]
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == CONTENT


@pytest.mark.parametrize("behaviour", ["cut-good", "wrong-good", "missing-cut-good", "stall-good"])
def test_a_download_that_fails_is_tried_again(server, monkeypatch, behaviour):
    if "stall" in behaviour:
        monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.5)
    path = fetch(server, behaviour)
    assert len(server.requests) == len(behaviour.split("-"))
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == CONTENT


@pytest.mark.skipif(os.name != "posix", reason="Windows has no umask")
@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o002, 0o664), (0o077, 0o600)])
def test_a_download_has_the_mode_of_any_new_file(server, umask, mode):
    before = os.umask(umask)
    try:
        assert fetch(server, "cut-good").stat().st_mode & 0o777 == mode
    finally:
        os.umask(before)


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
    assert f"SHA-256 is {SHA256}" in str(caught.value)
    assert list((tmp_path / "data").iterdir()) == []


@pytest.mark.parametrize("slash", ["", "/"])
def test_the_users_mirror_replaces_the_others(server, monkeypatch, slash):
    monkeypatch.setenv("CNNLAB_MIRROR", f"{server.url}/missing{slash}")
    with pytest.raises(RunError):
        fetch(server, "good")
    assert server.requests == ["/missing/set.gz"] * 3


def test_a_mirror_that_is_no_url_is_named(server, monkeypatch):
    monkeypatch.setenv("CNNLAB_MIRROR", "my-folder")
    with pytest.raises(RunError, match=r"my-folder/set\.gz: Invalid URL"):
        fetch(server, "good")


def test_offline_asks_no_server(server, monkeypatch):
    monkeypatch.setenv("CNNLAB_OFFLINE", "1")
    with pytest.raises(InputError, match=r"(?s)CNNLAB_OFFLINE.*good/set\.gz by hand.*" + SHA256):
        fetch(server, "good")
    assert server.requests == []


def test_a_data_folder_that_cannot_be_written_is_explained(server, tmp_path):
    (tmp_path / "data").write_text("a file is in the way")
    with pytest.raises(InputError, match=r"(?s)Cannot download into .*data.*CNNLAB_DATA"):
        fetch(server, "good")
    assert server.requests == []


def test_a_folder_that_windows_forbids_is_refused_at_once(server, tmp_path, monkeypatch):
    refused = forbid_writing(tmp_path / "data", monkeypatch)
    with pytest.raises(InputError, match=r"Cannot download into .*data: Access is denied"):
        fetch(server, "good")
    assert (len(refused), server.requests) == (1, [])
