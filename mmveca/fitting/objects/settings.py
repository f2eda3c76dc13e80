"""The rules that choose a detection plan from the objects, the device and the weights.

An object's size is the side of a square that has its box's area.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch

from mmveca.arithmetic import round_up
from mmveca.config_tree import Options
from mmveca.data.pixels.resampling import Resizing
from mmveca.data.sets.object_limits import compute_detection_limit
from mmveca.fitting.defaults import (
    SIZE_MULTIPLE,
    choose_batch_size,
    choose_frozen_detail,
    get_device_defaults,
)
from mmveca.fitting.objects.object_statistics import ObjectStatistics
from mmveca.fitting.plan import Choice, Plan

# In pixels after resizing.
MIN_SMALL_OBJECT_SIZE = 16  # Downscaling keeps the small objects at least this large.
MIN_MIXED_OBJECT_SIZE = 8  # The same limit, if the large objects would otherwise exceed a crop.
MIN_MEDIAN_OBJECT_SIZE = 12  # Below it, images are upscaled.
MIN_LONG_SIDE = 256
MAX_SINGLE_WINDOW_SIZE = 768
WINDOW_SIZE = 512
MIN_ANCHOR_SIZE = 6
MAX_ANCHOR_SIZE = 32  # of the finest level
MIN_OBJECTS_PER_CLASS = 10  # A rarer class does not limit the downscaling of all images.
LARGE_PERCENTILE = 95  # of the objects' longer sides
MAX_UPSCALING = 2.0
# An object with this fraction of its image's long side is the subject of a close-up.
MIN_SUBJECT_FRACTION = 0.2
# If the images' sizes vary by this standard deviation of the logarithm, they show whether the
# objects' sizes follow them.
MIN_LOG_SIZE_DEVIATION = 0.1
MIN_SIZE_CORRELATION = 0.5
# Beyond either, the objects have an orientation: the mean logarithm of a class's aspect ratio, and
# the distance of a class's mean position from the middle row, as a fraction of the height.
MAX_ISOTROPIC_LOG_RATIO = 0.1
MAX_ISOTROPIC_OFFSET = 0.05
MIN_LEVELS = 3
MAX_LEVELS = 6
MIN_OBJECT_LIMIT = 300
OBJECT_HEADROOM = 2  # times the largest count in a window, for more crowded images
PROPOSALS_PER_OBJECT = 2
NMS_IOU_RANGE = (0.3, 0.6)
OVERLAP_RANGE = (1 / 8, 1 / 2)


class DetectorDefaults(NamedTuple):
    """The defaults of a detector for one kind of device.

    Attributes:
        object_size: Images are downscaled until the median object has this size in pixels.
        batch: The batch size for the smallest crops.
        regions: The number of regions in a batch that the box head trains on.
    """

    object_size: int
    max_crop: int
    width: int
    batch: int
    regions: int
    learning_rate: float


CPU_DEFAULTS = DetectorDefaults(
    object_size=48, max_crop=320, width=64, batch=4, regions=192, learning_rate=2e-3
)
GPU_DEFAULTS = DetectorDefaults(
    object_size=128, max_crop=640, width=256, batch=16, regions=2048, learning_rate=1e-3
)


def get_detector_defaults(device: torch.device) -> DetectorDefaults:
    return CPU_DEFAULTS if device.type == "cpu" else GPU_DEFAULTS


def choose_hyperparameters(
    statistics: ObjectStatistics, device: torch.device, band_count: int, is_georeferenced: bool
) -> Plan:
    """Return the plan keys that follow from the dataset and the device."""
    defaults = get_device_defaults(device)
    detector_defaults = get_detector_defaults(device)
    is_relative = not is_georeferenced and _has_relative_sizes(statistics)
    plan = _choose_resizing(statistics, detector_defaults, is_relative)
    resizing = Resizing(plan["scale"].value, plan["long_side"].value)
    image_zooms = np.array([resizing.compute_zoom(size) for size in statistics.image_sizes])
    zooms = image_zooms[statistics.image_indices]
    image_sizes = statistics.image_sizes * image_zooms[:, None]
    large_extent = np.percentile(zooms * statistics.extents.max(axis=1), LARGE_PERCENTILE)

    plan |= _choose_windows(image_sizes, large_extent)
    plan["crop"] = _choose_crop(
        image_sizes, large_extent, defaults.crop, detector_defaults.max_crop
    )
    max_batch_size = choose_batch_size(detector_defaults.batch, device)
    batch_size = round(max_batch_size * (defaults.crop / plan["crop"].value) ** 2)
    batch_size = min(max(batch_size, 2), max_batch_size)
    is_upright = not is_georeferenced and (is_relative or _has_orientation(statistics))
    plan |= _choose_anchors(zooms * statistics.sizes, statistics.aspect_ratios, is_upright)
    plan |= _choose_limits(statistics, np.divide(plan["window"].value, zooms[:, None]))
    return plan | dict(
        upright=Choice(is_upright, "True if the objects' shapes or positions have an orientation"),
        around_classes=Choice(0.5, "the fraction of crops that are drawn around an object"),
        images=Choice(None, "None trains on all images"),
        batch=Choice(batch_size, "the crops per device"),
        regions=Choice(detector_defaults.regions // batch_size, "the box head's samples per crop"),
        frozen_detail=choose_frozen_detail(band_count, defaults),
        width=Choice(detector_defaults.width, "the heads' channels. Fewer allow more steps"),
        workers=Choice(defaults.workers, f"the data loader's processes for a {defaults.name}"),
        cores=Choice(defaults.cores, "the core counts to train with"),
        rate=Choice(detector_defaults.learning_rate, "the heads'. The detail path uses half of it"),
        validations=Choice(defaults.validations, "the last one scores the final model"),
    )


def _has_relative_sizes(statistics: ObjectStatistics) -> bool:
    """Return whether the objects' sizes follow their images' sizes, as in close-up photographs."""
    long_sides = statistics.image_long_sides
    if np.median(statistics.sizes / long_sides) >= MIN_SUBJECT_FRACTION:
        return True
    log_sides = np.log(long_sides)
    log_sizes = np.log(statistics.sizes)
    if log_sides.std() < MIN_LOG_SIZE_DEVIATION or not log_sizes.std():
        return False
    is_correlated = np.corrcoef(log_sides, log_sizes)[0, 1] >= MIN_SIZE_CORRELATION
    return bool(is_correlated and (log_sizes - log_sides).std() < log_sizes.std())


def _choose_resizing(
    statistics: ObjectStatistics, defaults: DetectorDefaults, is_relative: bool
) -> Plan:
    """Return the plan keys `scale` and `long_side`."""
    long_side = np.median(statistics.image_sizes.max(axis=1))
    zooms = long_side / statistics.image_long_sides if is_relative else 1
    sizes = zooms * statistics.sizes
    large_extent = np.percentile(zooms * statistics.extents.max(axis=1), LARGE_PERCENTILE)
    median_size = np.median(sizes)
    small_size = np.percentile(sizes, 10)
    for label in np.flatnonzero(np.bincount(statistics.labels) >= MIN_OBJECTS_PER_CLASS):
        small_size = min(small_size, np.median(sizes[statistics.labels == label]))
    scale = max(defaults.object_size / median_size, MIN_SMALL_OBJECT_SIZE / small_size)
    scale = min(scale, max(defaults.max_crop / large_extent, MIN_MIXED_OBJECT_SIZE / small_size))
    scale = max(scale, MIN_LONG_SIDE / long_side)
    scale = MAX_UPSCALING if median_size < MIN_MEDIAN_OBJECT_SIZE else min(scale, 1.0)
    reason = f"the median object has {median_size:.0f} px, and the small ones {small_size:.0f} px"
    if is_relative:
        return dict(
            scale=Choice(1.0, "a further factor, after `long_side`"),
            long_side=Choice(round_up(round(scale * long_side), SIZE_MULTIPLE), reason),
        )
    return dict(
        scale=Choice(float(f"{scale:.2g}"), reason),
        long_side=Choice(None, "a number resizes each image to that long side"),
    )


def _choose_windows(image_sizes: np.ndarray, large_extent: float) -> Plan:
    """Return the plan keys `window` and `overlap`, for these resized images."""
    side = np.percentile(image_sizes.max(axis=1), 95)
    if side > MAX_SINGLE_WINDOW_SIZE:
        side = min(max(WINDOW_SIZE, 2 * large_extent), side)
    side = round_up(side, SIZE_MULTIPLE)
    overlap = round(float(np.clip(large_extent / side, *OVERLAP_RANGE)), 2)
    return dict(
        window=Choice([side, side], "a larger image is predicted by slices of this size"),
        overlap=Choice(overlap, f"of adjacent slices, for objects of up to {large_extent:.0f} px"),
    )


def _choose_crop(
    image_sizes: np.ndarray, large_extent: float, min_crop: int, max_crop: int
) -> Choice:
    crop = min(max(2 * large_extent, min_crop), max_crop, np.median(image_sizes.max(axis=1)))
    reason = f"in pixels after resizing, for objects of up to {large_extent:.0f} px"
    return Choice(round_up(max(crop, 2 * SIZE_MULTIPLE), SIZE_MULTIPLE), reason)


def _has_orientation(statistics: ObjectStatistics) -> bool:
    """Return whether rotation would change the objects' shapes or their positions."""
    counts = np.bincount(statistics.labels)

    def compute_bias(values: np.ndarray) -> float:
        """Average each class's absolute mean of `values`, minus what chance would give."""
        class_sums = np.bincount(statistics.labels, values)
        return (np.abs(class_sums) - values.std() * np.sqrt(counts)).sum() / counts.sum()

    shape_bias = compute_bias(np.log(statistics.aspect_ratios))
    position_bias = compute_bias(statistics.relative_centers[:, 0] - 0.5)
    return bool(shape_bias > MAX_ISOTROPIC_LOG_RATIO or position_bias > MAX_ISOTROPIC_OFFSET)


