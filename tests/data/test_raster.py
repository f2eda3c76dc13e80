"""Training on rasters with any number of bands."""

import shutil
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import rasterio
import torch
from convergence import SEGMENTOR_OPTIONS, train_and_score
from support import (
    MICRO_ARCH,
    read_json,
    record_calls,
    run_command,
    run_failing_command,
    write_small_config,
    write_tiff,
)
from torch.testing import assert_close

import mmveca
from mmveca.engine import jobs

CONFIG = "upernet_veca_b_raster"
CLASS_NAMES = ["dry", "wet"]


def write_five_band_dataset(root):
    """Write float rasters whose classes differ only in band 5, with NaN pixels and void labels."""
    rng = np.random.default_rng(0)
    for split in ("train", "val"):
        for index, (height, width) in enumerate([(96, 128), (192, 256)]):
            labels = rng.integers(0, 2, (height // 16, width // 16)).repeat(16, 0).repeat(16, 1)
            values = rng.normal(1000, 100, (5, height, width)).astype(np.float32)
            values[4] = 0.1 * labels + rng.normal(0, 0.01, labels.shape)
            values[:, :20, :30] = np.nan
            labels[-9:] = -1
            write_tiff(root / "images" / split / f"{index}.tif", values)
            write_tiff(root / "annotations" / split / f"{index}.tif", labels.astype(np.int16))
    return root


def read_tiff(path, *bands):
    with rasterio.open(path) as file:
        return file.read(*bands)


def test_model_learns_from_band_5_and_infer_uses_its_band_stats(tmp_path):
    data_root = write_five_band_dataset(tmp_path / "data")
    options = dict(
        SEGMENTOR_OPTIONS, class_names=CLASS_NAMES, label_void=-1, image_bands=[2, 5, 1, 3]
    )
    config, checkpoint, scores = train_and_score(CONFIG, tmp_path, data_root, 30, (), options)
    assert scores["mIoU"] > 80

    training_paths = data_root.glob("images/train/*")
    bands = np.hstack([read_tiff(path, [2, 5]).reshape(2, -1) for path in training_paths])
    stats = torch.load(checkpoint)["meta"]["dataset_meta"]["reading"]["band_stats"]
    assert stats["mean"][:2] == pytest.approx(np.nanmean(bands, axis=1, dtype=float))
    assert stats["std"][:2] == pytest.approx(np.nanstd(bands, axis=1, dtype=float))

    shutil.rmtree(data_root / "images" / "train")
    values = read_tiff(data_root / "images/val/0.tif")
    write_tiff("in/short.tif", values[:4])
    write_tiff("in/a.tif", values)
    published = run_command("publish", checkpoint).strip()
    run_command("infer", config, published, "in", "--out-dir", "out")
    assert "short.tif has 4 band(s)" in read_json("out/results.json")["skipped"][0]["error"]
    predicted = read_tiff("out/masks/a.tif.tif", 1)
    expected = read_tiff(data_root / "annotations/val/0.tif", 1)
    assert (predicted[:20, :30] == 255).all()
    assert (predicted == expected)[20:-9].mean() > 0.9

    predictor = mmveca.Predictor(config, published, options={"image_bands": [4, 1, 5, 3]})
    reversed_path = write_tiff("reversed.tif", values[::-1])
    np.testing.assert_equal(predictor(reversed_path).segmentation, predicted)


def test_crops_are_read_by_window_and_sampled_by_area(tmp_path, monkeypatch):
    data_root = write_five_band_dataset(tmp_path / "data")
    config = write_small_config(CONFIG, tmp_path, data_root, class_names=CLASS_NAMES, label_void=-1)
    loader = jobs.build_runner(mmveca.load_config(config)).train_dataloader
    draw_counts = Counter(islice(loader.batch_sampler.sampler, 2000))
    assert draw_counts[1] / draw_counts[0] == pytest.approx(4, rel=0.15)
    read_values = []
    record_calls(monkeypatch, "mmveca.data.pixels.gdal.GDALRaster.read", read_values)
    for _ in range(30):
        sample = loader.dataset[0]
        labels = sample["data_samples"].gt_sem_seg.data[0]
        assert sample["inputs"].isfinite().all()
        # Color jitter would change band 5's values.
        assert ((sample["inputs"][4] > 0.05) == labels)[labels != 255].all()
    assert {values.shape[1:] for values in read_values} == {(64, 64)}


def test_check_data_reports_void_label_and_shifted_mask(tmp_path):
    data_root = write_five_band_dataset(tmp_path / "data")
    config = write_small_config(CONFIG, tmp_path, data_root, class_names=CLASS_NAMES)
    assert "set label_void=-1" in run_failing_command("check_data", config)
    mask_path = data_root / "annotations/val/0.tif"
    shifted = rasterio.Affine(10, 0, 320_050, 0, -10, 2_790_000)
    write_tiff(mask_path, read_tiff(mask_path), transform=shifted)
    message = run_failing_command("check_data", config, "--cfg-options", "label_void=-1")
    assert f"{mask_path} covers only a part" in message


@pytest.mark.parametrize("rgb_channels", [[3, 2, 0], []])
def test_rgb_weights_give_the_same_features_from_more_bands(rgb_channels):
    rgb_model = mmveca.VECA(MICRO_ARCH).eval()
    torch.save(rgb_model.state_dict(), "rgb.pth")
    model = mmveca.VECA(MICRO_ARCH, in_channels=5, rgb_channels=rgb_channels, pretrained="rgb.pth")
    model.eval().init_weights()
    # Without RGB channels, the features match for a gray image, whose bands are all equal.
    bands = torch.randn(1, 5 if rgb_channels else 1, 32, 32).expand(1, 5, 32, 32)
    assert_close(model(bands), rgb_model(bands[:, rgb_channels or [0] * 3]), atol=1e-4, rtol=0)


def test_real_sentinel_2_raster_trains_from_rgb_weights(sample_data_root, trained, tmp_path):
    for split in ("train", "val"):
        for directory, name in (("images", "S2Hand"), ("annotations", "LabelHand")):
            Path("data", directory, split).mkdir(parents=True)
            shutil.copy(
                sample_data_root / f"geotiff/Spain_7370579_{name}.tif",
                f"data/{directory}/{split}/a.tif",
            )
    config = write_small_config(
        CONFIG, tmp_path, "data", class_names=CLASS_NAMES, label_void=-1, rgb_bands=[4, 3, 2]
    )
    log = run_command("train", config, "--max-iters", 2, "--pretrained", trained("cls").checkpoint)
    for phrase in ("Band 13: mean", "go to input channels [3, 2, 1] of 13", "mIoU: "):
        assert phrase in log


def test_bands_are_measured_before_a_derived_crop_size_is_filled_in(tmp_path):
    pipeline = [
        dict(type="LoadCrop", crop_size=96),
        dict(type="RandomCrop", crop_size=None),
        dict(type="PackSegInputs"),
    ]
    options = {"class_names": CLASS_NAMES, "train_dataloader.dataset.pipeline": pipeline}
    cfg = mmveca.load_config(CONFIG, data_root=write_five_band_dataset(tmp_path), pretrained="none")
    cfg.merge_from_dict(dict(options, label_void=-1))
    assert len(mmveca.resolve(cfg).band_stats["mean"]) == 5
