"""The flags of `mmveca fit`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from mmveca.config_tree import Options
from mmveca.data.labels.colors import convert_color_list
from mmveca.data.pixels.exclusion import EXCLUDE_KEY, parse_patterns
from mmveca.data.pixels.reading_options import READING_KEYS
from mmveca.errors import OptionError, suggest_close_match
from mmveca.fitting.tasks import TASK_NAMES
from mmveca.option_checks import validate_choice
from mmveca.paths import StrPath

OPTION_KEYS = ("class_names", "reduce_zero_label", *READING_KEYS)
# These flags determine the validation split.
SPLIT_FLAGS = ("data_root", "images", "labels", "fold", "group", "seed")
RECORDED_FLAGS = ("minutes", "max_iters", "pretrained", "val_images", "val_labels", *SPLIT_FLAGS)


@dataclass
class FitFlags:
    """The validated flags of `mmveca fit`, as docs/fit.md describes them.

    Attributes:
        fold: `(number, count)`, where `number` starts at 1.
        options: The values of `--cfg-options`. The patterns of `exclude` are added to them.
    """

    data_root: str
    work_dir: StrPath | None = None
    minutes: float | None = None
    max_iters: int | None = None
    pretrained: str | None = None
    images: str | None = None
    labels: str | None = None
    val_images: str | None = None
    val_labels: str | None = None
    fold: tuple[int, int] | None = None
    group: str | None = None
    seed: int = 0
    exclude: Sequence[str] | str | None = None
    options: Options = field(default_factory=dict)
    device: str | None = None
    task: str | None = None

    def __post_init__(self) -> None:
        self._validate()
        self.data_root = os.path.abspath(self.data_root)
        if self.pretrained:
            self.pretrained = os.fspath(self.pretrained)
        if self.exclude:
            patterns = [*parse_patterns(self.options), *parse_patterns({EXCLUDE_KEY: self.exclude})]
            self.options = {**self.options, EXCLUDE_KEY: patterns}
            self.exclude = None  # A copy by `dataclasses.replace` must not add them again.
        colors = self.options.get("class_colors")
        class_names = self.options.get("class_names")
        if self.has_objects and isinstance(colors, list | tuple) and class_names:
            # A list is matched by index, and a detector's classes omit the background.
            self.options = {**self.options, "class_colors": convert_color_list(colors, class_names)}

    @property
    def has_objects(self) -> bool:
        """Whether the task reads the labels as separate objects."""
        return self.task in ("instances", "boxes")

    def _validate(self) -> None:
        if self.task is not None:
            validate_choice("task", self.task, TASK_NAMES)
        for key in self.options:
            if key not in OPTION_KEYS:
                raise OptionError(
                    f"fit takes only the options on classes and on reading files, and not {key}."
                    f"{suggest_close_match(key, OPTION_KEYS)} To set any other key, add "
                    "--plan-only and edit the plan."
                )
        if self.minutes is not None and self.max_iters:
            raise OptionError(
                f"minutes={self.minutes} and max_iters={self.max_iters} both set the length of "
                "training. Pass only one of them."
            )
        if self.minutes is not None and not self.minutes > 0:
            raise OptionError(f"minutes must be a positive number, not {self.minutes}.")
        if self.val_labels and not self.val_images:
            raise OptionError(
                f"--val-labels {self.val_labels} needs --val-images, the directory of its images."
            )

    def to_record(self) -> dict[str, str]:
        """Return the flags that affect the plan, as its `asked` key stores them."""
        values = {name: getattr(self, name) for name in RECORDED_FLAGS}
        values.update(self.options)
        if self.task != "semantic":  # Stored plans of that task do not name it.
            values["task"] = self.task
        return {name: str(value) for name, value in values.items() if value is not None}

    def has_same_split(self, record: Options) -> bool:
        """Return whether the flags in `record` select the same validation split as these."""
        own_record = self.to_record()
        return all(record.get(name) == own_record.get(name) for name in SPLIT_FLAGS)
