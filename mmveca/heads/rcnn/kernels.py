"""Triton kernels and their launchers.

Each launcher computes what the function of the same name in `boxes.py`, `pooling.py` or `masks.py`
defines in torch. Sizes that vary between batches are not specialised, so each kernel is built once.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

ASSIGN_BLOCK = 512
MAX_BIN_BLOCK = 64
MAX_CHANNEL_BLOCK = 128
PIXEL_BLOCK = 32
MIN_DOT_SIZE = 16  # of each dimension of `tl.dot`
PASTE_BLOCK = 1024


@triton.jit
def _load_box(pointer: tensor, mask: tensor) -> tuple[tensor, tensor, tensor, tensor]:
    x1 = tl.load(pointer, mask, 0.0)
    y1 = tl.load(pointer + 1, mask, 0.0)
    x2 = tl.load(pointer + 2, mask, 0.0)
    y2 = tl.load(pointer + 3, mask, 0.0)
    return x1, y1, x2, y2


@triton.jit
def _compute_overlap(
    pointer: tensor, x1: tensor, y1: tensor, x2: tensor, y2: tensor
) -> tuple[tensor, tensor]:
    """Return the intersection and the union of the box at `pointer` with a block of boxes."""
    left, top, right, bottom = _load_box(pointer, True)
    width = tl.maximum(tl.minimum(x2, right) - tl.maximum(x1, left), 0.0)
    height = tl.maximum(tl.minimum(y2, bottom) - tl.maximum(y1, top), 0.0)
    intersection = width * height
    return intersection, (right - left) * (bottom - top) + (x2 - x1) * (y2 - y1) - intersection


@triton.jit(do_not_specialize=["box_count", "box_stride", "max_gt_count"])
def assign_kernel(
    boxes: tensor,
    is_valid: tensor,
    gt_boxes: tensor,
    gt_counts: tensor,
    gt_max_ious: tensor,
    assigned: tensor,
    box_count: tensor,
    box_stride: tensor,
    max_gt_count: tensor,
    positive_iou: tensor,
    negative_iou: tensor,
    min_positive_iou: tensor,
    is_first_pass: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Fill `gt_max_ious` in the first pass, and `assigned` in the second."""
    image = tl.program_id(1).to(tl.int64)
    indices = tl.program_id(0) * block + tl.arange(0, block)
    in_range = indices < box_count
    is_box = tl.load(is_valid + image * box_count + indices, in_range, 0) != 0
    x1, y1, x2, y2 = _load_box(boxes + image * box_stride + 4 * indices, in_range)
    max_iou = tl.zeros((block,), tl.float32)
    best_match = tl.zeros((block,), tl.int32)
    forced_match = tl.zeros((block,), tl.int32)
    for gt_index in range(tl.load(gt_counts + image).to(tl.int32)):
        row = image * max_gt_count + gt_index
        intersection, union = _compute_overlap(gt_boxes + 4 * row, x1, y1, x2, y2)
        iou = tl.where(is_box, tl.div_rn(intersection, tl.maximum(union, 1e-6)), 0.0)
        if is_first_pass:
            block_max = tl.max(iou)
            tl.atomic_max(gt_max_ious + row, block_max, block_max > 0, sem="relaxed")
        else:
            best_match = tl.where((iou > max_iou) | (gt_index == 0), gt_index + 1, best_match)
            max_iou = tl.maximum(max_iou, iou)
            gt_max_iou = tl.load(gt_max_ious + row)
            is_forced = (iou == gt_max_iou) & (iou >= min_positive_iou)
            forced_match = tl.where(is_forced, gt_index + 1, forced_match)
    if not is_first_pass:
        result = tl.where((max_iou < negative_iou) | (best_match == 0), 0, -1)
        result = tl.where(max_iou >= positive_iou, best_match, result)
        result = tl.where(forced_match > 0, forced_match, result)
        tl.store(assigned + image * box_count + indices, tl.where(is_box, result, -1), in_range)


