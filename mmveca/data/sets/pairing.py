"""Pairing of images with their label files, and selection of the images that a list names.

A sample's name is its image's path relative to the image directory, without `img_suffix`.
"""

from __future__ import annotations

import os
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from mmveca.config_tree import Options
from mmveca.console import warn_once
from mmveca.data.labels.class_lists import CLASS_LIST_FILES
from mmveca.data.labels.polygon_files import POLYGON_SUFFIXES, is_polygon_file
from mmveca.data.pixels import listing
from mmveca.data.pixels.exclusion import EXCLUDE_KEY, make_pattern
from mmveca.data.pixels.listing import MissingDataError
from mmveca.data.sets.stem_suffixes import get_stem_suffix, has_mask_suffix, infer_stem_suffixes
from mmveca.errors import DataError, format_truncated_list

BOX_DETECTORS = "mmveca fit --task boxes, or faster_rcnn_veca_b_custom.py"
# By file extension: the label format's name, and what reads it, if anything does.
LABEL_FORMATS = {
    ".xml": ("Pascal VOC or CVAT", BOX_DETECTORS),
    ".csv": ("a table", None),
    ".nii": ("NIfTI", None),
    ".npy": ("NumPy", None),
    ".mat": ("MATLAB", None),
    ".kml": ("KML", None),
    ".txt": ("YOLO", BOX_DETECTORS),
    ".json": ("COCO or labelme", "upernet_veca_b_custom.py"),
    **dict.fromkeys((".geojson", ".shp", ".gpkg"), ("map polygons", "upernet_veca_b_raster.py")),
}
UNLABELED_ADVICE = (
    "To predict on images that have no labels, use `mmveca infer`, or test a segmentor with "
    "--cfg-options test_evaluator.format_only=True test_evaluator.output_dir=DIR"
)
MAX_SEARCHED_DIRECTORIES = 200


class PairedFiles(NamedTuple):
    """The paths of images and of label files, by sample name. A name may occur in only one."""

    image_paths: dict[str, str]
    label_paths: dict[str, str]

    @property
    def has_pairs(self) -> bool:
        return bool(self.image_paths.keys() & self.label_paths.keys())


@contextmanager
def suggest_other_label_formats(
    root: str | None, supported_extensions: Collection[str]
) -> Iterator[None]:
    """Extend a `MissingDataError` with advice if `root` holds labels in an unsupported format."""
    try:
        yield
    except MissingDataError as error:
        if not root:
            raise
        for extension, count in _count_extensions(root).most_common():
            if extension in LABEL_FORMATS and extension not in supported_extensions:
                format_name, config = LABEL_FORMATS[extension]
                fix = f"Use {config}" if config else "Export them as masks, GeoJSON, COCO or YOLO"
                raise DataError(
                    f"{error}\n{root} holds {count:,} {extension} file(s). If those are labels "
                    f"({format_name}), this config does not read them. {fix}."
                ) from None
        raise


def _count_extensions(root: str) -> Counter[str]:
    """Count the files under `root` by extension, without `.gz` and without GDAL's sidecars."""
    counts: Counter[str] = Counter()
    for _, _, file_names in islice(os.walk(root), MAX_SEARCHED_DIRECTORIES):
        for file_name in file_names:
            name = file_name.lower().removesuffix(".gz")
            if not name.endswith(".aux.xml"):
                counts[os.path.splitext(name)[1]] += 1
    return counts


def get_suffixes(reading: Options) -> tuple[str, str]:
    """Return `img_suffix` and `seg_map_suffix` of the reading options, with mmseg's defaults."""
    return reading.get("img_suffix", ".jpg"), reading.get("seg_map_suffix", ".png")


