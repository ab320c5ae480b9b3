"""Finds the shipped configs and kernels."""

from pathlib import Path


def folder(name: str) -> Path:
    """`configs` or `kernels`: inside the package once installed, beside it in a clone."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def shipped_configs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(folder("configs").glob("*.yaml"))}