def assign_boxes(
    boxes: Tensor,
    is_valid: Tensor,
    gt_boxes: Tensor,
    gt_counts: Tensor,
    thresholds: tuple[float, float, float],
) -> Tensor:
    batch_size, box_count = is_valid.shape
    assigned = torch.empty_like(is_valid, dtype=torch.int32)
    gt_max_ious = gt_boxes.new_zeros(gt_boxes.shape[:2])
    boxes = boxes.contiguous().expand(batch_size, -1, -1)
    tensors = boxes, is_valid, gt_boxes, gt_counts, gt_max_ious, assigned
    sizes = box_count, boxes.stride(0), gt_boxes.shape[1]
    launch = assign_kernel[triton.cdiv(box_count, ASSIGN_BLOCK), batch_size]
    with torch.cuda.device_of(boxes):
        for is_first in (True, False):
            # Without fused multiply-adds, each IoU equals torch's bit for bit, and so do the ties.
            launch(*tensors, *sizes, *thresholds, is_first, ASSIGN_BLOCK, enable_fp_fusion=False)
    return assigned


@triton.jit(do_not_specialize=["box_count", "max_kept"])
def suppress_kernel(
    boxes: tensor,
    is_valid: tensor,
    is_kept: tensor,
    box_count: tensor,
    max_kept: tensor,
    iou_threshold: tensor,
    block: tl.constexpr,
) -> None:
    """Run greedy NMS on one row of boxes, which stays in registers."""
    first = tl.program_id(0).to(tl.int64) * box_count
    indices = tl.arange(0, block)
    in_range = indices < box_count
    x1, y1, x2, y2 = _load_box(boxes + 4 * (first + indices), in_range)
    is_alive = tl.load(is_valid + first + indices, in_range, 0) != 0
    current = tl.min(tl.where(is_alive, indices, block))
    kept_count = tl.zeros((), tl.int32)
    while (current < block) & (kept_count < max_kept):
        intersection, union = _compute_overlap(boxes + 4 * (first + current), x1, y1, x2, y2)
        is_alive &= (indices <= current) | (intersection <= iou_threshold * union)
        current = tl.min(tl.where(is_alive & (indices > current), indices, block))
        kept_count += 1
    tl.store(is_kept + first + indices, is_alive & (indices < current), in_range)


def suppress_boxes(boxes: Tensor, is_valid: Tensor, iou_threshold: float, max_kept: int) -> Tensor:
    row_count, box_count = is_valid.shape
    is_kept = is_valid.new_empty(row_count, box_count)
    block = max(triton.next_power_of_2(box_count), 1024)
    tensors = boxes.contiguous(), is_valid.contiguous(), is_kept
    with torch.cuda.device_of(boxes):
        suppress_kernel[(row_count,)](
            *tensors, box_count, max_kept, iou_threshold, block, num_warps=block // 256
        )
    return is_kept


@triton.jit
def _count_samples(bin_size: tensor, sampling_ratio: tensor) -> tensor:
    return tl.where(sampling_ratio > 0, sampling_ratio, tl.ceil(bin_size).to(tl.int32))


@triton.jit
def _clamp_to_pixel(position: tensor, length: tensor) -> tensor:
    return tl.minimum(tl.maximum(position, 0.0), length - 1.0).to(tl.int32)


@triton.jit
def _compute_axis_weights(
    bin_starts: tensor, bin_size: tensor, sample_count: tensor, pixels: tensor, length: tensor
) -> tensor:
    """Return `[bins, pixels]`: the mean linear interpolation weight of each bin's samples."""
    weights = tl.zeros((bin_starts.shape[0], pixels.shape[0]), tl.float32)
    share = 1.0 / tl.maximum(sample_count, 1)
    for sample in range(sample_count):
        positions = bin_starts + (sample + 0.5) * bin_size * share
        is_inside = (positions >= -1) & (positions <= length)
        positions = tl.where(is_inside, tl.minimum(tl.maximum(positions, 0.0), length - 1.0), -2.0)
        weights += tl.maximum(1 - tl.abs(positions[:, None] - pixels[None, :]), 0.0)
    return weights * share


