"""The files that inference writes: their content, and the protection of inputs and good results."""

import json
import os
import resource
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from inference_support import RGB_BANDS, RGB_IMAGE, read_directory, read_tiff, write_binary_model
from PIL import Image
from support import (
    call_cli,
    draw_sample,
    one_stack,
    read_csv_rows,
    read_json,
    require_packages,
    run_command,
    run_failing_command,
    save_image,
    write_small_config,
    write_tiff,
)

import mmveca
from mmveca.data.pixels.raster import Window
from mmveca.errors import OptionError, WriteError
from mmveca.inference.geotiff import create_geotiff
from mmveca.predict.model_builder import build_model

pytestmark = require_packages("rasterio", "shapely")


@pytest.fixture
def checkpoint(converged_run):
    return shutil.copy(converged_run("segmentation").checkpoint, "model.pth")


@contextmanager
def limit_file_size(byte_count):
    """Make a write past `byte_count` fail, as on a full disk."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    previous_handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
        signal.signal(signal.SIGXFSZ, previous_handler)


def test_predictor_rejects_any_alias_of_an_input_as_an_output(checkpoint):
    write_tiff("a.tif", RGB_BANDS)
    Path("symlink.tif").symlink_to("a.tif")
    Path("cwd").symlink_to(".")
    os.link("a.tif", "hardlink.tif")
    bands = "".join(
        f'<VRTRasterBand dataType="Byte" band="{band}"><SimpleSource><SourceFilename>a.tif'
        f"</SourceFilename><SourceBand>{band}</SourceBand></SimpleSource></VRTRasterBand>"
        for band in (1, 2, 3)
    )
    vrt_text = f'<VRTDataset rasterXSize="171" rasterYSize="117">{bands}</VRTDataset>'
    Path("all.vrt").write_text(vrt_text)
    original_files = read_directory(".")

    predictor = mmveca.Predictor(checkpoint)
    aliases = ["a.tif", Path.cwd() / "a.tif", "new/../a.tif", "cwd/symlink.tif", "hardlink.tif"]
    calls = [("a.tif", "mask_path"), ("symlink.tif", "probabilities"), ("all.vrt", "mask_path")]
    for output_path in (*aliases, checkpoint):
        for image, parameter in calls:
            with pytest.raises(OptionError, match="which is an input"):
                predictor(image, **{parameter: output_path})
    with pytest.raises(OptionError, match="which is an input"):
        predictor("a.tif").save_geojson("./a.tif")
    with pytest.raises(OptionError, match="name one file"):
        predictor("a.tif", mask_path="b.tif", probabilities="./b.tif")
    assert original_files.items() <= read_directory(".").items()


def test_commands_reject_an_input_as_an_output(checkpoint, converged_run):
    Path("cwd").symlink_to(".")
    shutil.copytree(converged_run("segmentation").config.parent / "data", "data")
    original_files = read_directory(".")
    test_command = ["test", checkpoint, "--data-root", "data"]
    int8_command = ["export", checkpoint, "--int8", "--images", "data/images"]
    commands = [
        ["export", checkpoint, "--out", "cwd/model.pth"],
        [*int8_command, "--out", "data/images/val/0.jpg"],
        [*test_command, "--out", checkpoint],
        [*test_command, "--out", "data/annotations/val/0.png"],
        [*test_command, "--show-dir", "data/annotations/val"],
        ["convert", checkpoint, "--out", checkpoint],
    ]
    for command in commands:
        assert "which is an input" in run_failing_command(*command)
    assert original_files.items() <= read_directory(".").items()


@one_stack
def test_truncated_geotiff_does_not_replace_the_earlier_file(monkeypatch):
    import rasterio.shutil

    noise = np.random.default_rng(0).integers(0, 200, (1, 600, 600), np.uint8)
    copy_dataset = rasterio.shutil.copy

    def write_noise():
        with create_geotiff("a.tif", {}, noise.shape, np.uint8, 255, lambda _: None) as write:
            write(Window(0, 0, 600, 600), noise)

    def make_limited_copy(byte_count):
        def copy_with_limit(*arguments, **options):
            resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, resource.RLIM_INFINITY))
            copy_dataset(*arguments, **options)

        return copy_with_limit

    write_noise()
    original_files = read_directory(".")
    assert np.array_equal(read_tiff("a.tif"), noise)
    file_size = len(original_files["a.tif"])
    for limit in (1000, file_size // 2, file_size - 5000, file_size - 100):
        with limit_file_size(limit), pytest.raises(WriteError, match="Free some disk space"):
            write_noise()
        with monkeypatch.context() as patch:  # fail only in the conversion to a COG
            patch.setattr(rasterio.shutil, "copy", make_limited_copy(limit))
            with limit_file_size(10 * file_size), pytest.raises(WriteError):
                write_noise()
        assert read_directory(".") == original_files


def test_write_error_stops_the_job_and_keeps_earlier_results(checkpoint):
    for name in ("a", "b"):
        write_tiff(f"rasters/{name}.tif", RGB_BANDS)
    command = ["infer", checkpoint, "rasters", "--native", "--out-dir", "out"]
    run_command(*command)
    original_files = read_directory("out")
    with limit_file_size(3000):
        status, _, stderr = call_cli(*command)
    assert status == 1
    assert "could not be written" in stderr
    assert "skipped" not in stderr
    assert original_files.items() < read_directory("out").items()
    assert not read_json("out/results.partial/results.json")["complete"]


@one_stack
@pytest.mark.parametrize(
    ("crs", "affine", "hectares"),
    [
        ("EPSG:32640", (10, 0, 320_000, 0, -10, 2_790_000), 117 * 171 / 100),
        ("EPSG:2263", (100, 0, 1e6, 0, -100, 2e5), 117 * 171 * 0.3048006**2),  # US feet
        ("EPSG:4326", (360 / 171, 0, -180, 0, -180 / 117, 90), 510_065_622e2),  # the whole Earth
        ("EPSG:3857", (10, 0, 0, 0, -10, 8_400_323), 117 * 171 / 100 * 0.25084),  # at 60 degrees
    ],
)
def test_hectares_are_true_surface_areas(checkpoint, crs, affine, hectares):
    import rasterio

    write_tiff("=a.tif", RGB_BANDS, crs=crs, transform=rasterio.Affine(*affine))
    for flags in ([], ["--native"]):
        run_command("infer", checkpoint, "=a.tif", "--out-dir", "out", *flags)
        rows = read_csv_rows("out/areas.csv")
        assert sum(float(row["hectares"]) for row in rows) == pytest.approx(hectares, rel=1e-3)
    with rasterio.open("out/masks/=a.tif.tif") as file:
        labels = file.read(1)
        classes = json.loads(file.tags()["class_names"])
    assert [(row["image"], row["class"], int(row["pixels"])) for row in rows] == [
        ("'=a.tif", name, (labels == label).sum()) for label, name in enumerate(classes)
    ]
    if crs == "EPSG:4326":  # each class's area depends on the latitudes of its own pixels
        latitudes = np.linspace(90, -90, 2 * 117 + 1)[1::2]
        weights = np.broadcast_to(np.cos(np.radians(latitudes))[:, None], labels.shape)
        expected = [weights[labels == label].sum() / weights.sum() for label in range(len(classes))]
        actual = [float(row["hectares"]) / hectares for row in rows]
        assert actual == pytest.approx(expected, abs=3e-3)


def test_mask_stores_a_label_above_255(tmp_path):
    overrides = {"model.decode_head.num_classes": 300}
    config = write_small_config("upernet_veca_b_ade20k", tmp_path, **overrides)
    state_dict = build_model(mmveca.load_config(config)).state_dict()
    state_dict["decode_head.conv_seg.bias"][299] = 99
    torch.save(state_dict, "model.pth")
    image_path = save_image(draw_sample(0)[0], Path("a.png"))
    run_command("infer", config, "model.pth", image_path, "--out-dir", "out")
    assert np.unique(Image.open("out/masks/a.png.png")).tolist() == [299]


@one_stack
@pytest.mark.parametrize(
    ("class_colors", "class_values", "nodata_value"),
    [
        ({0: "skin", 255: "wound"}, [[0], [255]], [1]),
        (
            {"#102030": "skin", "red": "wound", "white": "ignore"},
            [[16, 32, 48], [255, 0, 0]],
            [255] * 3,
        ),
    ],
)
def test_masks_as_trained_use_the_training_colors(
    tmp_path, class_colors, class_values, nodata_value
):
    model_files = write_binary_model(tmp_path, 2, class_colors=class_colors)
    bands = np.maximum(RGB_BANDS, 1)
    bands[:, :9] = 0
    paths = [write_tiff("in/a.tif", bands, nodata=0), save_image(RGB_IMAGE, Path("in/b.jpg"))]
    predictor = mmveca.Predictor(*model_files)
    probabilities = predictor(RGB_IMAGE, native=True, probabilities=True).probabilities
    threshold = float(np.median(probabilities[1]))
    command = ["infer", *model_files, "in", "--native", "--threshold", threshold]
    command += ["--masks-as-trained", "--geojson"]
    for _ in range(2):
        run_command(*command, "--out-dir", "out")

    assert sorted(os.listdir("out/masks")) == ["a.tif", "b.png"]
    masks = [
        np.moveaxis(read_tiff("out/masks/a.tif"), 0, 2),
        np.atleast_3d(Image.open("out/masks/b.png")),
    ]
    for path, mask in zip(paths, masks, strict=True):
        labels = predictor(path, native=True, threshold=threshold).segmentation
        assert 0 < (labels == 1).mean() < 1
        assert np.array_equal(mask, np.array([*class_values, nodata_value])[labels.clip(0, 2)])

    user_mask = save_image(RGB_IMAGE, Path("data/masks/b.png")).read_bytes()
    assert "b.png already exists" in run_failing_command(*command, "--out-dir", "data")
    assert read_directory("data") == {"masks/b.png": user_mask}
    save_image(RGB_IMAGE, Path("in/b.png"))
    assert "would have one mask" in run_failing_command(*command, "--out-dir", "out")


def test_masks_as_trained_start_at_one_with_reduce_zero_label(checkpoint):
    image_path = save_image(RGB_IMAGE, Path("a.png"))
    run_command("infer", checkpoint, image_path, "--masks-as-trained", "--out-dir", "out")
    expected = mmveca.Predictor(checkpoint)(RGB_IMAGE).segmentation + 1
    assert np.array_equal(Image.open("out/masks/a.png"), expected)


@require_packages("matplotlib")
def test_benchmark_keeps_earlier_results():
    from benchmarking import results

    for title in ("first", "second"):
        results.save_run([], dict(title=title, command=""), Path("out"), append=False)
    titles = {read_json(path)["runs"][0]["title"] for path in Path("out").rglob("benchmark.json")}
    assert titles == {"first", "second"}
