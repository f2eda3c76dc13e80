"""The config keys that say how image and label files are read, as one object."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from mmveca.config_tree import Options
from mmveca.data.pixels.bands import BandStats
from mmveca.data.pixels.rgb import RGBFormat

RGB_KEYS = ("image_bands", "image_range", "image_pages", "apply_scales")
IMAGE_KEYS = (*RGB_KEYS, "rgb_bands", "band_stats")
LABEL_KEYS = ("label_void", "label_threshold", "label_field", "label_layer", "label_outside")
SUFFIX_KEYS = ("img_suffix", "seg_map_suffix")


@dataclass(frozen=True)
class ReadingOptions:
    """The top-level config keys of the same names, which docs/own-data.md describes.

    None means that a key is not set. The resolver copies the keys into each dataset's
    `metainfo["reading"]`, which checkpoints store. The dataset builds this object from there, and
    passes it to its transforms as `sample["reading"]`.
    """

    image_bands: Any = None
    image_range: Any = None
    image_pages: str | None = None
    apply_scales: bool | None = None
    rgb_bands: Any = None
    band_stats: Options | None = None
    class_colors: Any = None
    label_void: Any = None
    label_threshold: float | None = None
    label_field: Any = None
    label_layer: Any = None
    label_outside: str | None = None
    img_suffix: str | None = None
    seg_map_suffix: str | None = None
    exclude_files: Any = None

    @classmethod
    def from_config(cls, config: Options) -> ReadingOptions:
        """Take the options from the top level of a config, or from a dict of `to_dict`."""
        return cls(**{key: config.get(key) for key in READING_KEYS})

    @classmethod
    def from_dataset(cls, dataset_config: Options) -> ReadingOptions:
        """Take the options from the `metainfo` in a dataset's config."""
        metainfo = dataset_config.get("metainfo") or {}
        return cls.from_config(metainfo.get("reading") or {})

    @classmethod
    def from_checkpoint(cls, checkpoint: Mapping[str, Any]) -> ReadingOptions:
        """Take the options with which a checkpoint's training set was read."""
        dataset_meta = checkpoint.get("meta", {}).get("dataset_meta") or {}
        return cls.from_config(dataset_meta.get("reading") or {})

    def to_dict(self, keys: tuple[str, ...] | None = None) -> dict[str, Any]:
        """Return the options that are set: all of them, or those among `keys`."""
        values = {key: getattr(self, key) for key in keys or READING_KEYS}
        return {key: value for key, value in values.items() if value is not None}

    @cached_property
    def rgb_format(self) -> RGBFormat:
        """The conversion of a file's values to 8-bit RGB."""
        return RGBFormat.parse(self.to_dict())

    @cached_property
    def pixel_format(self) -> RGBFormat | BandStats:
        """The model's input: the measured bands if there are any, and 8-bit RGB otherwise."""
        if self.band_stats:
            return BandStats(**self.band_stats)
        return self.rgb_format


READING_KEYS = tuple(field.name for field in fields(ReadingOptions))
