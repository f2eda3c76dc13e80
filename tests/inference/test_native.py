"""Segmentation at native resolution, by windows and with the whole context."""

import copy
import os
import re
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import rasterio
import shapely
import torch
from inference_support import build_mosaic
from PIL import Image
from rasterio.features import rasterize
from rasterio.warp import transform_geom
from support import (
    LOCAL_KERNEL_OPTIONS,
    MICRO_ARCH,
    STORED_FILES,
    build_perturbed_network,
    draw_sample,
    hide_packages_except,
    one_stack,
    read_json,
    record_calls,
    run_command,
    run_failing_command,
    save_image,
    spawn_process,
    wait_for_process,
    write_tiff,
)
from torch.testing import assert_close

import mmveca
from mmveca.errors import OptionError
from mmveca.inference import preview, strips, whole_context, windows
from mmveca.inference.options import CONTEXTS
from mmveca.inference.tiling import preprocess_window

RASTER_CHECKPOINT = STORED_FILES / "v0.2" / "raster_run" / "iter_30.pth"


@pytest.fixture(scope="module")
def predictor(converged_run):
    return mmveca.Predictor(*converged_run("segmentation")[:2], device="cpu")


def build_image(height, width):
    return build_mosaic(5, 7)[0][:height, :width].copy()


def test_mask_and_polygons_align_with_the_input_raster(converged_run, predictor, monkeypatch):
    image, target = build_mosaic(6, 5)
    image = image.clip(1)
    image[:150, :170] = 0
    write_tiff("in/a.tif", image.transpose(2, 0, 1), nodata=0)
    monkeypatch.setattr(preview, "MAX_PREVIEW_SIZE", 100)
    batches = []
    record_calls(monkeypatch, "mmveca.inference.forward.compute_window_logits", batches)
    flags = ["--native", "--geojson", "--out-dir", "out"]
    run_command("infer", *converged_run("segmentation")[:2], "in", *flags)
    assert [len(batch) for batch in batches] == [4, 4, 7, 7, 7, 7]  # the empty corner is skipped

    (entry,) = read_json("out/results.json")["results"]
    assert (entry["width"], entry["height"]) == (320, 288)
    assert (entry["seen_width"], entry["seen_height"]) == (320, 288)
    assert Image.open(Path("out", entry["overlay"])).height == 72
    assert os.listdir("out/masks") == ["a.tif.tif"]
    with rasterio.open("in/a.tif") as source, rasterio.open(Path("out", entry["mask"])) as mask:
        assert (mask.crs, mask.transform, mask.nodata) == (source.crs, source.transform, 255)
        assert (mask.profile["tiled"], mask.profile["compress"]) == (True, "deflate")
        assert mask.overviews(1)
        assert len({mask.colormap(1)[label] for label in range(6)}) == 6
        labels = mask.read(1)
    np.testing.assert_equal(labels == 255, (image == 0).all(axis=2))
    np.testing.assert_equal(labels, predictor("in/a.tif", native=True).segmentation)
    assert (labels == target)[labels != 255].mean() > 0.7
    for segment in entry["segments"]:
        assert (labels == segment["label"]).sum() == segment["pixels"]

    features = read_json(Path("out", entry["polygon"]))["features"]
    exterior = features[0]["geometry"]["coordinates"][0]
    assert np.round(exterior[0]).tolist() == [55, 25]  # longitude, then latitude
    assert shapely.LinearRing(exterior).is_ccw
    shapes = [
        (transform_geom("OGC:CRS84", mask.crs, feature["geometry"]), feature["properties"]["label"])
        for feature in features
    ]
    np.testing.assert_equal(rasterize(shapes, labels.shape, 255, transform=mask.transform), labels)


def test_downscaling_warns_and_a_plain_image_gives_a_png_and_pixel_polygons(
    converged_run, monkeypatch
):
    command = ["infer", *converged_run("segmentation")[:2], "a.png", "--out-dir"]
    warnings = []
    monkeypatch.setattr("mmengine.logging.MMLogger.warning", lambda _, text: warnings.append(text))
    save_image(build_mosaic(3, 3)[0], Path("a.png"))
    run_command(*command, "resized")
    assert re.search("192 x 144 to 64 x 48.*--native", warnings.pop())
    assert read_json("resized/results.json")["results"][0]["seen_width"] == 64

    run_command(*command, "out", "--native", "--geojson", "--no-overlay")
    assert not warnings
    assert sorted(os.listdir("out")) == ["areas.csv", "masks", "polygons", "results.json"]
    features = read_json("out/polygons/a.png.geojson")["features"]
    shapes = [(feature["geometry"], feature["properties"]["label"]) for feature in features]
    mask = np.array(Image.open("out/masks/a.png.png"))
    np.testing.assert_equal(rasterize(shapes, (144, 192)), mask)


def test_single_window_matches_the_resized_prediction(predictor):
    image = build_image(64, 64)
    expected = predictor(image).segmentation
    assert (predictor(image, native=True).segmentation != expected).sum() <= 1


@pytest.mark.parametrize("size", [(20, 300), (203, 411)])
def test_labels_do_not_depend_on_stripe_or_block_width(predictor, size, monkeypatch):
    image = build_image(*size)
    expected = predictor(image, native=True).segmentation
    monkeypatch.setattr(windows, "MAX_BUFFER_BYTES", 0)
    monkeypatch.setattr(windows, "MAX_BLOCK_WIDTH", 70)
    assert (predictor(image, native=True).segmentation != expected).sum() <= 1