@triton.jit(do_not_specialize=["level_count", "sampling_ratio", "size"])
def roi_align_kernel(
    table: tensor,
    pooled: tensor,
    rois: tensor,
    roi_levels: tensor,
    layout: tensor,
    level_count: tensor,
    sampling_ratio: tensor,
    size: tensor,
    channel_count: tl.constexpr,
    is_backward: tl.constexpr,
    bin_block: tl.constexpr,
    channel_block: tl.constexpr,
    pixel_block: tl.constexpr,
) -> None:
    """Pool a block of one RoI's bins as a product of weights and pixels, or add its gradient.

    Each pixel under the bins is read, or atomically incremented, once and not once per sample.
    """
    roi = tl.program_id(0).to(tl.int64)
    level = tl.minimum(tl.maximum(tl.load(roi_levels + roi), 0), level_count - 1)
    height = tl.load(layout + 4 * level + 1).to(tl.int32)
    width = tl.load(layout + 4 * level + 2).to(tl.int32)
    scale = tl.div_rn(1.0, tl.load(layout + 4 * level + 3).to(tl.float32))
    image = tl.load(rois + 5 * roi).to(tl.int64)
    first_pixel = tl.load(layout + 4 * level) + image * height * width
    x1, y1, x2, y2 = _load_box(rois + 5 * roi + 1, True)
    x1 = x1 * scale - 0.5
    y1 = y1 * scale - 0.5
    bin_width = tl.div_rn(x2 * scale - 0.5 - x1, size.to(tl.float32))
    bin_height = tl.div_rn(y2 * scale - 0.5 - y1, size.to(tl.float32))
    x_samples = _count_samples(bin_width, sampling_ratio)
    y_samples = _count_samples(bin_height, sampling_ratio)

    first_bin = tl.program_id(1) * bin_block
    bins = first_bin + tl.arange(0, bin_block)
    bin_lefts = x1 + (bins % size) * bin_width
    bin_tops = y1 + (bins // size) * bin_height
    end_row = tl.minimum((first_bin + bin_block - 1) // size + 1, size)
    top = _clamp_to_pixel(y1 + (first_bin // size) * bin_height, height)
    left = _clamp_to_pixel(x1, width)
    row_count = _clamp_to_pixel(y1 + end_row * bin_height + 1, height) - top + 1
    column_count = tl.maximum(_clamp_to_pixel(x1 + size * bin_width + 1, width) - left + 1, 1)

    channels = tl.program_id(2) * channel_block + tl.arange(0, channel_block)
    is_channel = (channels < channel_count)[None, :]
    outputs = pooled + (roi * size * size + bins)[:, None] * channel_count + channels[None, :]
    is_output = (bins < size * size)[:, None] & is_channel
    if is_backward:
        values = tl.load(outputs, is_output, 0.0)
    else:
        values = tl.zeros((bin_block, channel_block), tl.float32)
    for start in range(0, row_count * column_count, pixel_block):
        offsets = start + tl.arange(0, pixel_block)
        ys = top + offsets // column_count
        xs = left + offsets % column_count
        weights = _compute_axis_weights(bin_tops, bin_height, y_samples, ys, height)
        weights *= _compute_axis_weights(bin_lefts, bin_width, x_samples, xs, width)
        weights = weights.to(pooled.dtype.element_ty)
        inputs = (
            table + (first_pixel + ys * width + xs)[:, None] * channel_count + channels[None, :]
        )
        is_input = (offsets < row_count * column_count)[:, None] & is_channel
        if is_backward:
            gradient = tl.dot(tl.trans(weights), values, input_precision="tf32x3")
            tl.atomic_add(inputs, gradient, is_input, sem="relaxed")
        else:
            values = tl.dot(weights, tl.load(inputs, is_input, 0.0), values, "tf32x3")
    if not is_backward:
        tl.store(outputs, values, is_output)


def align_rois(
    table: Tensor,
    pooled: Tensor,
    rois: Tensor,
    roi_levels: Tensor,
    layout: Tensor,
    sampling_ratio: int,
    is_backward: bool,
) -> None:
    """Fill `pooled` from `table`, or if `is_backward` add the gradient `pooled` to `table`."""
    roi_count, size, _, channel_count = pooled.shape
    bin_block = _choose_dot_size(size * size, MAX_BIN_BLOCK)
    channel_block = _choose_dot_size(channel_count, MAX_CHANNEL_BLOCK)
    grid = roi_count, triton.cdiv(size * size, bin_block), triton.cdiv(channel_count, channel_block)
    tensors = table, pooled, rois, roi_levels, layout
    sizes = len(layout), sampling_ratio, size, channel_count
    blocks = bin_block, channel_block, PIXEL_BLOCK
    with torch.cuda.device_of(table):
        roi_align_kernel[grid](
            *tensors, *sizes, is_backward, *blocks, num_stages=1, enable_fp_fusion=False
        )


def _choose_dot_size(count: int, maximum: int) -> int:
    return min(max(triton.next_power_of_2(count), MIN_DOT_SIZE), maximum)


@triton.jit
def _locate_samples(
    positions: tensor, index_map: tensor, length: tensor, origin: tensor
) -> tuple[tensor, tensor, tensor]:
    """Return the crop's indices before and after each position, and the weight of the second."""
    positions = tl.minimum(tl.maximum(positions, 0.0), length - 1.0)
    before = positions.to(tl.int32)
    after = tl.minimum(before + 1, length - 1)
    fraction = positions - before
    return tl.load(index_map + before) - origin, tl.load(index_map + after) - origin, fraction


@triton.jit
def _interpolate_row(
    crop: tensor,
    height: tensor,
    width: tensor,
    row: tensor,
    before: tensor,
    after: tensor,
    fraction: tensor,
) -> tensor:
    is_row = (row >= 0) & (row < height)
    first = tl.load(crop + row * width + before, is_row & (before >= 0) & (before < width), 0)
    second = tl.load(crop + row * width + after, is_row & (after >= 0) & (after < width), 0)
    return (1 - fraction) * first.to(tl.float32) + fraction * second.to(tl.float32)


@triton.jit
def mask_target_kernel(
    pixels: tensor,
    index_maps: tensor,
    records: tensor,
    gt_indices: tensor,
    boxes: tensor,
    targets: tensor,
    size: tl.constexpr,
    bin_block: tl.constexpr,
    sample_block: tl.constexpr,
) -> None:
    """Pool one row of one RoI's mask target from the cropped bitmap of its object."""
    roi = tl.program_id(0).to(tl.int64)
    record = records + 8 * tl.load(gt_indices + roi)
    crop = pixels + tl.load(record)
    crop_top = tl.load(record + 1).to(tl.int32)
    crop_left = tl.load(record + 2).to(tl.int32)
    crop_height = tl.load(record + 3).to(tl.int32)
    crop_width = tl.load(record + 4).to(tl.int32)
    row_map = index_maps + tl.load(record + 5)
    height = tl.load(record + 6).to(tl.int32)
    width = tl.load(record + 7).to(tl.int32)
    x1, y1, x2, y2 = _load_box(boxes + 4 * roi, True)
    x1 = tl.minimum(tl.maximum(x1, 0.0), width) - 0.5
    y1 = tl.minimum(tl.maximum(y1, 0.0), height) - 0.5
    bin_width = tl.div_rn(tl.minimum(tl.maximum(x2, 0.0), width) - 0.5 - x1, size * 1.0)
    bin_height = tl.div_rn(tl.minimum(tl.maximum(y2, 0.0), height) - 0.5 - y1, size * 1.0)
    x_samples = tl.ceil(bin_width).to(tl.int32)
    y_samples = tl.ceil(bin_height).to(tl.int32)

    bins = tl.arange(0, bin_block)
    totals = tl.zeros((bin_block, sample_block), tl.float32)
    for start in range(0, x_samples, sample_block):
        samples = start + tl.arange(0, sample_block)[None, :]
        xs = x1 + bins[:, None] * bin_width + (samples + 0.5) * bin_width / x_samples
        left, right, x_fraction = _locate_samples(xs, row_map + height, width, crop_left)
        for sample in range(y_samples):
            y = y1 + tl.program_id(1) * bin_height + (sample + 0.5) * bin_height / y_samples
            top, bottom, y_fraction = _locate_samples(y, row_map, height, crop_top)
            upper = _interpolate_row(crop, crop_height, crop_width, top, left, right, x_fraction)
            lower = _interpolate_row(crop, crop_height, crop_width, bottom, left, right, x_fraction)
            totals += tl.where(samples < x_samples, upper + y_fraction * (lower - upper), 0.0)
    means = tl.div_rn(tl.sum(totals, 1), tl.maximum(x_samples * y_samples, 1).to(tl.float32))
    tl.store(targets + (roi * size + tl.program_id(1)) * size + bins, means, bins < size)


def compute_mask_targets(
    pixels: Tensor,
    index_maps: Tensor,
    records: Tensor,
    gt_indices: Tensor,
    boxes: Tensor,
    size: int,
) -> Tensor:
    targets = boxes.new_empty(len(boxes), size, size)
    tensors = pixels, index_maps, records, gt_indices, boxes.contiguous(), targets
    with torch.cuda.device_of(boxes):
        mask_target_kernel[len(boxes), size](
            *tensors, size, triton.next_power_of_2(size), 8, num_warps=2, enable_fp_fusion=False
        )
    return targets


@triton.jit
def _map_to_mask(
    pixels: tensor, start: tensor, end: tensor, size: tl.constexpr
) -> tuple[tensor, tensor]:
    """Return the pixels' positions in the mask, and whether they are within 1 px of the box."""
    fractions = tl.where(end > start, (pixels + 0.5 - start) / (end - start), 0.5)
    return fractions * size - 0.5, (pixels >= tl.floor(start) - 1) & (pixels < tl.ceil(end) + 1)


@triton.jit(do_not_specialize=["height", "width"])
def paste_kernel(
    probabilities: tensor,
    boxes: tensor,
    masks: tensor,
    height: tensor,
    width: tensor,
    threshold: tensor,
    size: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Set the foreground among one block of one mask's pixels, if the block meets the box."""
    instance = tl.program_id(1).to(tl.int64)
    x1, y1, x2, y2 = _load_box(boxes + 4 * instance, True)
    start = tl.program_id(0) * block
    if ((start + block) // width >= y1 - 2) & (start // width < y2 + 2):
        offsets = start + tl.arange(0, block)
        xs, is_column = _map_to_mask(offsets % width, x1, x2, size)
        ys, is_row = _map_to_mask(offsets // width, y1, y2, size)
        is_inside = is_column & is_row & (offsets < height * width)
        left = tl.floor(xs).to(tl.int32)
        top = tl.floor(ys).to(tl.int32)
        source = probabilities + instance * size * size
        upper = _interpolate_row(source, size, size, top, left, left + 1, xs - left)
        lower = _interpolate_row(source, size, size, top + 1, left, left + 1, xs - left)
        is_foreground = upper + (ys - top) * (lower - upper) >= threshold
        tl.store(masks + instance * height * width + offsets, is_foreground, is_inside)


def paste_masks(probabilities: Tensor, boxes: Tensor, masks: Tensor, threshold: float) -> None:
    count, height, width = masks.shape
    tensors = probabilities.contiguous(), boxes.contiguous(), masks
    with torch.cuda.device_of(boxes):
        paste_kernel[triton.cdiv(height * width, PASTE_BLOCK), count](
            *tensors, height, width, threshold, probabilities.shape[1], PASTE_BLOCK
        )
