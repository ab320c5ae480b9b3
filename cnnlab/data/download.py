"""The data folder, and downloads into it that are kept only if their SHA-256 is right."""

import os
import uuid
from collections.abc import Sequence
from pathlib import Path

from cnnlab.support import machine, notebook
from cnnlab.support.errors import InputError, RunError, data_folder_setting
from cnnlab.support.log import tell

TIMEOUT_SECONDS = 30.0  # of silence from a server; a slow download may take as long as it needs
RETRIES = 2  # for each server. pooch waits a second before the first, and two before the second


def data_folder() -> Path:
    """Where data sets are kept: CNNLAB_DATA, else the user's cache folder."""
    folder = os.environ.get("CNNLAB_DATA")
    if folder:
        return Path(folder).expanduser()
    with notebook.without_red():
        import pooch

    return pooch.os_cache("cnnlab")


def fetch(name: str, sha256: str, mirrors: Sequence[str], subfolder: str = "") -> Path:
    """Download the file `name` into the data folder, from the first base URL that delivers it.

    A `subfolder`, there and on CNNLAB_MIRROR, keeps apart sets whose files have the same names.
    """
    mirror = os.environ.get("CNNLAB_MIRROR")
    if mirror:
        mirrors = [f"{mirror.rstrip('/')}/{subfolder}"]
    urls = [f"{base.rstrip('/')}/{name}" for base in mirrors]
    target = data_folder() / subfolder / name
    by_hand = f"Download {urls[0]} by hand and save it as {target}\nIts SHA-256 is {sha256}"

    if os.environ.get("CNNLAB_OFFLINE", "") not in ("", "0"):
        raise InputError(
            f"{name} is not in {target.parent}, and CNNLAB_OFFLINE forbids a download.\n{by_hand}"
        )
    if machine.place.rank:
        raise InputError(
            f"rank {machine.place.rank} finds no {name} in {target.parent}, and only rank 0 "
            "downloads. Give --data-dir a folder that all hosts share, or copy it to each."
        )
    make_writable_folder(target.parent, "download into")

    failures = []
    for url in urls:
        failure = _try_download(url, sha256, target)
        if failure is None:
            return target
        failures.append(f"  {url}: {failure}")
    raise RunError("\n".join([f"Could not download {name}.", *failures, by_hand]))


def make_writable_folder(folder: Path, purpose: str) -> None:
    # Not with tempfile, which pooch uses too: on Windows, before Python 3.14, it takes a refusal
    # for a name that is in use, and goes on trying other names for hours.
    probe = folder / f".{uuid.uuid4().hex}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise InputError(
            f"Cannot {purpose} the data folder {folder}: {error.strerror}.\n"
            f"Choose a folder that you can write to, with {data_folder_setting()}."
        ) from error


@notebook.without_red()
def _try_download(url: str, sha256: str, target: Path) -> str | None:
    """Return why the download failed, or None if `target` now holds the right file."""
    import pooch

    pooch.get_logger().setLevel("WARNING")  # or it would repeat what _download says
    hashes = {target.name: f"sha256:{sha256}"}
    urls = {target.name: url}
    store = pooch.Pooch(target.parent, "", hashes, urls, retry_if_failed=RETRIES)
    try:
        # pooch writes to a temporary file, and renames it only once the hash has matched.
        store.fetch(target.name, downloader=_download)
    except OSError as error:  # network errors are OSErrors too
        return _innermost_cause(error)
    except ValueError:  # how pooch reports a wrong hash
        return "the file that arrived has the wrong SHA-256"
    return None


def _download(url: str, temporary: str, store: object) -> None:
    """One attempt. pooch calls this again if it fails."""
    import pooch

    tell(f"Downloading {url}")
    # Only its owner may read a temporary file. Made anew, it has the mode of any other new file,
    # so that a class can share one data folder.
    Path(temporary).unlink()
    bar = notebook.Bar("downloading", "MB", scale=1e6) if notebook.shell() else True
    downloader = pooch.HTTPDownloader(progressbar=bar, chunk_size=2**16, timeout=TIMEOUT_SECONDS)
    downloader(url, temporary, store)


def _innermost_cause(error: BaseException) -> str:
    """HTTP libraries wrap a short cause, such as 'timed out', in several long ones."""
    while error.__context__ is not None:
        error = error.__context__
    return str(error)