def test_blending_leaves_no_seam_between_windows():
    window_logits = [
        strips.WindowLogits(0, 0, strips.wrap_tensor(torch.zeros(1, 64, 64))),
        strips.WindowLogits(0, 48, strips.wrap_tensor(torch.ones(1, 64, 64))),
    ]
    blended = strips.blend_windows(window_logits, 64, 112, windows.compute_blend_weights(64, 64))
    assert blended.compute_rows(0, 64).diff(dim=1).abs().max() < 0.1


def test_raster_above_the_pixel_limit_is_rejected(predictor):
    profile = dict(height=300_000, width=300_000, count=3, dtype="uint8")
    profile.update(tiled=True, blockxsize=4096, blockysize=4096, sparse_ok=True, bigtiff="yes")
    rasterio.open("huge.tif", "w", driver="GTiff", **profile).close()
    with pytest.raises(ValueError, match="300,000 x 300,000 pixels, past the limit"):
        predictor("huge.tif", native=True)


def test_unknown_context_and_resizing_a_native_model_are_rejected(predictor):
    image = build_image(64, 64)
    with pytest.raises(OptionError, match="windows, whole, not 'shrunk'"):
        predictor(image, context="shrunk")
    with pytest.raises(OptionError, match="native=False is not possible"):
        mmveca.Predictor(RASTER_CHECKPOINT)(image, native=False)


@torch.no_grad()
@pytest.mark.parametrize("size", [(240, 448), (101, 333)])
@pytest.mark.parametrize("has_filter", [False, True])
def test_whole_context_matches_a_single_pass_if_every_patch_is_sampled(
    predictor, size, has_filter, monkeypatch
):
    monkeypatch.setattr(whole_context, "TILE_SIZE", 48)
    model = copy.deepcopy(predictor.model)
    if has_filter:
        model.backbone = build_perturbed_network(
            MICRO_ARCH, out_indices=model.backbone.out_indices, **LOCAL_KERNEL_OPTIONS
        )
    with predictor.get_native_options(True).open(build_image(*size)) as reader:
        context = whole_context.WholeContext(model, reader)
        assert context.margin < size[1] / 4
        pixels, _ = reader.read(reader.raster.full_window)
        inputs = preprocess_window(model, pixels, context.padded_size)
        expected = model.encode_decode(inputs, [dict(img_shape=inputs.shape[2:])])[0]
        expected = expected.permute(1, 2, 0)
        pixel_count = 0
        for tile, output in context.predict_tiles():
            actual = output.logits.compute_rows(0, tile.window.height)
            assert_close(actual, expected[tile.window.slices], atol=1e-4, rtol=0)
            pixel_count += output.has_data.size
    assert pixel_count == size[0] * size[1]


@one_stack
@pytest.mark.parametrize("has_filter", [False, True])
def test_sampling_patches_changes_few_whole_context_labels(predictor, has_filter, monkeypatch):
    if has_filter:
        backbone = predictor.model.backbone
        options = dict(backbone.get_options(), local_kernel=5, out_indices=backbone.out_indices)
        filtered_backbone = mmveca.VECA(**options).eval()
        filtered_backbone.load_state_dict(backbone.state_dict(), strict=False)
        monkeypatch.setitem(predictor.model._modules, "backbone", filtered_backbone)
    image, _ = build_mosaic(20, 16)  # about four times `MAX_SAMPLED_PATCHES`
    actual = predictor(image, context="whole").segmentation
    monkeypatch.setattr(whole_context, "MAX_SAMPLED_PATCHES", image.size)
    expected = predictor(image, context="whole").segmentation
    assert (actual == expected).mean() >= 0.995


def test_test_and_sweep_commands_score_the_predictors_labels(converged_run, predictor):
    image, target = build_mosaic(3, 3)
    save_image(image, Path("data/images/val/a.png"))
    save_image(target + 1, Path("data/annotations/val/a.png"))
    arguments = [*converged_run("segmentation")[:2], "--data-root", "data", "--work-dir", "run"]
    for context in CONTEXTS:
        run_command("test", *arguments, "--context", context, "--out", "scores.json")
        accuracy = 100 * (predictor(image, context=context).segmentation == target).mean()
        assert read_json("scores.json")["aAcc"] == pytest.approx(accuracy, abs=0.01)
    run_command("sweep", *arguments, "--context", CONTEXTS[-1])
    assert read_json("run/sweep.json")["points"][0]["metrics"] == read_json("scores.json")


@pytest.mark.parametrize("flag", ["--native", "--geojson"])
def test_classifier_rejects_raster_flags(trained, flag):
    save_image(draw_sample(0)[0], Path("a.png"))
    assert "classification" in run_failing_command("infer", *trained("cls")[:2], "a.png", flag)


@one_stack
def test_huge_sparse_raster_shows_progress_and_stops_on_ctrl_c():
    profile = dict(height=200_000, width=200_000, count=3, dtype="uint8", nodata=0, bigtiff="yes")
    rasterio.open("huge.tif", "w", "GTiff", tiled=True, sparse_ok=True, **profile).close()
    arguments = ["infer", RASTER_CHECKPOINT, "huge.tif", "--window", 512, "--out-dir", "out"]
    process = spawn_process(
        sys.executable,
        "-m",
        "mmveca",
        *arguments,
        env=hide_packages_except("mmseg"),
        # The child of a shell's background job would inherit that SIGINT is ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert any("M/40.0G" in line for line in process.stdout)
    process.send_signal(signal.SIGINT)
    assert "Interrupted." in wait_for_process(process, 130)
    assert not os.listdir("out/masks")
