"""Opening rasters of any format, with the nodata, scales and georeference that they declare."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from PIL import Image
from rasterio.warp import Resampling, calculate_default_transform, reproject
from support import (
    STORED_FILES,
    one_stack,
    read_json,
    run_command,
    run_failing_command,
    save_image,
    write_segmentation_dataset,
    write_small_config,
    write_tiff,
)

import mmveca
from mmveca import open_image, open_labels
from mmveca.data.labels.masks import LabelTable
from mmveca.data.pixels.bands import BandStats
from mmveca.data.pixels.decoding import ORIENTATION_TAG
from mmveca.data.pixels.listing import list_images
from mmveca.data.pixels.raster import Window
from mmveca.data.pixels.reading_options import ReadingOptions
from mmveca.data.pixels.rgb import RGBFormat, read_rgb_array
from mmveca.data.sets.transforms import LoadMask
from mmveca.errors import DataError

CASES = STORED_FILES / "cases" / "rasters"
RGB_RASTER_CHECKPOINT = STORED_FILES / "v0.2" / "raster_run" / "iter_30.pth"
NOISE = np.random.default_rng(0).integers(1, 255, (3, 40, 56), np.uint8)


def read_values(path, bands=None, **options):
    """Return the whole raster's masked `[bands, H, W]` values."""
    with open_image(path, **options) as raster:
        return raster.read(bands or raster.data_bands, raster.full_window)


def read_model_input(stats, path):
    """Return the `[H, W, bands]` input of a model with `stats`, and its data mask."""
    with open_image(path, pages=stats.pages) as raster:
        return stats.create_reader(raster).read(raster.full_window)


def measure_stats(*paths, bands=None):
    return BandStats.measure([str(path) for path in paths], 64 * 64, bands, None)


def read_labels(mask_path, image_path=CASES / "scene.tif", window=None, **reading):
    table = LabelTable("abcdefghi", False, ReadingOptions(**reading))
    with open_image(image_path) as raster, open_labels(mask_path, raster, table) as label_reader:
        return label_reader.read(window or raster.full_window)


def test_infer_georeferences_every_raster_format_and_lists_other_files():
    Path("in").mkdir()
    for name in ("scene.tif", "scene.jp2"):
        shutil.copy(CASES / name, "in")
    for name in ("a.gtif", "no_suffix", "misnamed.png"):
        shutil.copy(CASES / "scene.tif", f"in/{name}")
    for name, driver in (("b.img", "HFA"), ("c.vrt", "VRT"), ("d.dat", "ENVI"), ("e.png", "PNG")):
        rasterio.shutil.copy(Path("in/scene.tif").absolute(), f"in/{name}", driver=driver)
    for name in ("notes.txt", "orphan.tfw", "scene.tif.ovr", "Thumbs.db"):
        Path("in", name).write_text("no image")
    run_command("infer", RGB_RASTER_CHECKPOINT, "in", "--geojson", "--out-dir", "out")
    results = read_json("out/results.json")
    skipped_names = [Path(entry["image"]).name for entry in results["skipped"]]
    assert skipped_names == ["notes.txt", "orphan.tfw"]
    assert len(results["results"]) == 9
    expected_polygons = read_json("out/polygons/a.gtif.geojson")
    with rasterio.open("out/masks/scene.tif.tif") as expected:
        for entry in results["results"]:
            with rasterio.open(f"out/{entry['mask']}") as mask:
                assert (mask.crs, mask.transform) == (expected.crs, expected.transform), entry
                np.testing.assert_equal(mask.read(), expected.read())
            assert read_json(f"out/{entry['polygon']}") == expected_polygons


