"""`--image-size`, which rescales every size in a detector's pipelines."""

from __future__ import annotations

from collections.abc import Sequence

from mmengine.config import Config, ConfigDict

from mmveca.arithmetic import round_up
from mmveca.config_tree import SPLITS, get_type_name, iter_nested_dicts, list_datasets
from mmveca.errors import OptionError
from mmveca.tasks import get_task

FRAME_MULTIPLE = 32  # the stride of the coarsest convolutional level
PADDING_TYPES = ("Pad", "BatchFixedSizePad")


def set_image_size(cfg: Config, sides: Sequence[int]) -> None:
    """Make test images fit within `sides`, and rescale the training sizes in proportion.

    Args:
        sides: The limits on an image's long and short side in pixels, or one limit for both.
    """
    task_name = get_task(cfg).name
    if task_name != "detection":
        raise OptionError(
            f"--image-size is for detectors, and this config is for {task_name}. Set the sizes in "
            "the config. A segmentor's crops follow model.data_preprocessor.size."
        )
    if len(sides) > 2:
        raise OptionError(f"--image-size takes one side or two, and not {len(sides)}.")
    old_scale = _get_test_scale(cfg)
    if min(sides) != max(sides) and _is_padded_to_frame(cfg):
        raise OptionError(
            f"This config pads every image to a square. Give one side: --image-size {max(sides)}."
        )
    long_factor = max(sides) / max(old_scale)
    short_factor = min(sides) / min(old_scale)

    def rescale_limits(scale: Sequence[int]) -> tuple[int, ...]:
        long_index = list(scale).index(max(scale))
        factors = [short_factor, short_factor]
        factors[long_index] = long_factor
        return tuple(round(side * factor) for side, factor in zip(scale, factors, strict=True))

    if _is_padded_to_frame(cfg):
        cfg.model.data_preprocessor.pad_size_divisor = _round_up_to_frame(max(sides))
    for transform in _list_transforms(cfg):
        for key in ("scale", "scales"):
            value = transform.get(key)
            if _is_size(value):
                transform[key] = rescale_limits(value)
            elif isinstance(value, list | tuple) and all(map(_is_size, value)):
                transform[key] = [rescale_limits(scale) for scale in value]
        if _is_size(transform.get("crop_size")):
            transform["crop_size"] = tuple(
                round(side * short_factor) for side in transform["crop_size"]
            )
        if get_type_name(transform) in PADDING_TYPES and _is_size(transform.get("size")):
            transform["size"] = tuple(map(_round_up_to_frame, rescale_limits(transform["size"])))


def _get_test_scale(cfg: Config) -> Sequence[int]:
    pipelines = [dataset.get("pipeline") for dataset in list_datasets(cfg, "test")]
    for transform in iter_nested_dicts(pipelines):
        if "Resize" in get_type_name(transform) and _is_size(transform.get("scale")):
            return transform["scale"]
    raise OptionError(
        "--image-size needs a Resize with a scale in the test pipeline, and this config has none. "
        "Set the sizes in the config. At native resolution, the test size is --window."
    )


def _is_padded_to_frame(cfg: Config) -> bool:
    """Return whether the preprocessor pads every image to a square of the test scale."""
    preprocessor = cfg.model.get("data_preprocessor") or {}
    return preprocessor.get("pad_size_divisor") == _round_up_to_frame(max(_get_test_scale(cfg)))


def _list_transforms(cfg: Config) -> list[ConfigDict]:
    """Return each dict that may hold a size once. Validation and testing can share theirs."""
    roots = [cfg.get(f"{split}_dataloader") for split in SPLITS]
    roots += [cfg.get("tta_pipeline"), cfg.model.get("data_preprocessor")]
    return list({id(transform): transform for transform in iter_nested_dicts(roots)}.values())


def _is_size(value: object) -> bool:
    """Return whether `value` is two lengths in pixels. Relative sizes are floats."""
    if not isinstance(value, list | tuple):
        return False
    return len(value) == 2 and all(isinstance(side, int) for side in value)


def _round_up_to_frame(side: int) -> int:
    return round_up(side, FRAME_MULTIPLE)
