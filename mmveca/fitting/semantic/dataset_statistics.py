"""Statistics of a segmentation dataset's labels, from which `fit` chooses its settings."""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np

from mmveca.arithmetic import subsample_evenly
from mmveca.data.labels.cells import compute_cell_indices
from mmveca.data.sets.raster import RasterSegDataset
from mmveca.fitting.defaults import MAX_SAMPLED_IMAGES
from mmveca.fitting.holdout import GRID_SIZE

MIN_IMAGES_FOR_ASYMMETRY = 8
LABEL_COUNT = 256  # Labels are bytes, including the ignore index.
CANDIDATE_SCALES = (0.25, 0.5)  # The factors by which the model may downscale images.
MIN_SCALED_THICKNESS = 3  # In pixels after downscaling. A thinner structure would be blurred.


@dataclass
class DatasetStatistics:
    """Pixel counts, summed over a sample of the images.

    Attributes:
        image_sizes: `[images, 2]` heights and widths.
        cell_class_counts: `[GRID_SIZE, GRID_SIZE, classes]` pixel counts, by position in the image.
        boundary_lengths: `[classes]` counts of the pixel edges that border another class.
        thin_pixel_counts: `[CANDIDATE_SCALES, classes]` counts of the pixels in structures that
            the scale makes thinner than `MIN_SCALED_THICKNESS`.
        band_count: The number of bands that the model reads.
    """

    image_sizes: np.ndarray
    cell_class_counts: np.ndarray
    boundary_lengths: np.ndarray
    thin_pixel_counts: np.ndarray
    band_count: int

    @property
    def class_areas(self) -> np.ndarray:
        """`[classes]` pixel counts."""
        return self.cell_class_counts.sum(axis=(0, 1))

    @property
    def rarest_class_fraction(self) -> float:
        """The smallest fraction of the labelled pixels that a class has, unless it is absent."""
        areas = self.class_areas
        return float(areas[areas > 0].min() / areas.sum())

    @property
    def max_thin_fractions(self) -> np.ndarray:
        """`[CANDIDATE_SCALES]`: the largest fraction of thin pixels that any class has."""
        return (self.thin_pixel_counts / self.class_areas.clip(1)).max(axis=1)

    @property
    def min_thickness(self) -> float:
        """The thickness of the thinnest class in pixels, as twice its area over its boundary."""
        areas = self.class_areas
        thicknesses = 2 * areas / self.boundary_lengths.clip(1)
        return float(thicknesses[areas > 0].min())

    @property
    def vertical_asymmetry(self) -> float:
        """The total variation distance between the classes of the upper and lower image halves."""
        if len(self.image_sizes) < MIN_IMAGES_FOR_ASYMMETRY:
            return 0.0
        class_count = self.cell_class_counts.shape[2]
        counts_by_half = self.cell_class_counts.reshape(2, -1, class_count).sum(axis=1)
        upper, lower = counts_by_half / counts_by_half.sum(axis=1, keepdims=True).clip(1)
        return float(np.abs(upper - lower).sum() / 2)


def compute_statistics(dataset: RasterSegDataset) -> DatasetStatistics:
    """Read the labels of up to `MAX_SAMPLED_IMAGES` evenly spaced images, one window at a time."""
    image_sizes = []
    cell_counts = np.zeros((GRID_SIZE, GRID_SIZE, LABEL_COUNT), np.int64)
    boundary_lengths = np.zeros(LABEL_COUNT, np.int64)
    thin_counts = np.zeros((len(CANDIDATE_SCALES), LABEL_COUNT), np.int64)
    for index in subsample_evenly(range(len(dataset)), MAX_SAMPLED_IMAGES):
        with dataset.open_sample(index) as (image_reader, label_reader):
            image_size = (image_reader.raster.height, image_reader.raster.width)
            image_sizes.append(image_size)
            for window in label_reader.sample_windows(image_reader.raster):
                labels = label_reader.read(window)
                cell_indices = compute_cell_indices(window, image_size, GRID_SIZE)
                cell_counts += _count_labels_by_cell(labels, cell_indices)
                boundary_lengths += _count_boundary_edges(labels)
                for scale_index, scale in enumerate(CANDIDATE_SCALES):
                    thickness = round(MIN_SCALED_THICKNESS / scale)
                    thin_counts[scale_index] += _count_thin_pixels(labels, thickness)

    class_count = len(dataset.metainfo["classes"])
    return DatasetStatistics(
        image_sizes=np.array(image_sizes),
        cell_class_counts=cell_counts[..., :class_count],
        boundary_lengths=boundary_lengths[:class_count],
        thin_pixel_counts=thin_counts[:, :class_count],
        band_count=len(dataset.stats.bands),
    )


def _count_labels_by_cell(labels: np.ndarray, cell_indices: np.ndarray) -> np.ndarray:
    """Return `[GRID_SIZE, GRID_SIZE, LABEL_COUNT]` pixel counts."""
    bins = cell_indices * LABEL_COUNT + labels
    counts = np.bincount(bins.ravel(), minlength=GRID_SIZE**2 * LABEL_COUNT)
    return counts.reshape(GRID_SIZE, GRID_SIZE, LABEL_COUNT)


def _count_boundary_edges(labels: np.ndarray) -> np.ndarray:
    """Return, for each label, the number of pixel edges that border another label."""
    counts = np.zeros(LABEL_COUNT, np.int64)
    for first, second in ((labels[1:], labels[:-1]), (labels[:, 1:], labels[:, :-1])):
        is_boundary = first != second
        counts += np.bincount(first[is_boundary], minlength=LABEL_COUNT)
        counts += np.bincount(second[is_boundary], minlength=LABEL_COUNT)
    return counts


def _count_thin_pixels(labels: np.ndarray, thickness: int) -> np.ndarray:
    """Return, for each label, the pixels that an opening with a disc of `thickness` removes."""
    diameter = thickness // 2 * 2 + 1  # It must be odd.
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (diameter, diameter))
    is_interior = cv2.erode(labels, disc) == cv2.dilate(labels, disc)
    is_thin = cv2.dilate(is_interior.astype(np.uint8), disc) == 0
    return np.bincount(labels[is_thin], minlength=LABEL_COUNT)
