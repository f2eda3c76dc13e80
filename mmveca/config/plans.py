"""Expansion of a plan of `mmveca fit` into an mmengine config.

A plan is a config file of literal values, such as `crop = 128`. Its `fit_task` selects the class
that derives mmengine's keys from those values. The keys are described in docs/fit.md.
"""

from __future__ import annotations

from dataclasses import fields
from typing import Any

from mmengine.config import Config

from mmveca.config.classification_plans import ClassificationSettings
from mmveca.config.data_root import parse_config_file
from mmveca.config.object_plans import BoxSettings, InstanceSettings
from mmveca.config.plan_settings import PlanSettings
from mmveca.config.semantic_plans import SemanticSettings
from mmveca.errors import OptionError
from mmveca.paths import get_resource_root

TASK_KEY = "fit_task"
# These keys record what `fit` was given and what it measured. They do not affect training.
RECORD_KEYS = ("asked", "data_stamp", "weights_digest", "class_pixels", "leaked")
SETTINGS_BY_TASK: dict[str, type[PlanSettings]] = {
    "semantic": SemanticSettings,
    "classes": ClassificationSettings,
    "instances": InstanceSettings,
    "boxes": BoxSettings,
}
PLAN_KEYS = (
    TASK_KEY,
    *RECORD_KEYS,
    *(field.name for settings in SETTINGS_BY_TASK.values() for field in fields(settings)),
)


def expand_plan(cfg: Config) -> Config:
    """Return the config that the plan `cfg` describes, or `cfg` itself if it is not a plan.

    The derived keys override the task's base config, and any mmengine key in the plan overrides
    both. The result has no `fit_task`, so a dump of it is not expanded again.
    """
    if TASK_KEY not in cfg:
        return cfg
    values = cfg.to_dict()
    settings = _parse_settings(values.pop(TASK_KEY), values)
    merged = read_base_config(type(settings))
    merged.merge_from_dict(settings.build_config(), allow_list_keys=False)
    merged.merge_from_dict(values, allow_list_keys=False)
    return Config(merged.to_dict(), cfg_text=cfg.text, filename=cfg.filename)


def read_base_config(settings_class: type[PlanSettings]) -> Config:
    """Read the shipped config on which the plans of `settings_class` build."""
    return parse_config_file(str(get_resource_root() / "configs" / settings_class.BASE_CONFIG))


def _parse_settings(task: str, values: dict[str, Any]) -> PlanSettings:
    if task not in SETTINGS_BY_TASK:
        raise OptionError(
            f"The plan has {TASK_KEY}={task!r}. Set it to one of: {', '.join(SETTINGS_BY_TASK)}."
        )
    settings_class = SETTINGS_BY_TASK[task]
    names = [field.name for field in fields(settings_class)]
    missing_names = [name for name in names if name not in values]
    if missing_names:
        raise OptionError(
            f"The plan does not set {', '.join(missing_names)}. Restore each missing key, or "
            "delete the plan and run `mmveca fit` again."
        )
    return settings_class(**{name: values[name] for name in names})
