import pytest
from PIL import Image


@pytest.fixture
def photos(tmp_path):
    """Write files, each of its own size, and of a grey that counts the files written before it."""
    written = []

    def write(*names):
        for name in names:
            path = tmp_path / "photos" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.new("L", (15 + len(written), 19), len(written)).save(path, "PNG")
            written.append(name)
        return tmp_path / "photos"

    return write
