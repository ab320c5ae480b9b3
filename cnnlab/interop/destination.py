"""The file that `import` or `export` is told to write."""

from pathlib import Path

from cnnlab.support.errors import InputError, worded


def choose(output: str | None, suffix: str) -> Path:
    if output is None:
        raise InputError(f"--output is missing. Try --output model{suffix}.")
    path = Path(output)
    if path.suffix.lower() != suffix or path.is_dir():
        raise InputError(
            f"{path}: {worded('--output', 'path')} must name a file that ends in {suffix}."
        )
    if not path.parent.is_dir():
        raise InputError(f"{path}: there is no folder {path.parent}. Make it first.")
    return path


def protect(output: Path, *inputs: Path) -> None:
    """Refuses to write over an input, under whatever name or link it is reached."""
    if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
        raise InputError(f"{output}: is an input of this command. Choose another --output.")