def find_labels(
    image_directory: str,
    label_path: str | None,
    img_suffix: str,
    seg_map_suffix: str,
    exclude: Sequence[str] = (),
) -> PairedFiles:
    """Find the images and their semantic segmentation labels, which are masks or polygons.

    Args:
        label_path: A directory, one polygon file for all images, or None for no labels.
        exclude: The patterns of `exclude_files`.
    """
    name_options = (img_suffix, seg_map_suffix, exclude)
    if not label_path:
        return find_masks(image_directory, None, *name_options)
    if os.path.isfile(label_path):
        image_paths = find_images(image_directory, img_suffix, exclude)
        return PairedFiles(image_paths, dict.fromkeys(image_paths, label_path))

    polygon_names = listing.list_images(label_path, POLYGON_SUFFIXES, exclude)
    polygon_names = [n for n in polygon_names if os.path.basename(n) not in CLASS_LIST_FILES]
    if not polygon_names:
        return _find_masks_including_jpeg(image_directory, label_path, *name_options)
    # Masks take precedence, because labelme's converter leaves its JSON files beside them.
    with suppress(DataError):
        masks = find_masks(image_directory, label_path, *name_options)
        if masks.has_pairs:
            return masks

    image_paths = find_images(image_directory, img_suffix, exclude)
    polygons = PairedFiles(image_paths, index_by_name(label_path, polygon_names, seg_map_suffix))
    if polygons.has_pairs:
        return add_missing_yolo_paths(polygons, label_path)
    non_text_names = [name for name in polygon_names if not name.endswith(".txt")]
    if len(non_text_names) == 1:  # one file labels all images
        shared_path = os.path.join(label_path, non_text_names[0])
        return PairedFiles(image_paths, dict.fromkeys(image_paths, shared_path))
    if not non_text_names:  # the text files may be notes beside JPEG masks
        with suppress(DataError):
            masks = _find_masks_including_jpeg(image_directory, label_path, *name_options)
            if masks.has_pairs:
                return masks
    return polygons


def find_masks(
    image_directory: str,
    mask_directory: str | None,
    img_suffix: str,
    seg_map_suffix: str,
    exclude: Sequence[str] = (),
) -> PairedFiles:
    """Find the images and the masks in lossless formats. The two directories may be the same."""
    image_names = listing.list_images(image_directory, exclude=exclude)
    mask_names = []
    if mask_directory:
        mask_names = listing.list_images(mask_directory, listing.MASK_SUFFIXES, exclude)
    return _pair_files(
        image_directory, image_names, mask_directory, mask_names, img_suffix, seg_map_suffix
    )


def find_images(directory: str, img_suffix: str, exclude: Sequence[str]) -> dict[str, str]:
    """Return the paths of the images in `directory`, by sample name."""
    return index_by_name(directory, listing.list_images(directory, exclude=exclude), img_suffix)


def add_missing_yolo_paths(files: PairedFiles, label_directory: str) -> PairedFiles:
    """Give every image a label path if the labels are YOLO's, where no file means no objects."""
    image_paths, label_paths = files
    paired_paths = [label_paths[name] for name in image_paths if name in label_paths]
    if not all(path.lower().endswith(".txt") for path in paired_paths):
        return files
    default_paths = {name: os.path.join(label_directory, f"{name}.txt") for name in image_paths}
    return PairedFiles(image_paths, default_paths | label_paths)


def _find_masks_including_jpeg(
    image_directory: str,
    mask_directory: str,
    img_suffix: str,
    seg_map_suffix: str,
    exclude: Sequence[str],
) -> PairedFiles:
    """Call `find_masks`, and also accept JPEG masks if some image has no lossless mask."""
    files = find_masks(image_directory, mask_directory, img_suffix, seg_map_suffix, exclude)
    if files.image_paths.keys() <= files.label_paths.keys():
        return files
    mask_names = listing.list_images(mask_directory, listing.MASK_SUFFIXES, exclude)
    lossless_stems = set(map(listing.get_stem, mask_names))
    real_image_directory = os.path.realpath(image_directory)
    real_mask_directory = os.path.realpath(mask_directory)
    stem_suffix = get_stem_suffix(seg_map_suffix)
    for name in listing.list_images(mask_directory, listing.JPEG_SUFFIXES, exclude):
        stem = listing.get_stem(name)
        is_among_images = Path(real_mask_directory, name).is_relative_to(real_image_directory)
        is_named_as_mask = stem.endswith(stem_suffix) if stem_suffix else has_mask_suffix(stem)
        if stem not in lossless_stems and (is_named_as_mask or not is_among_images):
            mask_names.append(name)
    image_names = listing.list_images(image_directory, exclude=exclude)
    return _pair_files(
        image_directory, image_names, mask_directory, mask_names, img_suffix, seg_map_suffix
    )


