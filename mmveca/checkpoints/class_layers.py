"""Layers with per-class weights, and the transfer of those weights between class lists."""

from __future__ import annotations

import re

from torch import Tensor, nn

CLASSIFIER_PATTERN = re.compile(
    r"\.conv_seg|\.(fc_cls|conv_logits|cls_embed|cls_branches|label_embedding)\."
    r"|\bhead\.(fc|layers\.head(_dist)?)\."
)
BOX_REGRESSOR_PATTERN = re.compile(r"\.fc_reg\.")
DENSE_CLASSIFIER_PATTERN = re.compile(r"^bbox_head\.\w+_cls\.")


def split_class_axis(model: nn.Module, key: str, tensor: Tensor) -> Tensor | None:
    """View `tensor` as `[anchors, outputs, rows per output, ...]`, with an output for each class.

    Return None if the state dict's `key` is not indexed by class.
    """
    anchor_count = 1
    rows_per_output = 1
    if BOX_REGRESSOR_PATTERN.search(key):
        rows_per_output = 4
    elif DENSE_CLASSIFIER_PATTERN.search(key):
        anchor_count = getattr(model.bbox_head, "num_base_priors", 1)
    elif not CLASSIFIER_PATTERN.search(key):
        return None
    if tensor.ndim == 0 or len(tensor) % (anchor_count * rows_per_output):
        return None
    return tensor.unflatten(0, (anchor_count, -1, rows_per_output))


def copy_class_outputs(
    source: Tensor, target: Tensor, source_classes: list[str], target_classes: list[str]
) -> Tensor | None:
    """Return `target` with the outputs of `source` for each class that both lists have.

    Both are views from `split_class_axis`, and the result has the layer's own shape. It is None
    if the layers differ in another dimension, or have fewer outputs than classes, as a
    class-agnostic layer has.
    """
    extra_count = min(source.shape[1] - len(source_classes), target.shape[1] - len(target_classes))
    if extra_count < 0 or source.shape[2:] != target.shape[2:]:
        return None
    shared_classes = [name for name in target_classes if name in source_classes]
    extra_indices = list(range(-extra_count, 0))  # the background is the last output
    source_indices = [source_classes.index(name) for name in shared_classes] + extra_indices
    target_indices = [target_classes.index(name) for name in shared_classes] + extra_indices
    result = target.cpu().clone()
    result[:, target_indices] = source[:, source_indices].to(result)
    return result.flatten(0, 2)
