"""Two ways to take every tile of a map through one of Winograd's transforms (winograd.py)."""

import math

import numpy as np

from cnnlab.backends.geometry import Geometry
from cnnlab.backends.numpy import scratch
from cnnlab.backends.numpy.threads import each_chunk, per_chunk
from cnnlab.backends.numpy.windows import copy_runs, padded, windows

PIECE_TILES = (4, 3, 5, 2, 7, 1)  # the first that divides an axis's tiles
BLOCK_COLUMNS = 1024  # keeps a product below im2col's SMALL_PRODUCT


class Axis:
    """A transform of every tile along one axis of a map, as a few matrix products.

    Each piece is one matrix for a few neighbouring tiles, with the transform at each tile's
    place and no columns for the padding. Its zeros cost arithmetic, but the map is read where it
    lies: nothing is padded, cut into tiles or cropped.
    """

    def __init__(self, transform: np.ndarray, step: int, tiles: int, cells: int, padding: int):
        self.points, size = transform.shape
        self.tiles = tiles
        self.per_piece = next(count for count in PIECE_TILES if tiles % count == 0)
        matrix = np.zeros((self.points, self.per_piece, (self.per_piece - 1) * step + size))
        for tile in range(self.per_piece):
            matrix[:, tile, tile * step : tile * step + size] = transform
        matrix = matrix.reshape(self.points * self.per_piece, -1).astype(transform.dtype)
        self.pieces: list[tuple[slice, np.ndarray, np.ndarray]] = []
        for first in range(-padding, tiles * step - padding, self.per_piece * step):
            start, stop = max(first, 0), min(first + matrix.shape[1], cells)
            piece = matrix[:, start - first : stop - first]
            self.pieces.append((slice(start, stop), piece.copy(), piece.T.copy()))

    def to_points(self, line: np.ndarray, out: np.ndarray) -> None:
        """(…, cells, L) → (pieces, …, points · tiles in a piece, L)"""
        for (cells, matrix, _), values in zip(self.pieces, out, strict=True):
            np.matmul(matrix, line[..., cells, :], out=values)

    def from_points(self, points: np.ndarray, line: np.ndarray) -> None:
        """The transpose of `to_points`. Where two pieces share cells, their values add up."""
        done = 0
        for (cells, _, transposed), values in zip(self.pieces, points, strict=True):
            shared = line[..., cells.start : done, :]
            earlier = shared.copy() if shared.size else None
            np.matmul(transposed, values, out=line[..., cells, :])
            if earlier is not None:
                shared += earlier
            done = cells.stop


class Transform:
    """The same transform down the rows and across the columns of maps (N, H, W, C)."""

    def __init__(self, down: Axis, across: Axis) -> None:
        self.down, self.across = down, across
        self.tiles = down.tiles * across.tiles

    def to_points(self, maps: np.ndarray) -> np.ndarray:
        """(points, tiles · N, C)"""
        count, height, _, channels = maps.shape
        values = scratch.empty((self.down.points**2, self.tiles * count, channels), maps.dtype)
        by_piece = self._by_piece(values)

        def work(images: slice) -> None:
            some = maps[images]
            halfway, as_rows = self._halfway(some)
            self.down.to_points(some.reshape(len(some), height, -1), as_rows)
            self.across.to_points(halfway, by_piece[:, :, images])

        each_chunk(work, count, per_chunk(values.size // count // 2))
        return values

    def from_points(self, values: np.ndarray, maps: np.ndarray) -> None:
        """The transpose of `to_points`."""
        count, height, _, _ = maps.shape
        by_piece = self._by_piece(values)

        def work(images: slice) -> None:
            some = maps[images]
            halfway, as_rows = self._halfway(some)
            self.across.from_points(by_piece[:, :, images], halfway)
            self.down.from_points(as_rows, some.reshape(len(some), height, -1))

        each_chunk(work, count, per_chunk(values.size // count // 2))

    def _halfway(self, maps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Room for maps transformed down only, and its view as rows of W·C values.

        Its axes: piece down, image, point down, tile in that piece, W, C.
        """
        count, _, width, channels = maps.shape
        down, pieces = self.down, len(self.down.pieces)
        room = scratch.empty(
            (pieces, count, down.points, down.per_piece, width, channels), maps.dtype
        )
        return room, room.reshape(pieces, count, -1, width * channels)

    def _by_piece(self, values: np.ndarray) -> np.ndarray:
        """A view with the axes: piece across; those of `_halfway` up to W; a piece's rows; C."""
        down, across = self.down, self.across
        rows, pieces = across.points * across.per_piece, (len(across.pieces), len(down.pieces))
        view = values.reshape(down.points, rows, *pieces, down.per_piece, -1, values.shape[2])
        return view.transpose(2, 3, 5, 0, 4, 1, 6)


class Gathered:
    """Copies the tiles out, and transforms both axes in one long product.

    With few channels, `Transform`'s products are so small that BLAS spends its time starting them.
    """

    def __init__(self, transform: np.ndarray, tiles: Geometry) -> None:
        self.matrix, self.geometry = np.kron(transform, transform), tiles
        self.tiles = math.prod(tiles.output)

    def to_points(self, maps: np.ndarray) -> np.ndarray:
        """(points, N · tiles, C)"""
        points, cells = self.matrix.shape
        tiles = self._by_cell(padded(maps, self.geometry))
        copy_runs(copied := scratch.empty_like(tiles), tiles)
        values = scratch.empty((points, len(maps) * self.tiles, maps.shape[3]), maps.dtype)
        np.matmul(self.matrix, in_blocks(copied, cells), out=in_blocks(values, points))
        return values

    def from_points(self, values: np.ndarray, maps: np.ndarray) -> None:
        """The transpose of `to_points`, for tiles that cover the maps exactly once."""
        (points, cells), tiles = self.matrix.shape, self._by_cell(maps)
        found = scratch.empty_like(tiles)
        np.matmul(self.matrix.T, in_blocks(values, points), out=in_blocks(found, cells))
        copy_runs(tiles, found)

    def _by_cell(self, maps: np.ndarray) -> np.ndarray:
        return windows(maps, self.geometry).transpose(3, 4, 0, 1, 2, 5)


def in_blocks(values: np.ndarray, rows: int) -> np.ndarray:
    """A view (blocks, rows, columns) of `values` as a matrix of so many rows."""
    columns = math.gcd(values.size // rows, BLOCK_COLUMNS)
    return values.reshape(rows, -1, columns).swapaxes(0, 1)
