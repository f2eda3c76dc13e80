"""The conversion of a segmentor's logits to probabilities and labels."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.model import BaseModel
from mmengine.structures import BaseDataElement, PixelData
from torch import Tensor, nn

from mmveca.data.pixels.raster import Window
from mmveca.devices import allow_tf32
from mmveca.errors import OptionError
from mmveca.inference.geotiff import WindowWriter
from mmveca.inference.strips import StripMap
from mmveca.inference.tiling import AdaptiveBatcher
from mmveca.nn.runtime import disable_autocast
from mmveca.option_checks import validate_float
from mmveca.wrappers import has_custom_method

MAX_STRIP_ELEMENTS = {"cpu": 2**21}  # by device type. 8 MB stays in a CPU's cache
DEFAULT_MAX_STRIP_ELEMENTS = 2**26
MIN_STRIP_ROWS = 8
# The methods of mmseg whose work this package repeats strip by strip.
SEGMENTOR_METHODS = (
    "predict",
    "inference",
    "whole_inference",
    "slide_inference",
    "encode_decode",
    "postprocess_result",
)
HEAD_METHODS = ("predict", "predict_by_feat")

# Takes the index of a strip's first row, and its `[rows, W, channels]` probabilities.
ProbabilityCallback = Callable[[int, Tensor], None]


def has_stock_postprocessing(model: BaseModel) -> bool:
    """Return whether both the segmentor and its head turn logits into labels as mmseg does."""
    from mmseg.models.decode_heads.decode_head import BaseDecodeHead

    return _is_stock_segmentor(model) and not any(
        has_custom_method(model.decode_head, BaseDecodeHead, name) for name in HEAD_METHODS
    )


def can_label_by_strips(model: BaseModel) -> bool:
    """Return whether `run_label_step` gives the same labels as the model's own `predict`."""
    return has_stock_postprocessing(model) or (_is_stock_segmentor(model) and has_queries(model))


def _is_stock_segmentor(model: BaseModel) -> bool:
    from mmseg.models import EncoderDecoder

    return not any(has_custom_method(model, EncoderDecoder, name) for name in SEGMENTOR_METHODS)


def get_last_head(model: BaseModel) -> Any:
    """Return the decode head, or the last one of a cascade."""
    head = model.decode_head
    if isinstance(head, nn.ModuleList):
        return head[-1]
    return head


def get_threshold(model: BaseModel) -> float | None:
    """Return a binary model's threshold on the foreground probability, if it has one."""
    if model.out_channels > 2:
        return None
    return getattr(get_last_head(model), "threshold", None)


@contextmanager
def override_threshold(model: BaseModel, threshold: float) -> Iterator[None]:
    """Set a binary model's threshold within a `with` block."""
    if model.out_channels > 2:
        raise OptionError(
            f"threshold={threshold} needs a model with two classes, and this one has "
            f"{model.out_channels}. Leave it out, or apply your own rule to the probabilities."
        )
    head = get_last_head(model)
    previous_threshold = get_threshold(model)
    head.threshold = validate_float("threshold", threshold, 0, 1)
    try:
        yield
    finally:
        head.threshold = previous_threshold


def has_queries(model: BaseModel) -> bool:
    """Return whether the head is query-based, as Mask2Former's is.

    Such a head outputs a positive score for each class instead of a logit.
    """
    return hasattr(get_last_head(model), "num_queries")


def compute_probabilities(model: BaseModel, scores: Tensor, dim: int = -1) -> Tensor:
    """Convert the head's output, with its channels along `dim`, to probabilities."""
    if has_queries(model):
        return F.normalize(scores.clamp(min=1e-30), p=1, dim=dim, eps=0)
    if scores.shape[dim] == 1:
        return scores.sigmoid()
    return scores.softmax(dim)


def get_sample_probabilities(model: BaseModel, sample: BaseDataElement) -> Tensor:
    """Return `[channels, H, W]` probabilities from the `seg_logits` of mmseg's output."""
    scores = sample.seg_logits.data.float()
    if len(scores) == 1:  # mmseg has already applied the sigmoid
        return scores
    return compute_probabilities(model, scores, dim=0)


def compute_labels(
    model: BaseModel,
    views: Sequence[StripMap],
    on_probabilities: ProbabilityCallback | None = None,
) -> Tensor:
    """Return `[H, W]` labels from the logits of one or more test-time views of an image.

    The probabilities of several views are averaged.
    """
    device = next(model.parameters()).device
    height, width, _ = views[0]
    can_rank_logits = len(views) == 1 and get_threshold(model) is None
    max_elements = MAX_STRIP_ELEMENTS.get(device.type, DEFAULT_MAX_STRIP_ELEMENTS)
    strip_height = max(max_elements // (width * model.out_channels), MIN_STRIP_ROWS)
    labels = torch.empty(height, width, dtype=torch.long, device=device)

    def label_strip(row_indices: list[int]) -> list[int]:
        start = row_indices[0]
        stop = row_indices[-1] + 1
        if can_rank_logits:
            logits = views[0].compute_rows(start, stop)
            labels[start:stop] = _select_labels(model, logits)
            if on_probabilities:
                on_probabilities(start, compute_probabilities(model, logits))
        else:
            probabilities = compute_probabilities(model, views[0].compute_rows(start, stop))
            for view in views[1:]:
                logits = view.compute_rows(start, stop)
                probabilities = probabilities + compute_probabilities(model, logits)
            probabilities = probabilities / len(views)
            labels[start:stop] = _select_labels(model, probabilities)
            if on_probabilities:
                on_probabilities(start, probabilities)
        return row_indices

    with disable_autocast(device), allow_tf32(False):
        AdaptiveBatcher(strip_height).run(label_strip, list(range(height)))
    return labels


def relabel_sample(model: BaseModel, views: Sequence[BaseDataElement]) -> BaseDataElement:
    """Return the first of mmseg's outputs for one image, labeled by their mean probabilities."""
    probabilities = torch.stack([get_sample_probabilities(model, view) for view in views])
    labels = _select_labels(model, probabilities.mean(dim=0).permute(1, 2, 0))
    views[0].pred_sem_seg = PixelData(data=labels[None])
    return views[0]


def _select_labels(model: BaseModel, scores: Tensor) -> Tensor:
    """Return the labels of `[..., channels]` scores. With a threshold, they are probabilities."""
    threshold = get_threshold(model)
    if threshold is not None:
        return (scores[..., -1] > threshold).long()
    if scores.device.type == "cpu":  # NumPy's argmax is vectorized, and several times as fast
        return torch.from_numpy(scores.detach().numpy().argmax(axis=-1))
    return scores.argmax(dim=-1)


def make_probability_writer(
    write: WindowWriter, has_data: np.ndarray | None, top: int = 0, left: int = 0
) -> ProbabilityCallback:
    """Return a callback that passes each strip to `write` as `[classes, rows, W]` float32.

    The strips belong to a window at (`top`, `left`). Pixels outside `has_data` become NaN.
    """

    def write_strip(start: int, strip: Tensor) -> None:
        if strip.shape[2] == 1:
            strip = torch.cat((1 - strip, strip), dim=2)
        values = strip.permute(2, 0, 1).float().cpu().numpy()
        if has_data is not None:
            values = np.where(has_data[start : start + len(strip)], values, np.float32("nan"))
        write(Window(top + start, left, *strip.shape[:2]), values)

    return write_strip
