"""Generated data with the image sizes and the label density of ADE20K, COCO and ImageNet."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config
from PIL import Image, ImageDraw

from mmveca.config.derived import list_class_count_paths
from mmveca.config_tree import (
    SPLITS,
    get_nested_value,
    get_type_name,
    iter_nested_dicts,
    list_datasets,
)
from mmveca.errors import OptionError
from mmveca.files import write_json
from mmveca.tasks import get_task

SIZES = {  # width and height
    "segmentation": [(683, 512), (256, 256), (683, 512), (512, 683), (768, 512), (400, 300)],
    "detection": [(640, 480), (640, 427), (480, 640), (640, 480), (500, 375), (427, 640)],
    "classification": [(500, 375), (500, 333), (375, 500)],
}
SIZES["distillation"] = SIZES["classification"]
DISTINCT_IMAGES = 48  # the other files are copies of these
MEAN_OBJECT_COUNT = 7
DEFAULT_CLASS_COUNT = 10  # for a config that takes its classes from the data
Shape = tuple[int, list[float]]  # a class, and a polygon as x, y, x, y, ...


def use_generated_data(cfg: Config, directory: Path, image_counts: dict[str, int]) -> None:
    """Write `image_counts` images for `train` and `val`, and point the config's loaders at them."""
    task = get_task(cfg).name
    if task not in SIZES:
        raise OptionError(f"No data can be generated for {task}. Add --data-root DIR.")
    counts = [get_nested_value(cfg, key_path) for key_path in list_class_count_paths(cfg)]
    class_count = len(cfg.get("class_names") or ()) or next(filter(None, counts), None)
    class_names = [f"class_{index:04d}" for index in range(class_count or DEFAULT_CLASS_COUNT)]
    if "class_names" in cfg:
        cfg.class_names = class_names
    write_split = dict(segmentation=_write_masks, detection=_write_coco).get(task, _write_classes)
    for split, image_count in image_counts.items():
        images = _write_images(directory / split, SIZES[task], image_count, len(class_names))
        options = write_split(directory / split, images, class_names)
        for loader_split in SPLITS[:1] if split == "train" else SPLITS[1:]:
            for dataset in list_datasets(cfg, loader_split):
                _replace_source(dataset, options, class_names)
    for metric in iter_nested_dicts([cfg.get("val_evaluator"), cfg.get("test_evaluator")]):
        if metric.get("ann_file"):
            metric["ann_file"] = str(directory / "val" / "labels.json")


def _replace_source(dataset: Any, options: dict[str, Any], class_names: list[str]) -> None:
    if "with_label" in options:  # ImageNet's own class would expect its own directories
        dataset.pop("split", None)
    elif "ADE20K" in get_type_name(dataset):
        class_names = []  # the same number, under its own names
    dataset.update(options)
    if class_names:
        dataset["metainfo"] = dict(classes=class_names)


def _write_images(
    directory: Path, sizes: list[tuple[int, int]], image_count: int, class_count: int
) -> Iterator[tuple[Path, tuple[int, int], list[Shape]]]:
    """Write JPEG files, and yield each one's path, size and shapes."""
    (directory / "images").mkdir(parents=True)
    random = np.random.default_rng(list(directory.name.encode()))
    originals: list[tuple[Path, tuple[int, int], list[Shape]]] = []
    for index in range(image_count):
        path = directory / "images" / f"{index}.jpg"
        if index < DISTINCT_IMAGES:
            size = sizes[index % len(sizes)]
            object_count = 1 + random.poisson(MEAN_OBJECT_COUNT - 1)
            shapes = [_draw_shape(random, size, class_count) for _ in range(object_count)]
            texture = random.integers(0, 256, (size[1] // 8, size[0] // 8, 3), np.uint8)
            Image.fromarray(texture).resize(size, Image.Resampling.BICUBIC).save(path)
            originals.append((path, size, shapes))
        else:
            shutil.copyfile(originals[index % DISTINCT_IMAGES][0], path)
        yield path, *originals[index % DISTINCT_IMAGES][1:]


def _draw_shape(random: np.random.Generator, size: tuple[int, int], class_count: int) -> Shape:
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    radii = np.exp(random.uniform(np.log(0.03), np.log(0.4))) * random.uniform(0.7, 1, (24, 1))
    points = random.uniform(0.2, 0.8, 2) + radii * np.stack((np.cos(angles), np.sin(angles)), 1)
    return int(random.integers(class_count)), (points.clip(0, 1) * size).round(1).ravel().tolist()


def _write_masks(directory: Path, images: Any, class_names: list[str]) -> dict[str, Any]:
    """Labels stay below the class count, and so hold with or without `reduce_zero_label`."""
    (directory / "masks").mkdir(parents=True)
    for index, (path, size, shapes) in enumerate(images):
        mask_path = directory / "masks" / f"{path.stem}.png"
        if index >= DISTINCT_IMAGES:
            shutil.copyfile(mask_path.with_stem(str(index % DISTINCT_IMAGES)), mask_path)
            continue
        mask = Image.new("L", size)
        draw = ImageDraw.Draw(mask)
        draw.rectangle((0, 0, size[0], size[1] // 2), 1)
        for label, polygon in shapes:
            draw.polygon(polygon, label)
        mask.save(mask_path)
    return dict(data_root=str(directory), data_prefix=dict(img_path="images", seg_map_path="masks"))


def _write_coco(directory: Path, images: Any, class_names: list[str]) -> dict[str, Any]:
    entries = []
    annotations: list[dict[str, Any]] = []
    for index, (path, size, shapes) in enumerate(images):
        entries.append(dict(id=index, file_name=path.name, width=size[0], height=size[1]))
        for label, polygon in shapes:
            points = np.reshape(polygon, (-1, 2))
            width, height = np.ptp(points, axis=0).tolist()
            annotations.append(
                dict(
                    id=len(annotations) + 1,
                    image_id=index,
                    category_id=label + 1,
                    bbox=[*points.min(axis=0).tolist(), width, height],
                    area=width * height / 2,
                    iscrowd=0,
                    segmentation=[polygon],
                )
            )
    categories = [dict(id=label + 1, name=name) for label, name in enumerate(class_names)]
    content = dict(images=entries, annotations=annotations, categories=categories)
    write_json(directory / "labels.json", content)
    return dict(data_root=str(directory), ann_file="labels.json", data_prefix=dict(img="images/"))


def _write_classes(directory: Path, images: Any, class_names: list[str]) -> dict[str, Any]:
    lines = [f"{path.name} {shapes[0][0]}\n" for path, _, shapes in images]
    (directory / "labels.txt").write_text("".join(lines))
    return dict(
        type="CustomDataset",
        data_root=str(directory),
        ann_file="labels.txt",
        data_prefix="images",
        with_label=True,
    )
