"""High-depth and multiband files under an RGB config: read exactly, or refused with a fix."""

import shutil
import warnings
from pathlib import Path

import cv2
import numpy as np
import pytest
import rasterio
from PIL import Image
from support import (
    STORED_FILES,
    read_json,
    run_command,
    run_failing_command,
    save_image,
    write_segmentation_dataset,
    write_small_config,
    write_tiff,
)

from mmveca.data.pixels.rgb import RGBFormat, read_rgb_array
from mmveca.errors import DataError

DEPTH_CASES = STORED_FILES / "cases" / "depth"
RGB = read_rgb_array(DEPTH_CASES / "rgb8.png")
GRAY = RGB[..., [0, 0, 0]]
PLANES = RGB.transpose(2, 0, 1)


def write_16bit_png(rgb):
    cv2.imwrite("16bit.png", rgb[..., ::-1])
    return Path("16bit.png")


# A function that returns the file, the options that disambiguate it, and the expected image.
AMBIGUOUS_FILES = {
    "rgb12.tif": (lambda: DEPTH_CASES / "rgb12.tif", dict(range=(0, 4080)), RGB),
    "grey12.png": (lambda: DEPTH_CASES / "grey12.png", dict(range=(0, 4080)), GRAY),
    "grey_signed.tif": (lambda: DEPTH_CASES / "grey_signed.tif", dict(range=(-1024, 1016)), GRAY),
    "12-bit color PNG": (
        lambda: write_16bit_png(16 * RGB.astype(np.uint16)),
        dict(range=(0, 4080)),
        RGB,
    ),
    "float": (lambda: write_tiff("a.tif", (PLANES / 255).astype("f4")), dict(range=(0, 1)), RGB),
    "five bands": (
        lambda: write_tiff("a.tif", PLANES[[0, 2, 1, 0, 1]]),
        dict(bands=(4, 3, 2)),
        RGB,
    ),
    "infrared marked as alpha": (
        lambda: write_tiff("a.tif", PLANES[[0, 1, 2, 0]], photometric="rgb", alpha="yes"),
        dict(bands=(1, 2, 3)),
        RGB,
    ),
}


@pytest.mark.parametrize("case", AMBIGUOUS_FILES)
def test_ambiguous_file_is_refused_and_the_suggested_option_reads_it(case):
    get_path, options, expected = AMBIGUOUS_FILES[case]
    path = get_path()
    (option_name,) = options
    with pytest.raises(DataError, match=f"{path.name} .*image_{option_name}="):
        read_rgb_array(path)
    np.testing.assert_equal(read_rgb_array(path, RGBFormat(**options)), expected)


def test_auto_range_ignores_nodata():
    values = 8 * PLANES[0].astype(np.int16) - 1024
    values[0, 5] = -9999
    rgb = read_rgb_array(write_tiff("a.tif", values, nodata=-9999), RGBFormat(range="auto"))
    assert np.abs(rgb[1:] - GRAY[1:] * (255 / GRAY.max())).max() <= 0.51


def test_full_range_16bit_files_and_transparency_need_no_option():
    rgb_16bit = 256 * RGB.astype(np.uint16) + 200
    alpha = 255 * (PLANES[:1] > 99).astype(np.uint8)
    for path in (
        write_16bit_png(rgb_16bit),
        write_tiff("16bit.tif", rgb_16bit.transpose(2, 0, 1), compress="lzw", interleave="band"),
        write_tiff("alpha.tif", np.vstack((PLANES, alpha)), photometric="rgb", alpha="yes"),
    ):
        np.testing.assert_equal(read_rgb_array(path), RGB)


def test_multi_page_file_needs_image_pages_and_overviews_do_not():
    pages = [Image.fromarray(plane) for plane in PLANES]
    save_image(pages[0], Path("stack.tif"), save_all=True, append_images=pages[1:])
    with pytest.raises(DataError, match=r"stack\.tif has 3 pages"):
        read_rgb_array("stack.tif")
    np.testing.assert_equal(read_rgb_array("stack.tif", RGBFormat(pages="bands")), RGB)
    with rasterio.open(write_tiff("a.tif", PLANES), "r+") as file:
        file.build_overviews([2])
        file.write_mask(True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        np.testing.assert_equal(read_rgb_array("a.tif"), RGB)


def test_check_data_train_and_infer_apply_image_range(tmp_path):
    data_root = write_segmentation_dataset(Path("data"), ("train", "val"), (2, 1))
    (data_root / "images/train/0.jpg").unlink()
    path_12bit = shutil.copy(DEPTH_CASES / "rgb12.tif", data_root / "images/train/0.tif")
    config = write_small_config(
        "upernet_veca_b_custom", tmp_path, data_root, class_names=list("abcdefg")
    )
    for command in ("check_data", "train"):
        assert "0.tif holds uint16 values from 0 to 4032" in run_failing_command(command, config)
    run_command("train", config, "--max-iters", 1, "--cfg-options", "image_range=0,4080")
    # `infer` takes the range from the checkpoint.
    Path("in").mkdir()
    shutil.copy(path_12bit, "in")
    shutil.copy(DEPTH_CASES / "rgb8.png", "in")
    run_command("infer", config, "run/iter_1.pth", "in", "--out-dir", "out")
    first_overlay, second_overlay = Path("out", "overlays").iterdir()
    assert first_overlay.read_bytes() == second_overlay.read_bytes()


def test_infer_skips_ambiguous_files_and_records_the_fix(trained):
    shutil.copytree(DEPTH_CASES, "images")
    output = run_command("infer", *trained("cls")[:2], "images", "--out-dir", ".")
    assert "1 predicted, 3 skipped" in output
    assert all("image_range=" in entry["error"] for entry in read_json("results.json")["skipped"])


@pytest.mark.parametrize(
    ("name", "message", "rgb_format"),
    [
        ("Spain_7370579_S2Hand.tif", "has 13 bands", RGBFormat((4, 3, 2), (0, 3000))),
        ("Spain_7370579_S1Hand.tif", "has 2 bands", RGBFormat((1,), (-25, 0))),
        ("sample_geotiff.tif", "uint16 values from 54 to 6615", RGBFormat(range=(0, 1500))),
    ],
)
def test_real_geotiff_is_refused_until_its_format_is_given(
    sample_data_root, name, message, rgb_format
):
    path = sample_data_root / "geotiff" / name
    with pytest.raises(DataError, match=message):
        read_rgb_array(path)
    assert 40 < read_rgb_array(path, rgb_format).mean() < 200