def _pair_files(
    image_directory: str,
    image_names: list[str],
    mask_directory: str | None,
    mask_names: list[str],
    img_suffix: str,
    seg_map_suffix: str,
) -> PairedFiles:
    """Index the files by sample name. A file that is in both lists counts as a mask only."""
    is_same_directory = bool(mask_directory and os.path.samefile(image_directory, mask_directory))
    if not get_stem_suffix(img_suffix) and not get_stem_suffix(seg_map_suffix):
        image_stem_suffix, mask_stem_suffix = infer_stem_suffixes(
            image_names, mask_names, is_same_directory, seg_map_suffix
        )
        img_suffix = image_stem_suffix + img_suffix
        seg_map_suffix = mask_stem_suffix + seg_map_suffix
    if is_same_directory and not get_stem_suffix(seg_map_suffix):
        mask_names = _select_masks_by_extension(mask_names, img_suffix, seg_map_suffix)
    mask_paths = index_by_name(mask_directory or "", mask_names, seg_map_suffix)

    absolute_mask_paths = set(map(os.path.abspath, mask_paths.values()))
    other_names = []
    for name in image_names:
        if os.path.abspath(os.path.join(image_directory, name)) not in absolute_mask_paths:
            other_names.append(name)
    image_paths = index_by_name(image_directory, other_names, img_suffix)
    if image_names and not image_paths:
        raise MissingDataError(
            f"In {image_directory}, none of {format_truncated_list(image_names, 3)} counts as an "
            f"image, with img_suffix={img_suffix!r} and seg_map_suffix={seg_map_suffix!r}. If "
            "images and masks have separate directories, name them, as in: mmveca fit DIR --images "
            "photos --labels masks. If their names differ by a suffix, set it, as in --cfg-options "
            "seg_map_suffix=_mask.png."
        )
    return PairedFiles(image_paths, mask_paths)


def _select_masks_by_extension(names: list[str], img_suffix: str, extension: str) -> list[str]:
    """Return the `names` that have the masks' `extension` and lack the images' stem suffix."""
    mask_names = [name for name in names if name.lower().endswith(extension.lower())]
    image_stem_suffix = get_stem_suffix(img_suffix)
    if not image_stem_suffix:
        return mask_names
    return [n for n in mask_names if not os.path.splitext(n)[0].endswith(image_stem_suffix)]


def index_by_name(directory: str, file_names: Iterable[str], suffix: str) -> dict[str, str]:
    """Return the paths by sample name of the files that have the stem suffix of `suffix`."""
    stem_suffix = get_stem_suffix(suffix)
    paths: dict[str, str] = {}
    for file_name in file_names:
        stem = listing.get_stem(file_name)
        if not stem.endswith(stem_suffix):
            continue
        path = os.path.join(directory, file_name)
        first_path = paths.setdefault(stem.removesuffix(stem_suffix), path)
        if first_path != path:
            raise DataError(
                f"{first_path} and {path} differ only in their suffix, so it is unclear which one "
                "to use. Remove or rename one. "
                + _format_exclusion_advice(os.path.splitext(path)[0])
            )
    return paths