def test_vrt_opens_only_with_its_suffix_and_local_sources():
    rasterio.shutil.copy(write_tiff("a.tif", NOISE).absolute(), "a.vrt", driver="VRT")
    with pytest.raises(DataError, match="not an image"):
        open_image(shutil.copy("a.vrt", "disguised.tif"))
    Path("b.vrt").write_text(Path("a.vrt").read_text().replace("a.tif", "/vsimem/a.tif"))
    with pytest.raises(DataError, match="not another file on this machine"):
        open_image("b.vrt")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_of_a_tiff_matches_png_whole_and_by_window(orientation):
    image = Image.fromarray(NOISE.transpose(1, 2, 0))
    exif = image.getexif()
    exif[ORIENTATION_TAG] = orientation
    expected = read_rgb_array(save_image(image, Path("a.png"), exif=exif))
    image.save("a.tif", tiffinfo={ORIENTATION_TAG: orientation})
    np.testing.assert_equal(read_rgb_array("a.tif"), expected)
    window = Window(3, 5, 11, 17)
    with open_image("a.tif") as raster:
        values = raster.read([1, 2, 3], window)
    np.testing.assert_equal(values.data.transpose(1, 2, 0), expected[window.slices])


def test_pages_open_as_bands_or_slices_and_a_pyramid_as_one_image():
    stack = CASES / "five_pages.tif"
    with pytest.raises(DataError, match=r"has 5 pages.*image_pages=bands"):
        open_image(stack)
    with Image.open(stack) as image:
        image.seek(3)
        fourth_page = np.asarray(image)
    np.testing.assert_equal(read_values(stack, pages="bands").data[3], fourth_page)
    np.testing.assert_equal(read_values(f"{stack}#4").data[0], fourth_page)
    levels = [Image.fromarray(NOISE[0, ::step, ::step]) for step in (1, 2, 4)]
    levels[0].save("pyramid.tif", save_all=True, append_images=levels[1:])
    np.testing.assert_equal(read_values("pyramid.tif").data, NOISE[:1])
    levels[0].save("unequal.tif", save_all=True, append_images=[levels[0].crop((0, 0, 50, 9))])
    with pytest.raises(DataError, match="has 2 pages"):
        open_image("unequal.tif")


def test_file_with_unknown_suffix_is_listed_if_it_has_pages_of_unequal_size():
    Path("in").mkdir()
    page = Image.fromarray(NOISE[0])
    page.save("in/stack.bin", "TIFF", save_all=True, append_images=[page.crop((0, 0, 50, 9))])
    Path("in/other.bin").write_text("no image")
    assert list_images("in") == ["stack.bin"]


@pytest.mark.parametrize(
    "config_name",
    ["upernet_veca_b_raster", pytest.param("upernet_veca_b_custom", marks=one_stack)],
)
def test_slices_of_a_stack_are_trained_on_and_predicted_separately(tmp_path, config_name):
    masks = [Image.fromarray(np.full((64, 64), page % 2, np.uint8)) for page in range(5)]
    for split in ("train", "val"):
        save_image(masks[0], Path(f"d/{split}/masks/a.tif"), save_all=True, append_images=masks[1:])
        Path(f"d/{split}/images").mkdir()
        shutil.copy(CASES / "five_pages.tif", f"d/{split}/images/a.tif")
    config = write_small_config(config_name, tmp_path, "d", class_names=["even", "odd"])
    assert "image_pages=slices" in run_failing_command("check_data", config)
    options = ["--cfg-options", "image_pages=slices"]
    assert f"{2 * 64 * 64:,} #" in run_command("check_data", config, *options)
    log = run_command("train", config, "--max-iters", 1, *options)
    assert "5 held-out image(s) are also in the training set" in log
    output = run_command("infer", "run/iter_1.pth", "d/val/images", "--out-dir", "out")
    assert "5 predicted" in output
    assert len(list(Path("out/masks").glob("a.tif#[1-5].*"))) == 5


def test_transparent_pixels_are_nodata():
    path = CASES / "alpha_after_four.tif"
    stats = measure_stats(path)
    assert stats.bands == [1, 2, 3, 4]
    assert stats.alpha == "transparency"
    _, has_data = read_model_input(stats, path)
    assert (~has_data).sum() == (~has_data[:, :32]).sum() == 2048


@pytest.mark.parametrize("bands", [None, [1]])
def test_nodata_of_zero_masks_only_pixels_that_are_zero_in_all_bands(bands):
    values = read_values(CASES / "dark_with_nodata_0.tif", bands)
    assert values[:, 10, 10].tolist() == [0, 12, 30][: len(values)]
    assert values.mask[:, :, :8].all()
    assert not values.mask[:, :, 8:].any()


