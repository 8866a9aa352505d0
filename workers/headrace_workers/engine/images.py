"""What a step with images has besides tokens. No graph holds such a step."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from headrace_workers.engine.interface import Limits
from headrace_workers.engine.plan import Chunk
from headrace_workers.images.interface import PlacedImage
from headrace_workers.lru import SizedLru
from headrace_workers.model.interface import ImageRows, StepInputs, VisionTower

KEPT_IMAGES = 2  # the device keeps the embeddings of so many of the largest, for reuse


class _Piece:
    """The cells of one image that one chunk computes."""

    def __init__(self, image: PlacedImage, chunk: Chunk, first_row: int) -> None:
        self.image, self.cells = image, image.cells_within(chunk.start, chunk.end)
        self.slot, self.is_last = chunk.slot, image.end <= chunk.end
        self.positions = np.array(image.positions[self.cells], dtype=np.int64)
        self.rows = self.positions + first_row - chunk.start
        self.later_rows = slice(first_row + image.end - chunk.start, first_row + chunk.rows)


class ImageStaging:
    def __init__(self, tower: VisionTower, limits: Limits, device: torch.device) -> None:
        self._tower, self._limits, self._device = tower, limits, device
        self._embeddings = SizedLru[torch.Tensor](KEPT_IMAGES * tower.max_tokens, len)
        # By slot, the digest and embeddings of an image that its next chunk goes on with. Any
        # number of sequences may be within an image at once, so these wait in the host's memory.
        self._unfinished: dict[int, tuple[bytes, torch.Tensor]] = {}

    def added_to(self, inputs: StepInputs, chunks: Sequence[Chunk]) -> StepInputs:
        """`chunks` are in the order of their rows. A tower waits for the device, so this may."""
        pieces, batches, rows = list(_pieces(chunks)), inputs.batches, len(inputs.token_ids)
        if self._limits.has_image_axes:
            staged = batches[0].rotary_positions
            assert staged is not None
            axes = staged + self._upload(_axis_moves(pieces, rows))
            batches = [replace(batch, rotary_positions=axes) for batch in batches]
        if self._limits.whole_image_tokens:
            lookahead = self._upload(_lookahead(pieces, rows))
            batches = [replace(batch, lookahead=lookahead) for batch in batches]
        image_rows = self._upload(np.concatenate([piece.rows for piece in pieces]))
        embeddings = torch.cat([self._embedded(piece) for piece in pieces])
        return replace(inputs, batches=batches, images=ImageRows(image_rows, embeddings))

    def _embedded(self, piece: _Piece) -> torch.Tensor:
        pixels = piece.image.pixels
        digest, whole = self._unfinished.pop(piece.slot, (None, None))
        if whole is None or digest != pixels.digest:
            whole = self._embeddings.get(pixels.digest, partial(self._tower.embed, pixels))
        if not piece.is_last:
            self._unfinished[piece.slot] = pixels.digest, whole.cpu()
        return whole[piece.cells].to(self._device)

    def _upload(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values).to(self._device)


def _pieces(chunks: Sequence[Chunk]) -> Iterator[_Piece]:
    first_row = 0
    for chunk in chunks:
        yield from (_Piece(image, chunk, first_row) for image in chunk.images)
        first_row += chunk.rows


def _axis_moves(pieces: Sequence[_Piece], rows: int) -> np.ndarray:
    """[3, rows], to add to positions. An image at s has (s, s + row, s + column) for each cell."""
    moves = np.zeros((3, rows), dtype=np.int32)
    for piece in pieces:
        cells = np.arange(piece.cells.start, piece.cells.stop)
        moves[:, piece.rows] -= cells
        moves[1:, piece.rows] += np.divmod(cells, piece.image.pixels.columns)
        moves[:, piece.later_rows] += piece.image.axes_offset
    return moves


def _lookahead(pieces: Sequence[_Piece], rows: int) -> np.ndarray:
    lookahead = np.zeros(rows, dtype=np.int32)
    for piece in pieces:
        lookahead[piece.rows] = piece.image.end - 1 - piece.positions
    return lookahead
