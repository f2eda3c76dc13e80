"""`upsampled_loss.compute_in_chunks` as one Triton kernel, for a scale that is a power of two.

A *cell* is the square between the centres of four adjacent logit pixels. It holds `SCALE x SCALE`
label pixels, whose logits are fixed mixtures of its corners. Cells at the border repeat the edge.
"""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language import tensor

MIN_LOGIT = tl.constexpr(-1e30)  # of the padding classes. Mixing infinities would give NaN


@triton.jit(do_not_specialize=["height", "width", "ignore_index"])
def compute_cell_loss(
    logits: tensor, labels: tensor, class_weight: tensor, gradient: tensor, totals: tensor,
    height: tensor, width: tensor, ignore_index: tensor,
    CLASSES: tl.constexpr, BLOCK: tl.constexpr, SCALE: tl.constexpr,
) -> None:  # fmt: skip
    """Add one cell's gradient, and store its loss and its count of correct pixels.

    `logits` and `gradient` are `[B, height, width, CLASSES]`, and `totals` is `[B, cells, 2]`.
    """
    cell = tl.program_id(0)
    image = tl.program_id(1).to(tl.int64)
    row = cell // (width + 1) - 1
    column = cell % (width + 1) - 1
    classes = tl.arange(0, BLOCK)
    is_class = classes < CLASSES
    top = (image * height + tl.maximum(row, 0)) * width * CLASSES + classes
    bottom = (image * height + tl.minimum(row + 1, height - 1)) * width * CLASSES + classes
    left = tl.maximum(column, 0) * CLASSES
    right = tl.minimum(column + 1, width - 1) * CLASSES
    top_left = tl.load(logits + top + left, is_class, 0).to(tl.float32)
    top_right = tl.load(logits + top + right, is_class, 0).to(tl.float32)
    bottom_left = tl.load(logits + bottom + left, is_class, 0).to(tl.float32)
    bottom_right = tl.load(logits + bottom + right, is_class, 0).to(tl.float32)

    steps = tl.arange(0, SCALE)
    right_share = ((steps + 0.5) / SCALE)[:, None]
    upper = top_left[None, :] + right_share * (top_right - top_left)[None, :]  # [SCALE, BLOCK]
    slope = bottom_left[None, :] + right_share * (bottom_right - bottom_left)[None, :] - upper
    upper = tl.where(is_class[None, :], upper, MIN_LOGIT)
    x = steps + column * SCALE + SCALE // 2
    d_total = tl.zeros((SCALE, BLOCK), tl.float32)
    d_lower = tl.zeros((SCALE, BLOCK), tl.float32)
    loss = tl.zeros((SCALE,), tl.float32)
    correct = tl.zeros((SCALE,), tl.float32)
    for step in range(SCALE):
        y = row * SCALE + SCALE // 2 + step
        lower_share = (step + 0.5) / SCALE
        is_inside = (y >= 0) & (y < height * SCALE) & (x >= 0) & (x < width * SCALE)
        label = tl.load(labels + (image * height * SCALE + y) * width * SCALE + x, is_inside, 0)
        is_counted = is_inside & (label != ignore_index)
        is_valid = (label >= 0) & (label < CLASSES)
        weight = tl.where(is_counted, tl.where(is_valid, 1.0, float("nan")), 0.0)
        if class_weight is not None:
            weight *= tl.load(class_weight + label, is_counted & is_valid, 0)
        label = label.to(tl.int32)

        values = upper + lower_share * slope
        peak = tl.max(values, 1)
        values -= peak[:, None]
        prediction = tl.min(tl.where(values == 0, classes[None, :], BLOCK), 1)
        exponentials = tl.exp(values)
        total = tl.sum(exponentials, 1)
        is_label = classes[None, :] == label[:, None]
        picked = tl.sum(tl.where(is_label, values, 0.0), 1)
        loss += tl.where(is_counted, weight * (tl.log(total) - picked), 0.0)
        correct += tl.where(is_counted & (prediction == label), 1.0, 0.0)
        d_values = exponentials * (weight / total)[:, None]
        d_values -= tl.where(is_label, weight[:, None], 0.0)
        d_total += d_values
        d_lower += lower_share * d_values

    d_upper = d_total - d_lower
    left_share = 1 - right_share
    tl.atomic_add(gradient + top + left, tl.sum(d_upper * left_share, 0), is_class, "relaxed")
    tl.atomic_add(gradient + top + right, tl.sum(d_upper * right_share, 0), is_class, "relaxed")
    tl.atomic_add(gradient + bottom + left, tl.sum(d_lower * left_share, 0), is_class, "relaxed")
    tl.atomic_add(gradient + bottom + right, tl.sum(d_lower * right_share, 0), is_class, "relaxed")
    slot = totals + 2 * (image * tl.num_programs(0) + cell)
    tl.store(slot, tl.sum(loss, 0))
    tl.store(slot + 1, tl.sum(correct, 0))