def test_nodata_in_one_band_is_filled_and_keeps_the_other_bands():
    values = NOISE.astype(np.int16)
    values[1, 3, 3] = -9999
    path = write_tiff("a.tif", values, nodata=-9999)
    pixels, has_data = read_model_input(measure_stats(path), path)
    assert pixels.min() == 1
    assert has_data.all()
    assert pixels[3, 3, 0] == values[0, 3, 3]


def test_internal_mask_is_applied():
    with rasterio.open(write_tiff("masked.tif", NOISE), "r+") as file:
        file.write_mask(NOISE[0] > 99)
    np.testing.assert_equal(read_values("masked.tif").mask[2], NOISE[0] <= 99)


def write_dataset_with_fill_value(fill_value):
    """Write a dataset under `d` in which one pixel of each image has `fill_value`."""
    values = NOISE.astype(np.float32)
    values[:, 5, 5] = fill_value
    for offset, split in enumerate(("train", "val")):
        write_tiff(f"d/images/{split}/a.tif", values + offset)
        write_tiff(f"d/annotations/{split}/a.tif", NOISE[0] % 2)


@pytest.mark.parametrize("fill_value", [-3.4e38, 1e20, -9999, np.inf])
def test_undeclared_fill_value_is_masked(fill_value):
    assert read_values(CASES / "undeclared_fill.tif").mask.any(axis=0).sum() == 1
    write_dataset_with_fill_value(fill_value)
    stats = measure_stats("d/images/train/a.tif")
    assert max(stats.std) < 100
    _, has_data = read_model_input(stats, "d/images/train/a.tif")
    assert (~has_data).sum() == 1


@one_stack
def test_undeclared_fill_value_is_logged_once_in_training(tmp_path):
    write_dataset_with_fill_value(1e20)
    config = write_small_config("upernet_veca_b_raster", tmp_path, "d", class_names=["a", "b"])
    assert run_command("train", config, "--max-iters", 2).count("train/a.tif holds a fill") <= 1
    assert next(Path("run").glob("*/*.log")).read_text().count("train/a.tif holds a fill") == 1


def test_alpha_band_is_classified_once_for_the_whole_dataset():
    data_path = CASES / "fourth_band_is_data.tif"
    with rasterio.open(data_path) as file:
        values = file.read()
    values[3] = 0  # On its own, this file would be classified as fully transparent.
    zero_path = write_tiff("zero.tif", values, photometric="rgb", alpha="yes")
    for stats in (
        measure_stats(zero_path, data_path),
        measure_stats(zero_path, bands=[1, 2, 3, 4]),
    ):
        assert stats.bands == [1, 2, 3, 4]
        assert stats.alpha == "data"
        for path in (zero_path, data_path):
            assert read_model_input(stats, path)[1].all()
    assert read_model_input(measure_stats(data_path, bands=[1, 2, 3]), zero_path)[1].all()


def test_declared_scales_apply_except_for_band_stats_of_release_0_2():
    paths = [CASES / "offset_none.tif", CASES / "offset_1000.tif"]
    stats = measure_stats(paths[0])
    first, second = (read_model_input(stats, path)[0] for path in paths)
    np.testing.assert_allclose(first, second, atol=1e-6)

    rgb_format = RGBFormat((1, 2, 3), (0, 0.5))
    first, second = (read_rgb_array(path, rgb_format).astype(int) for path in paths)
    assert np.abs(first - second).max() <= 1
    with pytest.raises(DataError, match="apply_scales=False"):
        read_rgb_array(paths[0], RGBFormat((1, 2, 3), (0, 5000)))

    old_stats = BandStats([1, 2, 3, 4], 4, "uint16", [0] * 4, [1] * 4, [])
    first, second = (read_model_input(old_stats, path)[0] for path in paths)
    assert (second - first == 1000).all()


