"""A generated segmentation dataset of simple landscapes, in ADE20K's layout."""

from __future__ import annotations

import random
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from mmveca.files import write_atomically
from mmveca.paths import StrPath

# Each class's mean color. Its value in a mask is its index plus one, as 0 is unlabeled in ADE20K.
CLASS_COLORS = {
    "sky": (130, 180, 235),
    "ground": (125, 140, 80),
    "sun": (245, 210, 80),
    "house": (185, 90, 70),
    "tree": (40, 105, 60),
    "pond": (70, 115, 190),
}
Point = tuple[float, float]  # x and y, as fractions of the image's side


def write_synthetic_dataset(
    root: StrPath, *, train: int = 400, val: int = 40, size: int = 96
) -> None:
    """Write `train` and `val` samples of `size` pixels a side under `root`."""
    for split, count in (("training", train), ("validation", val)):
        for index in range(count):
            image, mask = draw_synthetic_sample(f"{split} {index}", size)
            stem = f"scene_{index:04d}"
            with write_atomically(Path(root, "images", split, f"{stem}.jpg")) as path:
                image.save(path, "JPEG", quality=92)
            with write_atomically(Path(root, "annotations", split, f"{stem}.png")) as path:
                mask.save(path, "PNG")


def draw_synthetic_sample(seed: str, size: int) -> tuple[Image.Image, Image.Image]:
    """Return a square RGB image and its mask."""
    generator = random.Random(seed)
    uniform = generator.uniform
    image = Image.new("RGB", (size, size))
    mask = Image.new("L", (size, size))

    def draw_shape(class_name: str, points: list[Point], shape: str = "polygon") -> None:
        color = tuple(round(value + uniform(-25, 25)) for value in CLASS_COLORS[class_name])
        mask_value = list(CLASS_COLORS).index(class_name) + 1
        pixels = [(x * size, y * size) for x, y in points]
        for canvas, fill in ((image, color), (mask, mask_value)):
            getattr(ImageDraw.Draw(canvas), shape)(pixels, fill=fill)

    draw_shape("sky", [(0, 0), (1, 1)], "rectangle")
    x = uniform(0.1, 0.9)
    y = uniform(0.08, 0.25)
    radius = uniform(0.07, 0.13)
    draw_shape("sun", [(x - radius, y - radius), (x + radius, y + radius)], "ellipse")
    draw_shape("ground", [(0, uniform(0.4, 0.6)), (1, uniform(0.4, 0.6)), (1, 1), (0, 1)])
    x = uniform(0.15, 0.85)
    y = uniform(0.82, 0.92)
    radius = uniform(0.15, 0.28)
    draw_shape("pond", [(x - radius, y - radius / 2.5), (x + radius, y + radius / 2.5)], "ellipse")
    for class_name in generator.sample(["house", "tree", "house", "tree"], 3):
        x = uniform(0.1, 0.9)
        y = uniform(0.62, 0.8)
        half_width = uniform(0.09, 0.16)
        draw_shape(class_name, _build_outline(class_name, x, y, half_width))

    noise = np.random.default_rng(generator.getrandbits(32)).normal(0, 10, (size, size, 3))
    return Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8)), mask


def _build_outline(class_name: str, x: float, y: float, half_width: float) -> list[Point]:
    """Return the symmetric polygon of a house or a tree whose base is centered at `x, y`."""
    right_side = [(x + half_width, y)]
    if class_name == "house":
        right_side.append((x + half_width, y - 1.4 * half_width))
        apex = (x, y - 2.3 * half_width)
    else:
        apex = (x, y - 3 * half_width)
    left_side = [(2 * x - point_x, point_y) for point_x, point_y in reversed(right_side)]
    return [*right_side, apex, *left_side]
