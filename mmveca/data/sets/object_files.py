"""Pairing of images with the files that hold their objects, and detection of their format."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from mmveca.config_tree import Options
from mmveca.console import warn_once
from mmveca.data.labels.class_lists import CLASS_LIST_FILES
from mmveca.data.labels.coco import CocoContent, is_coco_file, read_coco_objects
from mmveca.data.labels.image_names import find_listed_name, group_by_basename, select_by_path_tail
from mmveca.data.labels.polygon_files import POLYGON_SUFFIXES, is_polygon_file
from mmveca.data.labels.voc import is_other_xml
from mmveca.data.pixels import listing
from mmveca.data.pixels.exclusion import parse_patterns
from mmveca.data.sets import pairing
from mmveca.data.sets.pairing import PairedFiles
from mmveca.errors import DataError, format_truncated_list

# The formats that have one text file for each image. Of those with equally many, the first is read.
SUFFIXES_BY_FORMAT = {
    "yolo": (".txt",),
    "polygons": tuple(suffix for suffix in POLYGON_SUFFIXES if suffix != ".txt"),
    "voc": (".xml",),
}
OBJECT_LABEL_SUFFIXES = (*POLYGON_SUFFIXES, ".xml")


class ObjectFiles(NamedTuple):
    """The images of a directory and their label files, by sample name.

    Attributes:
        label_format: "coco", "masks", or a key of `SUFFIXES_BY_FORMAT`.
        coco: The content of a COCO file, with only the images of `image_paths`.
    """

    label_format: str
    image_paths: dict[str, str]
    label_paths: dict[str, str]
    coco: CocoContent | None = None

    def list_paired_paths(self) -> list[str]:
        """Return the distinct paths of the label files that have an image."""
        paths = [self.label_paths[name] for name in self.image_paths if name in self.label_paths]
        return list(dict.fromkeys(paths))


def find_object_files(image_directory: str, label_path: str, reading: Options) -> ObjectFiles:
    """Pair the images with their labels. `label_path` is a directory, or one file for all images.

    Args:
        reading: The reading options, of which the suffixes and `exclude_files` apply.
    """
    name_options = (*pairing.get_suffixes(reading), parse_patterns(reading))
    if os.path.isdir(label_path):
        files = _find_text_files(image_directory, label_path, *name_options)
        if files is not None:
            return files
    image_paths, label_paths = pairing.find_labels(image_directory, label_path, *name_options)
    first_path = next(iter(label_paths.values()), "")
    if not is_polygon_file(first_path):
        return ObjectFiles("masks", image_paths, label_paths)
    if set(label_paths.values()) == {first_path} and is_coco_file(first_path):
        return _match_coco_images(first_path, image_directory, image_paths)
    return ObjectFiles("polygons", image_paths, label_paths)


def _find_text_files(
    image_directory: str,
    label_directory: str,
    img_suffix: str,
    seg_map_suffix: str,
    exclude: Sequence[str],
) -> ObjectFiles | None:
    """Return the files of the format that labels the most images, unless masks label any."""
    names = listing.list_files(label_directory)
    # YOLO needs no file for an image without objects, so its directory may be empty.
    is_yolo = all(name.lower().endswith(".txt") for name in names)
    names = listing.list_images(label_directory, OBJECT_LABEL_SUFFIXES, exclude)
    names = [name for name in names if os.path.basename(name) not in CLASS_LIST_FILES]
    if not (names or is_yolo):
        return None
    with suppress(DataError):
        name_options = (img_suffix, seg_map_suffix, exclude)
        if pairing.find_masks(image_directory, label_directory, *name_options).has_pairs:
            return None
    image_paths = pairing.find_images(image_directory, img_suffix, exclude)
    paths_by_format = {}
    for label_format, suffixes in SUFFIXES_BY_FORMAT.items():
        format_names = [name for name in names if name.lower().endswith(suffixes)]
        paths = pairing.index_by_name(label_directory, format_names, seg_map_suffix)
        if len(format_names) == 1 and any(map(is_coco_file, paths.values())):
            paths = {}
        paths_by_format[label_format] = paths
    xml_paths = list(paths_by_format["voc"].values())
    if xml_paths and all(map(is_other_xml, xml_paths)):
        warn_once(f"The XML files in {label_directory} are not Pascal VOC's, so they are not read.")
        del paths_by_format["voc"]

    label_format = max(
        paths_by_format, key=lambda key: len(image_paths.keys() & paths_by_format[key])
    )
    files = PairedFiles(image_paths, paths_by_format[label_format])
    if not (files.has_pairs or is_yolo):
        return None
    if label_format != "yolo":
        return ObjectFiles(label_format, *files)
    # An image that is labeled only in another format is not background, so it stays unpaired.
    other_names = set().union(*paths_by_format.values()) - files.label_paths.keys()
    label_paths = pairing.add_missing_yolo_paths(files, label_directory).label_paths
    label_paths = {name: path for name, path in label_paths.items() if name not in other_names}
    return ObjectFiles("yolo", image_paths, label_paths)


def _match_coco_images(path: str, directory: str, image_paths: dict[str, str]) -> ObjectFiles:
    """Keep the images that both the COCO file and `directory` have, and set each `file_name`."""
    content = read_coco_objects(path)
    listed_names = {listing.normalize_name(image["file_name"]) for image in content["images"]}
    file_names = {name: os.path.relpath(path, directory) for name, path in image_paths.items()}
    sample_names = {
        listing.normalize_name(file_name): name
        for name, file_name in file_names.items()
        if listing.normalize_name(file_name) in listed_names
    }
    names_by_basename = group_by_basename(listed_names - sample_names.keys())
    names_by_path = {os.path.abspath(path): name for name, path in image_paths.items()}
    exact_names = set(sample_names.values())
    paths_by_listed_name = defaultdict(list)
    for image_path, name in names_by_path.items():
        listed_name = find_listed_name(image_path, names_by_basename)
        if listed_name and name not in exact_names:
            paths_by_listed_name[listed_name].append(image_path)
    for listed_name, paths in paths_by_listed_name.items():
        match = select_by_path_tail(listed_name, paths)
        if match is not None:
            sample_names[listed_name] = names_by_path[match]

    images = []
    for image in content["images"]:
        name = sample_names.get(listing.normalize_name(image["file_name"]), "")
        if name:
            images.append(dict(image, file_name=file_names[name], sample_name=name))
    content["images"] = images
    matched_names = set(sample_names.values())
    unlisted_names = [name for name in image_paths if name not in matched_names]
    missing_names = sorted(listed_names - sample_names.keys())
    if images and unlisted_names:
        warn_once(
            f"{path} does not list {format_truncated_list(unlisted_names, 3)} in {directory}, so "
            "they are unused."
        )
    if images and missing_names:
        warn_once(
            f"{path} lists {format_truncated_list(missing_names, 3)}, which are not in {directory} "
            "or are excluded."
        )
    if not images:
        return ObjectFiles("coco", image_paths, {}, content)
    image_paths = {name: path for name, path in image_paths.items() if name in matched_names}
    return ObjectFiles("coco", image_paths, dict.fromkeys(image_paths, path), content)
