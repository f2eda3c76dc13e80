"""Statistics of a detection dataset's boxes, from which `fit` chooses its settings."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torchvision.ops import box_iou

from mmveca.arithmetic import subsample_evenly
from mmveca.data.labels.cells import compute_box_cells
from mmveca.data.labels.coco import CocoContent, get_category_ids
from mmveca.fitting.holdout import GRID_SIZE

MAX_COMPARED_OBJECTS = 2000  # Their neighbors are measured, so that the time stays linear.
COMPARISON_CHUNK_SIZE = 128


@dataclass
class ObjectStatistics:
    """The `N` objects of a training set that are not ignored, ordered by image.

    Attributes:
        image_sizes: `[images, 2]` heights and widths.
        image_indices: `[N]` indices into `image_sizes`.
        boxes: `[N, 4]` as x1, y1, x2, y2.
        labels: `[N]` class indices.
    """

    image_sizes: np.ndarray
    image_indices: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray
    class_count: int

    @classmethod
    def from_coco(cls, content: CocoContent, class_names: Sequence[str]) -> ObjectStatistics:
        category_ids = get_category_ids(content, class_names, "", allow_missing=True)
        labels_by_id = {category_id: label for label, category_id in enumerate(category_ids)}
        indices_by_id = {image["id"]: index for index, image in enumerate(content["images"])}
        rows = []
        for annotation in content["annotations"]:
            left, top, width, height = annotation["bbox"]
            label = labels_by_id.get(annotation["category_id"])
            if label is not None and not annotation["iscrowd"] and min(width, height) >= 1:
                image_index = indices_by_id[annotation["image_id"]]
                rows.append((image_index, label, left, top, left + width, top + height))
        table = np.reshape(sorted(rows), (-1, 6))
        return cls(
            image_sizes=np.array(
                [(image["height"], image["width"]) for image in content["images"]]
            ),
            image_indices=table[:, 0].astype(int),
            boxes=table[:, 2:].astype(float),
            labels=table[:, 1].astype(int),
            class_count=len(class_names),
        )

    @property
    def extents(self) -> np.ndarray:
        """`[N, 2]` widths and heights."""
        return self.boxes[:, 2:] - self.boxes[:, :2]

    @property
    def sizes(self) -> np.ndarray:
        """`[N]`: the side of a square that has each box's area."""
        return np.sqrt(self.extents.prod(axis=1))

    @property
    def aspect_ratios(self) -> np.ndarray:
        """`[N]` heights over widths."""
        return self.extents[:, 1] / self.extents[:, 0]

    @property
    def image_long_sides(self) -> np.ndarray:
        """`[N]`: the long side of each object's image."""
        return self.image_sizes.max(axis=1)[self.image_indices]

    @property
    def centers(self) -> np.ndarray:
        """`[N, 2]` y and x, in pixels."""
        return (self.boxes[:, 1::-1] + self.boxes[:, :1:-1]) / 2

    @property
    def relative_centers(self) -> np.ndarray:
        """`[N, 2]` y and x, as fractions of the image's height and width."""
        return self.centers / self.image_sizes[self.image_indices]

    def count_objects_by_cell(self) -> np.ndarray:
        """Return `[GRID_SIZE, GRID_SIZE, classes]` counts, by position in the image."""
        cells = compute_box_cells(self.boxes, self.image_sizes[self.image_indices], GRID_SIZE)
        counts = np.zeros((GRID_SIZE**2, self.class_count), np.int64)
        np.add.at(counts, (cells, self.labels), 1)
        return counts.reshape(GRID_SIZE, GRID_SIZE, self.class_count)

    def count_objects_by_window(self, window_sizes: np.ndarray) -> np.ndarray:
        """Return the object count of each window that has any. `window_sizes` is `[N, 2]`."""
        keys = np.column_stack((self.image_indices, self.centers // window_sizes))
        return np.unique(keys, axis=0, return_counts=True)[1]

    def compute_neighbor_ious(self) -> np.ndarray:
        """Return, for a sample of the boxes, the highest IoU with another box of the same class."""
        ious = []
        for rows, others in self._iter_comparisons():
            iou = box_iou(torch.from_numpy(self.boxes[rows]), torch.from_numpy(self.boxes[others]))
            is_rival = (self.labels[rows, None] == self.labels[others]) & (rows[:, None] != others)
            ious.append((iou.numpy() * is_rival).max(axis=1))
        return np.concatenate(ious)

    def _iter_comparisons(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield chunks of sampled objects' indices, with those of all objects in their image."""
        sampled = np.array(subsample_evenly(range(len(self.labels)), MAX_COMPARED_OBJECTS))
        for image_index in np.unique(self.image_indices[sampled]):
            others = np.flatnonzero(self.image_indices == image_index)
            rows = np.intersect1d(sampled, others)
            for start in range(0, len(rows), COMPARISON_CHUNK_SIZE):
                yield rows[start : start + COMPARISON_CHUNK_SIZE], others
