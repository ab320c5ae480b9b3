"""Where each part of a config came from, so that an error can point at it."""

from collections.abc import Iterator
from contextlib import contextmanager

from cnnlab.support.errors import InputError, Key, OptionError


class Places(dict[Key, str]):
    """A place such as "cnn4.yaml:12" for each key. The empty key stands for the whole config."""

    def replace(self, key: Key, place: str) -> None:
        """Records that `key`, with all that is under it, now comes from `place`."""
        for inner in [known for known in self if known[: len(key)] == key]:
            del self[inner]
        self[key] = place

    @contextmanager
    def blame(self) -> Iterator[None]:
        """Adds to any OptionError the place of its key, or of the nearest key above it."""
        try:
            yield
        except OptionError as error:
            key: Key = ()
            for part in error.key:  # a short form such as `residual: [...]` leaves a part out
                if (*key, part) in self:
                    key = (*key, part)
            raise InputError(f"{self[key]}: {error}") from error
