"""Images, models and file readers that the tests in `inference/` share."""

from pathlib import Path

import numpy as np
import torch
from support import draw_sample, write_small_config

import mmveca
from mmveca.predict.model_builder import build_model


def build_mosaic(row_count, column_count, sample_height=48):
    """Tile synthetic samples, and return `[H, W, 3]` pixels and `[H, W]` labels from 0."""
    image_rows = []
    mask_rows = []
    for row in range(row_count):
        samples = [draw_sample((row, column), sample_height) for column in range(column_count)]
        image_rows.append(np.hstack([image for image, _ in samples]))
        mask_rows.append(np.hstack([mask for _, mask in samples]))
    return np.vstack(image_rows), np.vstack(mask_rows) - 1


RGB_IMAGE = build_mosaic(2, 3, sample_height=64)[0][:117, :171]
RGB_BANDS = np.moveaxis(RGB_IMAGE, 2, 0).copy()


def read_tiff(path):
    """Return the `[bands, H, W]` values."""
    import rasterio

    with rasterio.open(path) as file:
        return file.read()


def read_directory(directory):
    """Return the content of every file under `directory`, by its relative path."""
    paths = [path for path in Path(directory).rglob("*.*") if path.is_file()]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def write_binary_model(directory, out_channels, **overrides):
    """Write the config and weights of a random two-class model, with probabilities near 0.5."""
    overrides["class_names"] = ["skin", "wound"]
    overrides["model.auxiliary_head"] = None
    overrides["model.decode_head.out_channels"] = out_channels
    config = write_small_config("upernet_veca_b_custom", directory, **overrides)
    torch.save(build_model(mmveca.load_config(config)).state_dict(), directory / "binary.pth")
    return config, directory / "binary.pth"
