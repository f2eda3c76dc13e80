"""A detector's limits on proposals and detections: their derivation, and a saturation warning."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

from mmengine.config import Config
from mmengine.registry import DATASETS, DefaultScope
from torch import Tensor

from mmveca.arithmetic import round_up
from mmveca.checkpoints.reading import Checkpoint, get_mmveca_metadata
from mmveca.config_tree import (
    KeyPath,
    Options,
    get_model_config,
    get_nested_value,
    list_datasets,
    walk_config,
)
from mmveca.console import warn_once
from mmveca.errors import DataError

LIMIT_KEYS = ("max_per_img", "max_per_image", "nms_pre")
PROPOSAL_SECTIONS = ("rpn", "rpn_proposal")
DETECTION_LIMIT_STEP = 100  # also the minimum, which is mmdet's default
HEADROOM = 1.5  # times the largest object count, for false positives and more crowded images
MIN_QUERY_SCORE = 0.05  # a DETR has no `score_thr`, and fills its limit with unused queries


class ProposalLimit(NamedTuple):
    """A limit of `per_detection` times the detection limit, and at least `minimum`."""

    minimum: int  # mmdet's default
    per_detection: int


PRE_NMS_LIMITS = dict(train_cfg=ProposalLimit(2000, 10), test_cfg=ProposalLimit(1000, 10))
POST_NMS_LIMIT = ProposalLimit(1000, 4)


def fill_object_limits(cfg: Config, checkpoint: Checkpoint | None, has_data: bool) -> None:
    """Replace each `max_per_img` and `nms_pre` of None in the model's `train_cfg` and `test_cfg`.

    They are derived from the detection limit. That comes from the config if it has one, then from
    `checkpoint`, and without a checkpoint from the training image with the most objects.
    """
    model = get_model_config(cfg)
    unset_paths = [path for path, limit in _find_limits(model).items() if limit is None]
    if not unset_paths:
        return
    detection_limit = _get_detection_limit(model)
    if detection_limit is None and checkpoint is not None:
        detection_limit = _get_detection_limit(get_mmveca_metadata(checkpoint).get("model") or {})
    if detection_limit is None:
        object_count = 0
        if has_data and checkpoint is None:
            object_count = _find_max_object_count(cfg)
        detection_limit = compute_detection_limit(object_count)
    for path in unset_paths:
        get_nested_value(model, path[:-1])[path[-1]] = _derive_limit(path, detection_limit)


def compute_detection_limit(
    object_count: int, headroom: float = HEADROOM, min_limit: int = DETECTION_LIMIT_STEP
) -> int:
    """Return the limit on the detections in an image or a slice with `object_count` objects."""
    return max(round_up(headroom * object_count, DETECTION_LIMIT_STEP), min_limit)


def _derive_limit(path: KeyPath, detection_limit: int) -> int:
    """Return the value for the limit at `path`, such as `("test_cfg", "rpn", "nms_pre")`."""
    if _is_detection_limit(path):
        return detection_limit
    rule = POST_NMS_LIMIT
    if path[-1] == "nms_pre":
        rule = PRE_NMS_LIMITS[path[0]]
    return max(rule.minimum, rule.per_detection * detection_limit)


def _find_limits(model: Options) -> dict[KeyPath, int | None]:
    """Return every limit in the model's `train_cfg` and `test_cfg`, by key path."""
    limits = {}
    for section in ("train_cfg", "test_cfg"):
        for path, value in walk_config(model.get(section), (section,)):
            if path[-1] in LIMIT_KEYS:
                limits[path] = value
    return limits


def _is_detection_limit(path: KeyPath) -> bool:
    return path[-1] != "nms_pre" and path[-2] not in PROPOSAL_SECTIONS


def _get_detection_limit(model: Options) -> int | None:
    for path, limit in _find_limits(model).items():
        if _is_detection_limit(path):
            return limit
    return None


def _find_max_object_count(cfg: Config) -> int:
    """Return the largest number of objects in a training image."""
    counts = [0]
    for options in list_datasets(cfg, "train"):
        # The data loader reports missing or invalid files, and `--print-config` must not need them.
        with (
            suppress(DataError, FileNotFoundError),
            DefaultScope.overwrite_default_scope(cfg.get("default_scope")),
        ):
            dataset = DATASETS.build({**options, "pipeline": [], "lazy_init": True})
            counts += [len(sample["instances"]) for sample in dataset.load_data_list()]
    return max(counts)


def warn_if_limit_reached(test_cfg: Options | None, scores: Tensor) -> None:
    """Warn if the detections of one image, with these `scores`, fill a limit in `test_cfg`."""
    settings = dict(walk_config(test_cfg, ("model", "test_cfg")))
    has_threshold = any(path[-1] == "score_thr" for path in settings)
    detection_count = len(scores)
    if not has_threshold:
        detection_count = int((scores >= MIN_QUERY_SCORE).sum())
    reached_limits = [
        f"{'.'.join(path)}={limit}"
        for path, limit in settings.items()
        if path[-1] in LIMIT_KEYS and limit and 0 < limit <= detection_count  # -1 disables it
    ]
    if reached_limits:
        warn_once(
            f"A prediction reached the limit {' and '.join(reached_limits)}, so it may lack "
            "objects. Unless a benchmark prescribes the limit, raise it with --cfg-options."
        )
