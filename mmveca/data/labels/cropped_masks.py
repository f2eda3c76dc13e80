"""Instance masks that store only the pixels inside each object's bounding box."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import mmcv
import numpy as np
from mmdet.structures.bbox import HorizontalBoxes
from mmdet.structures.mask import BitmapMasks

PADDING_INDEX = -1  # in `row_map` and `column_map`
FLIP_STEPS = dict(horizontal=(1, -1), vertical=(-1, 1), diagonal=(-1, -1))  # for rows and columns


class Crop(NamedTuple):
    """A bitmap, and its origin in the source image."""

    pixels: np.ndarray
    top: int
    left: int


class CroppedMasks(BitmapMasks):
    """A `BitmapMasks` whose resizing, flipping, cropping and padding touch no pixel.

    These operations only update `row_map` and `column_map`, which give the source image's index for
    each current row and column. Reading `masks` renders the full-size array, on which all other
    methods of `BitmapMasks` work.
    """

    crops: list[Crop]
    row_map: np.ndarray
    column_map: np.ndarray
    _rendered: np.ndarray | None = None

    @classmethod
    def from_crops(cls, crops: list[Crop], height: int, width: int) -> CroppedMasks:
        """Build the masks of a source image of `height` x `width`."""
        rows = np.arange(height, dtype=np.int32)
        return cls._from_index_maps(crops, rows, np.arange(width, dtype=np.int32))

    @classmethod
    def from_bitmaps(cls, masks: BitmapMasks) -> CroppedMasks:
        """Wrap any `BitmapMasks`, without copying."""
        if isinstance(masks, cls):
            return masks
        return cls.from_crops([Crop(mask, 0, 0) for mask in masks.masks], masks.height, masks.width)

    @classmethod
    def _from_index_maps(
        cls, crops: list[Crop], rows: np.ndarray, columns: np.ndarray
    ) -> CroppedMasks:
        masks = cls.__new__(cls)
        masks._set_state(crops, rows, columns)
        return masks

    def _set_state(self, crops: list[Crop], rows: np.ndarray, columns: np.ndarray) -> None:
        self.crops = crops
        self.row_map = rows
        self.column_map = columns
        self.height = len(rows)
        self.width = len(columns)

    @property
    def masks(self) -> np.ndarray:
        """Return the `[N, height, width]` array, rendering it on first use."""
        if self._rendered is not None:
            return self._rendered
        rendered = np.empty((len(self), self.height, self.width), np.uint8)
        for index in range(len(self)):
            rendered[index] = self.render_mask(index)
        self.masks = rendered
        return rendered

    @masks.setter
    def masks(self, masks: np.ndarray) -> None:
        """Make the crops views of `masks`, so that they follow a transform's in-place edits."""
        rows, columns = (np.arange(length, dtype=np.int32) for length in masks.shape[1:])
        self._set_state([Crop(mask, 0, 0) for mask in masks], rows, columns)
        self._rendered = masks

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_rendered": None}  # a copy's crops are not views of it

    def __len__(self) -> int:
        return len(self.crops)

    def __getitem__(self, index: Any) -> CroppedMasks:
        crop_indices = np.arange(len(self))[index].reshape(-1)
        crops = [self.crops[crop_index] for crop_index in crop_indices]
        return self._from_index_maps(crops, self.row_map, self.column_map)

    def _render_window(self, index: int) -> Crop:
        """Return the part of a mask that its crop covers, in the current coordinates."""
        pixels, top, left = self.crops[index]
        first_row, rows = _find_span(self.row_map - top, pixels.shape[0])
        first_column, columns = _find_span(self.column_map - left, pixels.shape[1])
        return Crop(pixels.take(columns, axis=1).take(rows, axis=0), first_row, first_column)

    def render_mask(self, index: int) -> np.ndarray:
        """Return one `[height, width]` mask."""
        pixels, top, left = self._render_window(index)
        mask = np.zeros((self.height, self.width), np.uint8)
        mask[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
        return mask

    @property
    def areas(self) -> np.ndarray:
        return np.array([self._render_window(index).pixels.sum() for index in range(len(self))])

    def get_bboxes(self, dst_type: Any = "hbox") -> Any:
        if dst_type not in ("hbox", HorizontalBoxes):
            return super().get_bboxes(dst_type)
        boxes = np.zeros((len(self), 4), np.float32)
        for index in range(len(self)):
            pixels, top, left = self._render_window(index)
            rows = top + np.flatnonzero(pixels.any(axis=1))
            columns = left + np.flatnonzero(pixels.any(axis=0))
            if len(rows):
                boxes[index] = columns[0], rows[0], columns[-1] + 1, rows[-1] + 1
        return HorizontalBoxes(boxes)

    def rescale(self, scale: Any, interpolation: str = "nearest") -> BitmapMasks:
        width, height = mmcv.rescale_size((self.width, self.height), scale)
        return self.resize((height, width), interpolation)

    def resize(self, out_shape: Sequence[int], interpolation: str = "nearest") -> BitmapMasks:
        if interpolation != "nearest":
            return super().resize(out_shape, interpolation)
        rows = mmcv.imresize(self.row_map[:, None], (1, out_shape[0]), interpolation="nearest")
        columns = mmcv.imresize(self.column_map[None], (out_shape[1], 1), interpolation="nearest")
        return self._from_index_maps(self.crops, rows.ravel(), columns.ravel())

    def flip(self, flip_direction: str = "horizontal") -> CroppedMasks:
        row_step, column_step = FLIP_STEPS[flip_direction]
        return self._from_index_maps(
            self.crops, self.row_map[::row_step], self.column_map[::column_step]
        )

    def pad(self, out_shape: Sequence[int], pad_val: int = 0) -> BitmapMasks:
        if pad_val != 0 or out_shape[0] < self.height or out_shape[1] < self.width:
            return super().pad(out_shape, pad_val)
        rows, columns = (np.full(length, PADDING_INDEX, np.int32) for length in out_shape)
        rows[: self.height] = self.row_map
        columns[: self.width] = self.column_map
        return self._from_index_maps(self.crops, rows, columns)

    def crop(self, bbox: np.ndarray) -> CroppedMasks:
        left, top, right, bottom = bbox.clip(0, [self.width, self.height] * 2)
        rows = self.row_map[top : max(bottom, top + 1)]
        return self._from_index_maps(self.crops, rows, self.column_map[left : max(right, left + 1)])

    @classmethod
    def cat(cls, masks: Sequence[BitmapMasks]) -> BitmapMasks:
        return BitmapMasks.cat(masks)


def _find_span(indices: np.ndarray, length: int) -> tuple[int, np.ndarray]:
    """Return the start and the values of the one run of `indices` that lies in `range(length)`."""
    is_inside = (indices >= 0) & (indices < length)
    return int(is_inside.argmax()), indices[is_inside]


def decode_crop(rle: dict[str, Any]) -> Crop:
    """Decode COCO's run-length encoding, compressed or not, inside its bounding box alone."""
    counts = rle["counts"]
    if isinstance(counts, str):
        counts = counts.encode()
    if not isinstance(counts, list):
        counts = _decompress_counts(counts)
    boundaries = np.cumsum(counts, dtype=np.int64)
    runs = boundaries[: len(boundaries) // 2 * 2].reshape(-1, 2)  # the foreground, column by column
    runs = runs[runs[:, 1] > runs[:, 0]]
    if len(runs) == 0:
        return Crop(np.zeros((0, 0), np.uint8), 0, 0)
    image_height = rle["size"][0]
    columns, rows = np.divmod(runs - [0, 1], image_height)  # each run's first and last pixel
    top = int(rows.min())
    height = int(rows.max()) + 1 - top
    if (columns[:, 0] != columns[:, 1]).any():  # a run continues in the next column
        top = 0
        height = image_height
    left = int(columns[0, 0])
    width = int(columns[-1, 1]) + 1 - left
    boundaries = ((columns - left) * height + rows - top + [0, 1]).ravel()
    lengths = np.diff(np.concatenate(([0], boundaries, [height * width])))
    pixels = (np.arange(len(lengths)) % 2).astype(np.uint8).repeat(lengths)
    return Crop(cv2.transpose(pixels.reshape(width, height)), top, left)


def _decompress_counts(text: bytes) -> np.ndarray:
    """Parse COCO's signed base-32 numbers, which from the fourth on are differences at lag 2."""
    codes = np.frombuffer(text, np.uint8).astype(np.int64) - 48
    ends = np.flatnonzero((codes & 32) == 0)
    starts = np.concatenate(([0], ends + 1))[:-1]
    digits = codes & 31
    digits[ends] -= (digits[ends] & 16) * 2  # the last digit carries the sign
    shifts = 5 * (np.arange(len(codes)) - starts.repeat(ends + 1 - starts))
    counts = np.add.reduceat(digits << shifts, starts)
    counts[1::2] = counts[1::2].cumsum()
    counts[2::2] = counts[2::2].cumsum()
    return counts
