"""mmdet's COCO dataset, with validated files and with categories matched to classes by name."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

from mmdet.datasets import CocoDataset
from mmdet.datasets.api_wrappers import COCO
from mmengine.registry import DATASETS

from mmveca.config_tree import Options, Pipeline, Sample
from mmveca.console import get_logger, redirect_stdout_to_log
from mmveca.data.labels.class_lists import normalize_class_name
from mmveca.data.labels.coco import CocoContent, get_category_ids, get_category_names, read_coco
from mmveca.data.pixels.listing import MissingDataError, normalize_name
from mmveca.data.pixels.opening import open_image
from mmveca.data.pixels.pages import split_page_suffix
from mmveca.data.pixels.reading_options import ReadingOptions
from mmveca.data.sets.annotation_sources import get_annotation_source, read_source
from mmveca.data.sets.check import CheckableDataset
from mmveca.data.sets.mixins import ReadingOptionsMixin
from mmveca.data.sets.object_files import OBJECT_LABEL_SUFFIXES
from mmveca.data.sets.pairing import suggest_other_label_formats
from mmveca.data.sets.transforms import LoadPhoto, PackScene, check_annotated_size
from mmveca.errors import DataError, format_truncated_list

INFER_ADVICE = "To predict on images without labels, run `mmveca infer CHECKPOINT IMAGES`."
MAX_CHECKED_WINDOWS = 4  # of an image, in the quick data check
MAX_MASK_PIXELS = 2**32 - 1  # pycocotools counts an image's pixels in 32 bits


class NameMatchedCoco(COCO):
    """A COCO API whose `get_cat_ids` follows the order of the requested names, not the file's.

    Args:
        content: The annotations, if they are already read. `path` then serves only for messages.
        allow_missing_classes: Whether a class that the file does not list gets the id None.
    """

    def __init__(
        self, path: str, content: CocoContent | None = None, allow_missing_classes: bool = False
    ) -> None:
        super().__init__()
        self.path = path
        self.dataset = content or read_coco(path)
        self.allow_missing_classes = allow_missing_classes
        with redirect_stdout_to_log():
            self.createIndex()
        # mmdet's aliases still refer to the empty indices from before `createIndex`.
        self.img_ann_map = self.imgToAnns
        self.cat_img_map = self.catToImgs

    def get_cat_ids(self, cat_names: Sequence[str] = (), **_filters: object) -> list[Any]:
        return get_category_ids(self.dataset, cat_names, self.path, self.allow_missing_classes)


@DATASETS.register_module()
class CheckedCocoDataset(ReadingOptionsMixin, CocoDataset, CheckableDataset):
    """A `CocoDataset` whose `ann_file` may be any labels that `read_source` reads.

    If a transform has `reads_windows = True`, the data check decodes only windows of an image.

    Args:
        part: The index among concatenated datasets, which the resolver sets for evaluation.
        image_list: A text file under `data_root` that selects the images.
        names: The stems of the images to use, instead of `image_list`.
        ground: `dict(grid=, cells=)`, to divide one raster between splits. Only the objects whose
            box center is in those cells are kept. Each sample has it as `split_cells`.
    """

    histogram_unit = "objects"

    def __init__(
        self,
        pipeline: Pipeline = (),
        part: int | None = None,
        image_list: str | None = None,
        names: Sequence[str] = (),
        ground: Options | None = None,
        **options: Any,
    ) -> None:
        options.setdefault("ann_file", "")
        self.source = get_annotation_source(
            dict(options, part=part, image_list=image_list, names=names, ground=ground)
        )
        self.split_cells = ground
        self.image_paths_by_stem: dict[str, str] = {}
        self.reading = ReadingOptions.from_dataset(options)
        # `filter_data` logs these, so that counting objects with `load_data_list` stays silent.
        self._warnings: list[str] = []
        self._directory_entries: dict[str, dict[str, str]] = {}
        self.needs_masks = any(
            isinstance(transform, dict) and transform.get("with_mask") for transform in pipeline
        )
        super().__init__(pipeline=pipeline, **options)
        if len(self._metainfo["palette"]) < len(self._metainfo["classes"]):
            # The inherited palette has COCO's 80 colors. Without one, mmdet generates colors.
            del self._metainfo["palette"]

    def COCOAPI(self, path: str) -> NameMatchedCoco:  # noqa: N802
        """Read the annotations. `CocoDataset.load_data_list` calls this attribute."""
        with suggest_other_label_formats(self.data_root, OBJECT_LABEL_SUFFIXES):
            if self.test_mode and not os.path.exists(path):
                raise MissingDataError(
                    f"{path} cannot be read (No such file or directory). Put the annotations "
                    f"there, or check --data-root and the dataset's paths. {INFER_ADVICE}"
                )
            content = read_source(**{**self.source, "ann_file": path})
        for image in content["images"]:
            image_path = os.path.join(self.data_prefix["img"], image["file_name"])
            self.image_paths_by_stem[image["sample_name"]] = split_page_suffix(image_path)[0]
        coco = NameMatchedCoco(path, content, allow_missing_classes=self.test_mode)
        self._warnings = self._check_objects(coco)
        return coco

    def _check_objects(self, coco: NameMatchedCoco) -> list[str]:
        """Return warnings about unused objects and classes. Reject a training set without any."""
        classes = self._metainfo["classes"]
        category_ids = coco.get_cat_ids(classes)
        usable_counts, dropped_counts = self._count_objects(coco.dataset, category_ids)
        summary = "; ".join(f"{count:,} {cause}" for cause, count in dropped_counts.items())
        if not usable_counts and not self.test_mode:
            raise DataError(
                f"{coco.path} has no objects to train on ({summary or 'it has no annotations'}). "
                "Annotate objects of the config's classes, with iscrowd=0."
            )

        warnings = []
        normalized_classes = set(map(normalize_class_name, classes))
        category_names = get_category_names(coco.dataset)
        other_names = [name for name in category_names if name not in normalized_classes]
        if other_names:
            warnings.append(
                f"In {coco.path}, these categories are not among the classes: "
                f"{format_truncated_list(other_names)}"
            )
        if dropped_counts:
            warnings.append(f"In {coco.path}, these are dropped or ignored: {summary}.")
        empty_classes = []
        for name, category_id in zip(classes, category_ids, strict=True):
            if category_id not in usable_counts:
                empty_classes.append(name)
        if empty_classes:
            effect = ", and are not scored" if self.test_mode else ""
            warnings.append(
                f"In {coco.path}, these classes have no objects{effect}: "
                f"{format_truncated_list(empty_classes, 20)}"
            )
        return warnings

    def _count_objects(
        self, content: CocoContent, category_ids: Sequence[Any]
    ) -> tuple[Counter[Any], Counter[str]]:
        """Count the usable objects by category id, and the dropped or ignored ones by cause."""
        selected_ids = set(category_ids)
        usable_counts: Counter[Any] = Counter()
        dropped_counts: Counter[str] = Counter(content["dropped_counts"])
        for annotation in content["annotations"]:
            _, _, width, height = annotation["bbox"]
            if annotation["category_id"] not in selected_ids:
                dropped_counts["objects of other classes"] += 1
            elif annotation["iscrowd"]:
                dropped_counts["objects marked iscrowd or ignore"] += 1
            elif min(width, height) < 1 and not self.test_mode:
                dropped_counts["objects less than a pixel across"] += 1
            else:
                usable_counts[annotation["category_id"]] += 1
        return usable_counts, dropped_counts

    def parse_data_info(self, raw_data_info: Sample) -> Sample:
        sample = super().parse_data_info(raw_data_info)
        path = sample["img_path"]
        sample["img_path"] = self._resolve_unicode_path(path)
        sample["split_cells"] = self.split_cells
        if self.needs_masks and sample["height"] * sample["width"] > MAX_MASK_PIXELS:
            raise DataError(
                f"{path} has more than the {MAX_MASK_PIXELS:,} pixels that COCO's masks can "
                "address. Cut it into tiles, or train on boxes."
            )
        if self.needs_masks and any("mask" not in instance for instance in sample["instances"]):
            raise DataError(
                f"In {self.ann_file}, an object of {path} has no segmentation, which Mask R-CNN "
                "needs. Export masks with the boxes, or use mmveca fit --task boxes or "
                "faster_rcnn_veca_b_custom.py."
            )
        return sample

    def _resolve_unicode_path(self, path: str) -> str:
        """Return the existing path that differs from `path` only in its Unicode normalization."""
        if path.isascii() or os.path.exists(path):
            return path
        directory, name = os.path.split(path)
        directory = self._resolve_unicode_path(directory)
        if directory not in self._directory_entries:
            entries = []
            if os.path.isdir(directory or "."):
                entries = os.listdir(directory or ".")
            self._directory_entries[directory] = {normalize_name(entry): entry for entry in entries}
        actual_name = self._directory_entries[directory].get(normalize_name(name), name)
        return os.path.join(directory, actual_name)

    def filter_data(self) -> list[Sample]:
        """Apply `filter_cfg`, and log what loading and filtering have dropped."""
        for warning in self._warnings:
            get_logger().warning(warning)
        self._directory_entries.clear()
        samples = super().filter_data()
        if not samples:
            raise DataError(
                f"No image in {self.ann_file} passes filter_cfg={dict(self.filter_cfg)}, so this "
                "split is empty. Annotate objects of the config's classes."
            )
        filtered_count = len(self.data_list) - len(samples)
        if filtered_count > 0:
            get_logger().warning(
                f"filter_cfg={dict(self.filter_cfg)} drops {filtered_count:,} of the "
                f"{len(self.data_list):,} images in {self.ann_file}."
            )
        background_count = sum(not sample["instances"] for sample in samples)
        if background_count and not self.test_mode:
            get_logger().info(
                f"In {self.ann_file}, {background_count:,} of {len(samples):,} images have no "
                "objects, and train as background."
            )
        return samples

    @property
    def _reads_windows(self) -> bool:
        return any(
            isinstance(transform, PackScene) or getattr(transform, "reads_windows", False)
            for transform in self.pipeline.transforms
        )

    def read_labels(self, index: int) -> Counter[int]:
        sample = self.get_data_info(index)
        if self._reads_windows or self.reading.band_stats:
            self._check_windows(sample)
        else:
            LoadPhoto()(sample)
        return Counter(instance["bbox_label"] for instance in sample["instances"])

    def _check_windows(self, sample: Sample) -> None:
        """Check the size of an image that may exceed the pixel limit, and decode some windows."""
        pixel_format = self.reading.pixel_format
        max_windows = None if self.reads_all_windows else MAX_CHECKED_WINDOWS
        with open_image(sample["img_path"], pages=pixel_format.pages) as raster:
            check_annotated_size(sample, raster.geometry)
            reader = pixel_format.create_reader(raster)
            for window in raster.sample_windows(max_windows):
                reader.read(window)