def check_pairs(
    image_paths: Mapping[str, str],
    label_paths: Mapping[str, str],
    label_directory: str,
    suffixes: tuple[str, str],
    *,
    is_subset: bool = False,
) -> None:
    """Raise `MissingDataError` for images without labels, and warn of labels without an image.

    Args:
        suffixes: `img_suffix` and `seg_map_suffix`.
        is_subset: Whether a list selected the images, so that unused labels are expected.
    """
    unlabeled_paths = [path for name, path in image_paths.items() if name not in label_paths]
    if unlabeled_paths:
        _, seg_map_suffix = suffixes
        noun = "mask"
        if any(path.lower().endswith(".xml") for path in label_paths.values()):
            noun = "XML file"
        elif any(map(is_polygon_file, label_paths.values())):
            noun = "label file"
        raise MissingDataError(
            f"No {noun} in {label_directory} for {format_truncated_list(unlabeled_paths)}. "
            + _format_pairing_advice(image_paths, label_paths, seg_map_suffix)
        )
    unused_paths = [path for name, path in label_paths.items() if name not in image_paths]
    if unused_paths and not is_subset:
        warn_once(
            f"These labels have no image, and are unused: {format_truncated_list(unused_paths)}"
        )


def _format_pairing_advice(
    image_paths: Mapping[str, str], label_paths: Mapping[str, str], seg_map_suffix: str
) -> str:
    """Return the fix for unlabeled images. A `seg_map_suffix` is advised only if it pairs all."""
    unlabeled_names = [name for name in image_paths if name not in label_paths]
    first_name = unlabeled_names[0]
    current_suffix = get_stem_suffix(seg_map_suffix)
    paths_by_stem = {name + current_suffix: path for name, path in label_paths.items()}
    for stem, path in paths_by_stem.items():
        if stem == first_name or not stem.startswith(first_name):
            continue
        stem_suffix = stem.removeprefix(first_name)
        if all(name + stem_suffix in paths_by_stem for name in image_paths):
            option = shlex.quote(f"seg_map_suffix={stem_suffix}{os.path.splitext(path)[1]}")
            return f"The labels' names have an additional suffix, so add --cfg-options {option}"
    advice = "Give each image a label file of the same name and subdirectory."
    if len(unlabeled_names) == len(image_paths):
        return f"{advice} {UNLABELED_ADVICE}"
    return f"{advice} Or remove the image. {_format_exclusion_advice(image_paths[first_name])}"


def _format_exclusion_advice(path: str) -> str:
    option = shlex.quote(f"{EXCLUDE_KEY}={make_pattern(path)}")
    return f"To exclude the file instead, add --cfg-options {option}"


def select_listed_images(
    names: Collection[str], list_path: str, excluded_files: Iterable[str] = ()
) -> list[str]:
    """Return the sample `names` that the text file `list_path` lists, in the file's order.

    Args:
        excluded_files: Paths relative to the image directory. The file may list these, and they
            are skipped.
    """
    excluded_names = set(map(listing.get_stem, excluded_files)) - set(names)
    names_by_basename: dict[str, list[str]] = defaultdict(list)
    for name in {*names, *excluded_names}:
        names_by_basename[os.path.basename(name)].append(name)
    selected_names = []
    unmatched_lines = []
    for line in dict.fromkeys(listing.read_lines(list_path)):
        match = _match_list_entry(line, names_by_basename)
        if match is None:
            unmatched_lines.append(line)
        elif match not in excluded_names:
            selected_names.append(match)
    if unmatched_lines:
        raise DataError(
            f"{list_path} lists {format_truncated_list(unmatched_lines)}, which the image "
            "directory lacks or holds more than once. Add the images, or remove them from the list."
        )
    return list(dict.fromkeys(selected_names))


def _match_list_entry(line: str, names_by_basename: Mapping[str, list[str]]) -> str | None:
    """Return the one sample name that `line` gives, as a name or as a path, or else None."""
    line = listing.normalize_name(line).replace("\\", "/")
    first_column = line.split()[0]  # a mask's path may follow the image's
    for entry in (line, listing.get_stem(line), listing.get_stem(first_column)):
        candidates = names_by_basename.get(os.path.basename(entry), [])
        if entry in candidates:
            return entry
        suffix_matches = [name for name in candidates if f"/{entry}".endswith(f"/{name}")]
        matches = suffix_matches or candidates
        if len(matches) == 1:
            return matches[0]
    return None
