"""Segmentation datasets that pair images with masks or polygons, and check their files."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from mmengine.registry import DATASETS
from mmseg.datasets import ADE20KDataset, BaseSegDataset

from mmveca.config_tree import Pipeline, Sample, get_type_name, iter_nested_dicts
from mmveca.console import warn_once
from mmveca.data.labels.colors import IGNORE_INDEX, check_palettes, pack_colors
from mmveca.data.labels.masks import LabelTable, make_lossy_mask_error
from mmveca.data.labels.opening import open_labels
from mmveca.data.labels.polygon_files import POLYGON_SUFFIXES
from mmveca.data.labels.polygons import PolygonReader
from mmveca.data.pixels import listing
from mmveca.data.pixels.exclusion import parse_patterns
from mmveca.data.pixels.opening import list_slice_suffixes, open_image
from mmveca.data.pixels.raster import MAX_SAMPLE_WINDOWS, ImageGeometry, Window
from mmveca.data.pixels.reading_options import SUFFIX_KEYS, ReadingOptions
from mmveca.data.sets.check import CheckableDataset
from mmveca.data.sets.mixins import ReadingOptionsMixin
from mmveca.data.sets.pairing import (
    UNLABELED_ADVICE,
    check_pairs,
    find_labels,
    select_listed_images,
    suggest_other_label_formats,
)
from mmveca.data.sets.transforms import LoadPhoto, PackScene
from mmveca.errors import DataError, OptionError, format_truncated_list

# If no value in `class_colors` exceeds this, they are indices, and too dark for a palette.
MAX_INDEX_LIKE_COLOR = 63
LOAD_CROP_MESSAGE = (
    "LoadCrop works only in a RasterSegDataset, which provides band_stats. Base the config on "
    "upernet_veca_b_raster.py, which also accepts RGB images."
)


@DATASETS.register_module()
class CheckedSegDataset(ReadingOptionsMixin, BaseSegDataset, CheckableDataset):
    """Pairs each image with the mask or the polygon file of the same stem, whatever its suffix.

    It takes `BaseSegDataset`'s options, and adds `reading` and `label_table` to each sample.

    Args:
        names: The stems of the images to use, like the list in an `ann_file`.
        with_labels: If False, no labels are read, as for a `format_only` evaluator.
    """

    histogram_unit = "pixels"
    TRANSFORM_REPLACEMENTS: ClassVar[Mapping[str, str]] = {
        "LoadImageFromFile": "LoadPhoto",
        "LoadAnnotations": "LoadMask",
    }
    supports_load_crop = False

    def __init__(
        self,
        pipeline: Pipeline = (),
        reduce_zero_label: bool = False,
        names: Sequence[str] = (),
        with_labels: bool = True,
        **options: Any,
    ) -> None:
        classes = self.METAINFO.get("classes") or (options.get("metainfo") or {}).get("classes")
        if not classes or not 1 < len(classes) <= IGNORE_INDEX - reduce_zero_label:
            raise DataError(
                f"Segmentation needs 2 to {IGNORE_INDEX} classes, including the background. List "
                "them in class_names, in the order of the masks' values."
            )
        self._check_pipeline(pipeline, reduce_zero_label)
        self.names = names
        self.with_labels = with_labels
        self.reading = ReadingOptions.from_dataset(options)
        self.exclude_files = parse_patterns(self.reading.to_dict())
        self.label_table = LabelTable(classes, reduce_zero_label, self.reading)
        # `read_labels` fills in these two, and `compute_histogram` checks them.
        self._has_polygons_by_index: dict[int, bool] = {}
        self.path_by_palette_entry: dict[tuple[int, int], str] = {}

        options.update(self.reading.to_dict(SUFFIX_KEYS))
        palette = self._get_mask_palette()
        if palette and "palette" not in options["metainfo"]:
            options["metainfo"] = {**options["metainfo"], "palette": palette}
        super().__init__(pipeline=pipeline, reduce_zero_label=reduce_zero_label, **options)

    def _check_pipeline(self, pipeline: Pipeline, reduce_zero_label: bool) -> None:
        """Raise now for a transform that would fail, or be ignored, on this dataset's samples."""
        for transform in iter_nested_dicts(pipeline):
            type_name = get_type_name(transform)
            if type_name == "LoadCrop" and not self.supports_load_crop:
                raise OptionError(LOAD_CROP_MESSAGE)
            transform_value = transform.get("reduce_zero_label")
            if type_name == "LoadMask" and transform_value not in (None, bool(reduce_zero_label)):
                raise DataError(
                    f"reduce_zero_label is {bool(reduce_zero_label)} in the dataset, and "
                    f"{transform_value} in its LoadMask or LoadAnnotations. Set it in the dataset "
                    "alone."
                )

    def _get_mask_palette(self) -> list[Any] | None:
        """Return each class's color in `class_colors`, if those colors suit an overlay."""
        color_table = self.label_table.color_table
        if not color_table:
            return None
        colors = color_table.palette
        if max(map(max, colors.values()), default=0) <= MAX_INDEX_LIKE_COLOR:
            return None
        return [colors.get(label, [0, 0, 0]) for label in range(len(self.label_table.classes))]

    def get_data_info(self, idx: int) -> Sample:
        sample = super().get_data_info(idx)
        sample["label_table"] = self.label_table
        return sample

    def load_data_list(self) -> list[Sample]:
        with suggest_other_label_formats(self.data_root, POLYGON_SUFFIXES):
            file_samples = self._list_file_samples()
        samples = []
        for sample in file_samples:
            samples += self._split_into_slices(sample)
        return samples

    def _list_file_samples(self) -> list[Sample]:
        """Return one sample for each image file, with the path of its labels if they are read."""
        image_directory = self.data_prefix["img_path"]
        label_directory = self.data_prefix.get("seg_map_path") if self.with_labels else None
        has_no_labels = label_directory and not os.path.exists(label_directory)
        if has_no_labels and os.path.isdir(image_directory):
            raise listing.MissingDataError(
                f"{label_directory} does not exist, so the images in {image_directory} have no "
                f"labels. Lay the data out as in docs/own-data.md. {UNLABELED_ADVICE}"
            )
        suffixes = (self.img_suffix, self.seg_map_suffix)
        image_paths, label_paths = find_labels(
            image_directory, label_directory, *suffixes, self.exclude_files
        )
        is_subset = bool(self.names or os.path.isfile(self.ann_file))
        if is_subset:
            excluded = listing.list_excluded_files(image_directory, self.exclude_files)
            stems = self.names or select_listed_images(image_paths, self.ann_file, excluded)
            image_paths = {stem: image_paths[stem] for stem in stems}
        elif self.ann_file and not os.path.isdir(self.ann_file):
            raise listing.MissingDataError(
                f"{self.ann_file} does not exist. Check the dataset's ann_file."
            )
        if not image_paths:
            raise listing.make_empty_split_error(image_directory)
        self.image_paths_by_stem = image_paths

        if label_directory:
            check_pairs(image_paths, label_paths, label_directory, suffixes, is_subset=is_subset)
            used_paths = [label_paths[stem] for stem in image_paths]
            lossy_paths = [path for path in used_paths if listing.is_lossy(path)]
            if lossy_paths and self.label_table.threshold is None:
                raise make_lossy_mask_error(lossy_paths)
        samples = []
        for stem, image_path in image_paths.items():
            sample: Sample = dict(
                label_map=self.label_map,
                reduce_zero_label=self.reduce_zero_label,
                img_path=image_path,
                seg_fields=[],
            )
            if label_directory:
                sample["seg_map_path"] = label_paths[stem]
            samples.append(sample)
        return samples

    def _split_into_slices(self, sample: Sample) -> list[Sample]:
        """Return one sample for each slice of a multi-page file, or the sample alone."""
        image_path = sample["img_path"]
        label_path = sample.get("seg_map_path")
        suffixes = list_slice_suffixes(image_path, self.reading.image_pages)
        if not label_path:
            return [dict(sample, img_path=image_path + suffix) for suffix in suffixes]
        label_suffixes = list_slice_suffixes(label_path, self.reading.image_pages)
        if label_suffixes != suffixes:
            raise DataError(
                f"{image_path} has {len(suffixes)} slice(s), and {label_path} has "
                f"{len(label_suffixes)}. Give each slice a page of labels."
            )
        return [
            dict(sample, img_path=image_path + suffix, seg_map_path=label_path + suffix)
            for suffix in suffixes
        ]

    def read_labels(self, index: int) -> Counter[int]:
        if any(isinstance(transform, PackScene) for transform in self.pipeline.transforms):
            return self._read_labels_by_windows(index)
        sample = LoadPhoto()(self.get_data_info(index))
        return self._count_values(index, sample["geometry"], [Window(0, 0, *sample["ori_shape"])])

    def _read_labels_by_windows(self, index: int) -> Counter[int]:
        """Decode windows of the image, and count the label file's values in the same windows."""
        pixel_format = self.reading.pixel_format
        max_windows = None if self.reads_all_windows else MAX_SAMPLE_WINDOWS
        with open_image(self.get_data_info(index)["img_path"], pages=pixel_format.pages) as raster:
            reader = pixel_format.create_reader(raster)
            windows = list(raster.sample_windows(max_windows))
            for window in windows:
                reader.read(window)
        return self._count_values(index, raster.geometry, windows)

    def _count_values(
        self, index: int, geometry: ImageGeometry, windows: list[Window]
    ) -> Counter[int]:
        """Return the pixel count of each stored value in `windows` of a sample's labels."""
        path = self.get_data_info(index).get("seg_map_path")
        if not path:
            return Counter()
        with open_labels(path, geometry, self.label_table) as label_reader:
            if isinstance(label_reader, PolygonReader):
                self._check_polygon_file(index, label_reader)
            counts = label_reader.count_values(windows)
        self._record_palette(label_reader.path, label_reader.palette, counts)
        return counts

    def _check_polygon_file(self, index: int, reader: PolygonReader) -> None:
        """Check that a file's polygons can be assigned to images, and record if this has any."""
        has_polygons = reader.check_polygons()
        is_empty = all(shape is None for shape in reader.polygon_file.shapes)
        if reader.image_polygon_indices is not None or is_empty:
            return  # The file itself lists this image's polygons.
        next_path = self.get_data_info((index + 1) % len(self))["seg_map_path"]
        is_shared = next_path == reader.path
        if len(self) > 1 and is_shared and not reader.uses_map_coordinates:
            raise reader.make_shared_file_error()
        if not has_polygons and not is_shared:
            raise _make_no_overlap_error(reader.path, reader.image.name)
        self._has_polygons_by_index[index] = has_polygons

    def _check_polygon_overlap(self) -> None:
        """Warn about images that no polygon overlaps, and raise if that is all of them."""
        empty_samples = [
            self.get_data_info(index)
            for index, has_polygons in sorted(self._has_polygons_by_index.items())
            if not has_polygons
        ]
        if not empty_samples:
            return
        label_path = empty_samples[0]["seg_map_path"]
        image_paths = [sample["img_path"] for sample in empty_samples]
        if len(empty_samples) == len(self._has_polygons_by_index):
            raise _make_no_overlap_error(label_path, image_paths[0])
        warn_once(f"No polygon of {label_path} lies on {format_truncated_list(image_paths, 3)}.")

    def _record_palette(self, path: str, palette: np.ndarray | None, counts: Counter[int]) -> None:
        """Record the color of each index in use, so that the masks' palettes can be compared."""
        if palette is None or self.label_table.color_table is not None:
            return
        for palette_index in counts.keys() & range(len(palette)):
            color_code = int(pack_colors(palette[palette_index]))
            self.path_by_palette_entry.setdefault((palette_index, color_code), path)

    def _check_binary_masks(self, value_counts: dict[int, Counter[int]]) -> None:
        """Raise for masks of only 0 and 255, whose foreground would be taken as ignored."""
        table = self.label_table
        if table.color_table or table.void_values or table.threshold:
            return
        binary_values = {0, IGNORE_INDEX}
        for counts in value_counts.values():
            if IGNORE_INDEX in counts and set(counts) - binary_values:
                return  # 255 beside other labels shows that this dataset uses it for "ignore".
        binary_paths = [
            self.get_data_info(index)["seg_map_path"]
            for index, counts in value_counts.items()
            if set(counts) == binary_values
        ]
        if binary_paths:
            classes = self.metainfo["classes"]
            raise DataError(
                f"{format_truncated_list(binary_paths, 3)}: only the values 0 and 255. 255 means "
                "ignore, so the foreground would be lost. Save it as 1, or put this in your "
                "config:\n"
                f"    class_colors = {{0: {classes[0]!r}, 255: {classes[1]!r}}}\n"
                "If 255 does mean ignore here, set label_void=255."
            )

    def compute_histogram(self, value_counts: dict[int, Counter[int]]) -> dict[str, int]:
        check_palettes(self.path_by_palette_entry)
        self._check_polygon_overlap()
        self._check_binary_masks(value_counts)
        label_counts: dict[int, Counter[int]] = {}
        for index, counts in value_counts.items():
            label_counts[index] = Counter()
            for value, count in counts.items():
                label = self.label_table.map_value_to_label(value, self.label_map)
                label_counts[index][label] += count
        return super().compute_histogram(label_counts)


def _make_no_overlap_error(label_path: str, image_path: str) -> DataError:
    return DataError(
        f"No polygon of {label_path} lies on {image_path}. Check that both declare the right CRS. "
        "GeoJSON without a CRS is in longitude and latitude, or in pixels if the image has no CRS."
    )


@DATASETS.register_module()
class CheckedADE20KDataset(CheckedSegDataset):
    """`CheckedSegDataset` with ADE20K's 150 classes, where the value 0 is unlabeled."""

    METAINFO = ADE20KDataset.METAINFO

    def __init__(self, reduce_zero_label: bool = True, **options: Any) -> None:
        super().__init__(reduce_zero_label=reduce_zero_label, **options)
