"""Finding the image files in a folder, among all else that collects there."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from cnnlab.support.errors import InputError

HEIC_SUFFIXES = {".heic", ".heif"}
SUFFIXES = HEIC_SUFFIXES | {
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif"),
    *(".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"),
}
LITTER = {  # and any ".name"
    *("__macosx", "icon\r", "network trash folder", "temporary items"),  # macOS
    *("thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin", "system volume information"),
    *("albumartsmall.jpg", "_vti_cnf", "lost+found", "__pycache__"),
    *("@eadir", "@tmp", "#recycle", "#snapshot"),  # Synology's network drives
    *("@recycle", "@recently-snapshot", "@__thumb"),  # QNAP's
}
RUN_FILES = {  # any two of these make a folder a run's
    *("config.yaml", "metrics.csv", "result.json", "report.html"),
    *("last.safetensors", "best.safetensors"),
}
DRAWN = re.compile(r"(gradcam|\d+_.+)\.png")


def is_image(file: Path) -> bool:
    return file.suffix.lower() in SUFFIXES


def find_files(folder: Path, above: tuple[Path, ...] = ()) -> list[Path]:
    """The files in a folder and in all the folders under it, images or not, in sorted order."""
    real = folder.resolve()
    if real in above:
        raise InputError(f"{folder} is a link back to a folder above it.\nRemove the link.")
    found = []
    for name, is_folder in _entries(folder):
        if not is_folder:
            found.append(folder / name)
        elif not _left_by_a_program(folder / name):
            found += find_files(folder / name, (*above, real))
    return found


def find_images(folder: Path) -> list[Path]:
    return list(filter(is_image, find_files(folder)))


def subfolders(folder: Path) -> list[str]:
    names = [name for name, is_folder in _entries(folder) if is_folder]
    return [name for name in names if not _left_by_a_program(folder / name)]


def _entries(folder: Path) -> list[tuple[str, bool]]:
    """Each name and whether it is a folder's, without what operating systems and tools leave."""
    try:
        with os.scandir(folder) as entries:  # it tells folders from files without asking for each
            return sorted(
                (entry.name, entry.is_dir())
                for entry in entries
                if not entry.name.startswith(".") and entry.name.lower() not in LITTER
            )
    except OSError as error:
        raise InputError(f"Cannot read the folder {folder}: {error.strerror}.") from error


def _is_run(folder: Path) -> bool:
    return sum(os.path.lexists(folder / name) for name in RUN_FILES) > 1


def _left_by_a_program(folder: Path, levels: int = 3) -> bool:
    """Whether it is a Python environment, holds what cnnlab wrote, or holds only such folders."""
    if _is_run(folder) or (folder.name == "figures" and _is_run(folder.parent)):
        return True
    entries = _entries(folder)
    files = [name for name, is_folder in entries if not is_folder]
    inside = [folder / name for name, is_folder in entries if is_folder]
    pictures = [name for name in files if is_image(folder / name)]
    if len(pictures) > sum(map(_is_run, inside)):  # a folder of runs may hold a plot of each
        # `cnnlab visualize` draws 00_input.png, a numbered sheet for each layer, and this one.
        return "gradcam.png" in pictures and all(map(DRAWN.fullmatch, pictures))
    if "pyvenv.cfg" in files:
        return True
    if "config.yaml" in files and not pictures and not any(map(_leads_to_images, inside)):
        return True  # a run that has only begun
    others = (one for one in inside if not _left_by_a_program(one, levels - 1))
    if levels and any(map(_is_run, inside)):
        return not any(map(_leads_to_images, others))
    return bool(inside and levels) and next(others, None) is None


def _leads_to_images(folder: Path) -> bool:
    return any(map(is_image, folder.rglob("*")))


def notes_on_others(files: Iterable[Path]) -> list[str]:
    """A line on those that are not taken for images, if any: they may be a camera's raw photos."""
    others = [file for file in files if not is_image(file)]
    if not others:
        return []
    kinds = Counter(file.suffix.lower() or "with none" for file in others).most_common()
    counts = first_of([f"{count:,} {suffix}" for suffix, count in kinds], 5)
    amount = "1 file" if len(others) == 1 else f"{len(others):,} files"
    return [f"ignored {amount} without an image suffix ({counts}), such as {others[0]}"]


def first_of(names: list[str], most: int) -> str:
    return ", ".join(names if len(names) <= most else [*names[:most], "…"])