def write_named_bands(path, values, names=("red", "green", "blue"), resolution=10):
    transform = rasterio.Affine(resolution, 0, 320_000, 0, -resolution, 2_790_000)
    with rasterio.open(write_tiff(path, values, transform=transform), "r+") as file:
        file.descriptions = names
    return path


def test_prediction_matches_the_bands_resolution_and_units_of_training(tmp_path):
    waves = np.sin(np.indices((64, 96)).sum(axis=0) / [[[5.0]], [[8.0]], [[13.0]]])
    values = (3000 + 1000 * waves).astype(np.float32)
    for offset, split in enumerate(("train", "val")):
        write_named_bands(f"d/images/{split}/a.tif", values + offset)
        write_tiff(f"d/annotations/{split}/a.tif", (waves[0] > 0).astype(np.uint8))
    config = write_small_config("upernet_veca_b_raster", tmp_path, "d", class_names=["a", "b"])
    run_command("train", config, "--max-iters", 4)
    default_predictor = mmveca.Predictor("run/iter_4.pth")

    def predict(path, options=None):
        predictor = default_predictor
        if options:
            predictor = mmveca.Predictor("run/iter_4.pth", options=options)
        return predictor(path, probabilities=True).probabilities[1]

    expected = predict(write_named_bands("a.tif", values))
    reordered = write_named_bands("b.tif", values[[2, 0, 1, 0]], ("Blue", "RED", "green", "cirrus"))
    np.testing.assert_equal(predict(reordered), expected)
    renamed = write_named_bands("c.tif", values, ("B4", "B3", "B2"))
    with pytest.raises(DataError, match="image_bands=1,2,3"):
        predict(renamed)
    np.testing.assert_equal(predict(renamed, {"image_bands": [1, 2, 3]}), expected)

    fine = write_named_bands("d.tif", values.repeat(3, 1).repeat(3, 2), resolution=10 / 3)
    np.testing.assert_allclose(predict(fine), expected.repeat(3, 0).repeat(3, 1), atol=1e-5)
    assert not np.allclose(predict(fine, {"native.resample": False})[::3, ::3], expected)
    coarse = write_named_bands("e.tif", values.reshape(3, 32, 2, 48, 2).mean((2, 4)), resolution=20)
    assert np.corrcoef(predict(coarse).ravel(), expected[1::2, 1::2].ravel())[0, 1] > 0.98

    for factor in (1e-4, 255 / 10_000, 10):
        with pytest.raises(DataError, match=r"run from .* trained on 2000 to 4000"):
            predict(write_named_bands("f.tif", values * np.float32(factor)))
    assert predict("f.tif", {"native.check_values": False}).shape == expected.shape
    # Half the brightness is a change of illumination, and not of units.
    assert predict(write_named_bands("g.tif", values / 2)).shape == expected.shape


def test_declared_nodata_disables_the_common_fill_values():
    values = np.array([[-9999, 1e20, -1, 5]], np.float32)
    assert read_values(write_tiff("a.tif", values, nodata=-1)).mask.ravel().tolist() == [0, 0, 1, 0]


def test_gray_model_accepts_gray_stored_as_rgb_and_refuses_color():
    gray_path = save_image(NOISE[0], Path("gray.png"))
    rgb_path = save_image(np.dstack([NOISE[0]] * 3), Path("rgb.png"))
    stats = measure_stats(gray_path)
    np.testing.assert_equal(read_model_input(stats, rgb_path), read_model_input(stats, gray_path))
    with pytest.raises(DataError, match="3 band"):
        read_model_input(stats, save_image(np.dstack(NOISE), Path("color.png")))


def test_measured_range_ignores_a_hot_pixel():
    values = np.random.default_rng(0).integers(0, 1024, (200, 200), np.uint16)
    values[7, 7] = 60_000
    path = write_tiff("a.tif", values)
    with pytest.raises(DataError, match="image_range=0,1023"):
        read_rgb_array(path)
    assert read_rgb_array(path, RGBFormat(range="auto")).mean() == pytest.approx(128, abs=2)


