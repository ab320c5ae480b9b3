"""An emulation of a folder that one of Windows's access lists makes unwritable."""

import errno
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace


def forbid_writing(folder, monkeypatch):
    """Nothing can be made in `folder`, though os.access allows it. Gives a list of the attempts."""
    folder.mkdir(exist_ok=True)
    refused = []

    def guarded(make):
        def attempt(path, *arguments, **options):
            if Path(path).parent == folder and not Path(path).exists():
                refused.append(path)
                raise PermissionError(errno.EACCES, "Access is denied")
            return make(path, *arguments, **options)

        return attempt

    for name in ("open", "mkdir"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))
    # tempfile takes the paths that it has for Windows, and gives up far sooner than there.
    monkeypatch.setattr(tempfile, "_os", SimpleNamespace(**vars(os) | {"name": "nt"}))
    monkeypatch.setattr(tempfile, "TemporaryFile", tempfile.NamedTemporaryFile)
    monkeypatch.setattr(tempfile, "TMP_MAX", 100)
    return refused