def _choose_anchors(sizes: np.ndarray, aspect_ratios: np.ndarray, is_upright: bool) -> Plan:
    """Return the plan keys `anchor_sizes` and `anchor_ratios`, for objects of these `sizes`."""
    small_size, large_size = np.percentile(sizes, (5, 99))
    first_size = round(np.clip(small_size, MIN_ANCHOR_SIZE, MAX_ANCHOR_SIZE))
    level_count = np.clip(round(math.log2(large_size / first_size)) + 1, MIN_LEVELS, MAX_LEVELS)
    if not is_upright:
        aspect_ratios = np.concatenate((aspect_ratios, 1 / aspect_ratios))
    ratios = [float(f"{ratio:.2g}") for ratio in np.percentile(aspect_ratios, (10, 50, 90))]
    return dict(
        anchor_sizes=Choice(
            [first_size * 2**level for level in range(level_count)],
            f"one for each level, for objects of {small_size:.0f} to {large_size:.0f} px",
        ),
        anchor_ratios=Choice(ratios, "height over width, at the 10th, 50th and 90th percentile"),
    )


def _choose_limits(statistics: ObjectStatistics, window_sizes: np.ndarray) -> Plan:
    """Return the plan keys that bound a window's detections. `window_sizes` is `[N, 2]`."""
    max_count = int(statistics.count_objects_by_window(window_sizes).max())
    limit = compute_detection_limit(max_count, OBJECT_HEADROOM, MIN_OBJECT_LIMIT)
    neighbor_iou = np.percentile(statistics.compute_neighbor_ious(), 99)
    return dict(
        max_objects=Choice(limit, f"in one slice. The training images have up to {max_count}"),
        proposals=Choice(PROPOSALS_PER_OBJECT * limit, "in one slice"),
        nms_iou=Choice(
            round(float(np.clip(neighbor_iou, *NMS_IOU_RANGE)), 2),
            f"99% of the boxes have an IoU of at most {neighbor_iou:.2f} with any other",
        ),
    )


def choose_layers(layer_count: int, is_upright: bool) -> Choice:
    """Return the backbone's output layers. Its middle ones represent textures best."""
    if is_upright:
        depths = (6 / 12, 9 / 12, 12 / 12)
        reason = "the last layers represent everyday objects best"
    else:
        depths = (4 / 12, 6 / 12, 8 / 12)
        reason = "the middle layers suit aerial images and micrographs, and take less time"
    layers = {math.ceil(depth * layer_count) - 1 for depth in depths}
    return Choice(tuple(sorted(layers)), reason)


def inherit_model_settings(model_config: Options) -> Plan:
    """Return the plan keys that give the architecture of a whole detector of `fit`."""
    anchors = model_config["rpn_head"]["anchor_generator"]
    reason = "as in the pretrained model"
    return dict(
        layers=Choice(tuple(model_config["backbone"]["out_indices"]), reason),
        width=Choice(model_config["neck"]["out_channels"], reason),
        anchor_sizes=Choice(list(anchors["base_sizes"]), reason),
        anchor_ratios=Choice(list(anchors["ratios"]), reason),
    )