def test_mask_on_another_grid_is_aligned_by_its_georeference_or_refused():
    expected = read_labels(CASES / "scene_mask.tif")
    np.testing.assert_equal(read_labels(CASES / "mask_surrounding.tif"), expected)
    with pytest.raises(DataError, match="does not overlap its image"):
        read_labels(CASES / "mask_other_zone.tif", label_outside="unlabelled")

    with rasterio.open(CASES / "mask_surrounding.tif") as file:
        transform, width, height = calculate_default_transform(
            file.crs, 4326, 512, 512, *file.bounds
        )
        warped = np.zeros((height, width), np.uint8)
        reproject(
            rasterio.band(file, 1),
            warped,
            dst_transform=transform,
            dst_crs="EPSG:4326",
            resampling=Resampling.nearest,
        )
    write_tiff("degrees.tif", warped, crs="EPSG:4326", transform=transform)
    np.testing.assert_equal(read_labels("degrees.tif"), expected)
    window = Window(9, 30, 40, 7)
    np.testing.assert_equal(read_labels("degrees.tif", window=window), expected[window.slices])

    with rasterio.open(CASES / "scene_mask.tif") as file:
        write_tiff("partial.tif", expected[:20], crs=file.crs, transform=file.transform)
    with pytest.raises(DataError, match="label_outside=unlabelled"):
        read_labels("partial.tif")
    expected[20:] = 255
    np.testing.assert_equal(read_labels("partial.tif", label_outside="unlabelled"), expected)


@pytest.mark.parametrize("declared_by", ["nodata", "alpha", "mask"])
def test_invalid_mask_pixels_are_ignored_by_open_labels_and_load_mask(declared_by):
    labels = NOISE[0] % 2
    is_valid = NOISE[1] > 50
    stored_values = np.where(is_valid, labels, np.int16(-1))
    if declared_by == "alpha":
        alpha = 255 * is_valid.astype(np.uint8)
        mask_path = save_image(np.dstack([labels, alpha]), Path("mask.png"))
    elif declared_by == "nodata":
        mask_path = write_tiff("mask.tif", stored_values, nodata=-1)
    else:
        mask_path = write_tiff("mask.tif", stored_values)
        with rasterio.open(mask_path, "r+") as file:
            file.write_mask(is_valid)
    image_path = write_tiff("a.tif", NOISE)
    expected = np.where(is_valid, labels, 255)
    np.testing.assert_equal(read_labels(mask_path, image_path), expected)
    sample = dict(
        img_path=image_path,
        seg_map_path=mask_path,
        ori_shape=labels.shape,
        seg_fields=[],
        label_table=LabelTable("ab", False),
    )
    np.testing.assert_equal(LoadMask()(sample)["gt_seg_map"], expected)


def test_rgb_model_predicts_no_label_for_nodata_pixels():
    predictor = mmveca.Predictor(STORED_FILES / "v0.2" / "run" / "iter_30.pth")
    for native in (False, True):
        prediction = predictor(CASES / "dark_with_nodata_0.tif", native=native)
        assert (prediction.segmentation == 255).sum() == 8 * 64
        assert sum(segment["pixels"] for segment in prediction.to_dict()["segments"]) == 56 * 64
        assert prediction.overlay().size == (64, 64)


@pytest.mark.parametrize(
    ("config_name", "class_names"),
    [("upernet_veca_b_custom.py", "a,b"), ("mask_rcnn_veca_b_custom.py", "a")],
)
def test_check_data_names_an_unsupported_label_format(config_name, class_names):
    data_root = write_segmentation_dataset(Path("d"), ("train", "val"))
    for path in data_root.glob("annotations/*/*.png"):
        path.rename(path.with_suffix(".npy"))
    options = ["--data-root", data_root, "--cfg-options", f"class_names={class_names}"]
    message = run_failing_command("check_data", config_name, *options)
    assert "9 .npy file(s). If those are labels (NumPy)" in message


def test_real_slide_opens_as_one_image_with_its_resolution(sample_data_root):
    with open_image(sample_data_root / "slide" / "cmu_small_region.svs") as slide:
        assert (slide.height, slide.width, slide.band_count) == (2967, 2220, 3)
        assert slide.resolution == pytest.approx(0.499e-6)
