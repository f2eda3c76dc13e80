"""The mixin through which a dataset passes its reading options to its transforms."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

from mmveca.config_tree import Sample
from mmveca.data.pixels.reading_options import ReadingOptions


class ReadingOptionsMixin:
    """Adds `reading` to each sample. It goes before mmengine's dataset in a class's bases.

    Attributes:
        reading: Set by the dataset, from `ReadingOptions.from_dataset`.
        TRANSFORM_REPLACEMENTS: For each stock transform that ignores `reading`, the type that the
            resolver puts in its place. The dataset itself runs its pipeline as written.
    """

    TRANSFORM_REPLACEMENTS: ClassVar[Mapping[str, str]] = {"LoadImageFromFile": "LoadPhoto"}
    reading: ReadingOptions

    def get_data_info(self, idx: int) -> Sample:
        sample = super().get_data_info(idx)  # type: ignore[misc]
        sample["reading"] = self.reading
        return sample
