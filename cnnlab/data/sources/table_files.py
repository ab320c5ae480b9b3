"""From a name in a table to an image file, however that name was written."""

import os
import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from cnnlab.data.images import listing
from cnnlab.data.names import composed


class Finder:
    """It takes photos\\cat\\1.jpg, a path from another computer, 1.JPG, and 1 for 001.jpg."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def find(self, name: str) -> list[Path]:
        """The files that the name can mean."""
        name = name.replace("\\", "/")
        if not name:
            return []
        if listing.is_image(file := self.folder / name) and os.path.isfile(file):  # noqa: PTH113
            return [Path(os.path.normpath(file))]
        parts = [part for part in _plain(name).split("/") if part not in ("", ".")]
        whole, endings = self._index
        for key in "/".join(parts), _as_number("/".join(parts)):
            found = whole.get(key) or endings.get(key)
            if found:
                return found
        # Folders in front may be another computer's, but dog/1.jpg must never find cat/1.jpg.
        shorter = ("/".join(parts[start:]) for start in range(1, len(parts)))
        found = next((whole[key] for key in shorter if key in whole), [])
        if found:
            return found
        is_foreign = re.match("/|[A-Za-z]:/", name) and self._has_one_folder
        return endings.get(parts[-1], []) if is_foreign and parts else []

    @cached_property
    def _has_one_folder(self) -> bool:
        return len({files[0].parent for files in self._index[0].values()}) == 1

    @cached_property
    def _index(self) -> tuple[dict[str, list[Path]], dict[str, list[Path]]]:
        """The files by their path from the folder, and by each ending of it. Suffixes may go."""
        whole: dict[str, list[Path]] = defaultdict(list)
        endings: dict[str, list[Path]] = defaultdict(list)
        depth = len(self.folder.parts)
        for file in filter(listing.is_image, listing.find_files(self.folder)):
            *folders, name = (_plain(part) for part in file.parts[depth:])
            stem = name.rpartition(".")[0]
            for start in range(len(folders) + 1):
                for last in name, stem:
                    (endings if start else whole)["/".join([*folders[start:], last])].append(file)
            number = _as_number(stem)
            if number != stem:
                endings[number].append(file)
        return whole, endings


def _plain(name: str) -> str:
    return composed(name).lower()


def _as_number(name: str) -> str:
    """A spreadsheet drops the zeros of 007, and pandas may write it as 7.0."""
    found = re.fullmatch(r"0*(\d+)(\.0)?", name)
    return f"#{found[1]}" if found else name
