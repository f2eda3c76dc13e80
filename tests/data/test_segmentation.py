"""A user's segmentation dataset: file variants that load, and errors that stop the run."""

import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.registry import DATASETS, DefaultScope
from PIL import Image
from support import (
    call_cli,
    draw_sample,
    one_stack,
    run_command,
    run_failing_command,
    save_image,
    write_segmentation_dataset,
    write_small_config,
)

import mmveca
from mmveca.data.pixels.rgb import read_rgb_array
from mmveca.data.sets import check
from mmveca.errors import DataError, OptionError
from mmveca.heads.losses import WeightedCrossEntropy

CLASSES = ["nothing", "l'été", "土", "sun $x$", "house", "big tree", 'a "pond"']
ROOT = Path("my données")
IMAGE = ROOT / "images/train/0.jpg"
MASK = ROOT / "annotations/train/0.png"
PIPELINE = [dict(type="LoadPhoto"), dict(type="LoadMask")]
STOCK_PIPELINE = [dict(type="LoadImageFromFile"), dict(type="LoadAnnotations")]


@pytest.fixture(scope="module")
def custom_config(tmp_path_factory):
    directory = tmp_path_factory.mktemp("custom")
    return write_small_config("upernet_veca_b_custom", directory, ROOT, class_names=CLASSES)


@pytest.fixture(autouse=True)
def dataset_files(seed_and_change_directory):
    write_segmentation_dataset(ROOT, ("train", "val"))


def build_dataset(pipeline, dataset_type="CheckedSegDataset", **reading):
    config = dict(
        type=dataset_type,
        data_prefix=dict(img_path=str(IMAGE.parent), seg_map_path=str(MASK.parent)),
        pipeline=pipeline,
        metainfo=dict(classes=CLASSES, reading=reading),
    )
    with DefaultScope.overwrite_default_scope("mmseg"):
        return DATASETS.build(config)


def load_samples(dataset):
    samples = [dataset[index] for index in range(len(dataset))]
    return [(sample["img"], sample["gt_seg_map"]) for sample in samples]


def read_pixels(path):
    return np.array(Image.open(path))


def make_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def resave_image(suffix, mode="RGB", degrees=0, **save_options):
    """Replace `IMAGE` with a converted and rotated copy."""
    image = Image.open(IMAGE).convert(mode).rotate(degrees, expand=True)
    IMAGE.unlink()
    save_image(image, IMAGE.with_suffix(suffix), **save_options)


def resave_mask_with_palette():
    mask = Image.fromarray(read_pixels(MASK))
    mask.putpalette(list(range(255, 0, -1)) * 3)
    save_image(mask, MASK)


def add_system_files():
    names = (".DS_Store", "._0.jpg", "._0.png", "Thumbs.db", "__MACOSX/1.png", ".cache/a.png")
    for directory in (IMAGE.parent, MASK.parent):
        for name in names:
            (directory / name).parent.mkdir(exist_ok=True)
            (directory / name).write_bytes(b"\0\5\26\7")


def rename_with_different_unicode_forms():
    IMAGE.rename(IMAGE.with_stem(unicodedata.normalize("NFD", "0 café 猫.v2")))
    MASK.rename(MASK.with_stem("0 café 猫.v2"))


def rotate_image_and_mask_with_exif():
    resave_image(".png", degrees=180, exif=make_exif(3))
    save_image(read_pixels(MASK)[::-1, ::-1], MASK, exif=make_exif(3))


VALID_VARIANTS = {
    "upper case": lambda: IMAGE.rename(IMAGE.with_suffix(".JPG")),
    "jpeg": lambda: IMAGE.rename(IMAGE.with_suffix(".jpeg")),
    "png": lambda: resave_image(".png"),
    "RGBA": lambda: resave_image(".png", "RGBA"),
    "CMYK": lambda: resave_image(".tif", "CMYK"),
    "palette mask": resave_mask_with_palette,
    "16-bit mask": lambda: save_image(read_pixels(MASK).astype(np.uint16), MASK),
    "RGB mask": lambda: save_image(Image.open(MASK).convert("RGB"), MASK),
    "RGBA mask": lambda: save_image(Image.open(MASK).convert("RGBA"), MASK),
    "system files": add_system_files,
    "Unicode names": rename_with_different_unicode_forms,
    "EXIF on the image": lambda: resave_image(".png", degrees=90, exif=make_exif(6)),
    "EXIF on both": rotate_image_and_mask_with_exif,
}


@pytest.mark.parametrize("variant", VALID_VARIANTS)
def test_file_variant_loads_as_mmseg_loads_the_clean_files(variant):
    expected = load_samples(build_dataset(STOCK_PIPELINE, "BaseSegDataset"))
    VALID_VARIANTS[variant]()
    np.testing.assert_equal(load_samples(build_dataset(PIPELINE)), expected)


@pytest.mark.parametrize("pipeline", [PIPELINE, STOCK_PIPELINE], ids=["mmveca", "stock"])
def test_dataset_runs_its_pipeline_as_written(pipeline):
    transforms = build_dataset(pipeline).pipeline.transforms
    assert [dict(type=type(transform).__name__) for transform in transforms] == pipeline


def test_transforms_take_reading_options_from_the_sample():
    default_dataset = build_dataset(PIPELINE)
    bgr, labels = load_samples(default_dataset)[0]
    assert (labels == 1).any()
    other_dataset = build_dataset([], image_bands=[3, 2, 1], label_void=1)
    sample = default_dataset.pipeline(other_dataset.get_data_info(0))
    np.testing.assert_equal(sample["img"], bgr[..., ::-1])
    np.testing.assert_equal(sample["gt_seg_map"], np.where(labels == 1, 255, labels))


def test_load_mask_skips_unlabeled_samples_and_refuses_a_stock_dataset():
    assert "gt_seg_map" not in build_dataset(PIPELINE).pipeline(dict(img_path=str(IMAGE)))
    with pytest.raises(OptionError, match=r"LoadMask works only .*LoadAnnotations"):
        build_dataset(PIPELINE, "BaseSegDataset")[0]


def test_reduce_zero_label_of_load_mask_must_match_the_dataset():
    with pytest.raises(DataError, match="reduce_zero_label is False in the dataset, and True"):
        build_dataset([dict(type="LoadPhoto"), dict(type="LoadMask", reduce_zero_label=True)])


def test_gray_and_cmyk_images_are_converted_to_rgb():
    image = draw_sample(0)[0]
    gray = np.array(image.convert("L"))
    for name, values in (("8.png", gray), ("16.png", gray.astype(np.uint16) * 257)):
        rgb = read_rgb_array(save_image(values, Path(name)))
        np.testing.assert_equal(rgb, np.dstack([gray] * 3))
    rgb = read_rgb_array(save_image(image.convert("CMYK"), Path("cmyk.jpg"), quality=100))
    assert np.abs(rgb - np.asarray(image, int)).max() <= 3


def truncate_image():
    IMAGE.write_bytes(IMAGE.read_bytes()[:900])


def clear_validation_images():
    shutil.rmtree(ROOT / "images" / "val")
    (ROOT / "images" / "val").mkdir()


# A function that breaks the dataset, and the path and the phrase that the error must contain.
INVALID_VARIANTS = {
    "no mask": (MASK.unlink, IMAGE, "No mask"),
    "sizes": (lambda: save_image(read_pixels(MASK)[:40], MASK), MASK, "Resize the mask"),
    "truncated": (truncate_image, IMAGE, "truncated"),
    "not an image": (lambda: IMAGE.write_text("<html>"), IMAGE, "not an image"),
    "EXIF 90 degrees": (lambda: resave_image(".jpg", exif=make_exif(6)), IMAGE, "EXIF"),
    "EXIF 180 degrees": (lambda: resave_image(".jpg", exif=make_exif(3)), IMAGE, "EXIF"),
    "color": (lambda: save_image(draw_sample(0)[0], MASK), MASK, "color mask"),
    "0/255": (
        lambda: save_image((read_pixels(MASK) > 2).astype(np.uint8) * 255, MASK),
        MASK,
        "Save it as 1",
    ),
    "range": (lambda: save_image(read_pixels(MASK) + 20, MASK), MASK, "out of range: 21"),
    "16-bit range": (
        lambda: save_image(read_pixels(MASK).astype(np.uint16) + 256, MASK),
        MASK,
        "range: 257",
    ),
    "duplicate stem": (
        lambda: shutil.copy(IMAGE, IMAGE.with_suffix(".jpeg")),
        IMAGE,
        "only in their suffix",
    ),
    "empty split": (clear_validation_images, ROOT / "images" / "val", "split is empty"),
}


@pytest.mark.parametrize("variant", INVALID_VARIANTS)
def test_check_data_names_the_invalid_file(custom_config, variant):
    break_dataset, path, phrase = INVALID_VARIANTS[variant]
    break_dataset()
    message = run_failing_command("check_data", custom_config)
    assert str(path) in message
    assert phrase in message


@one_stack
@pytest.mark.parametrize("variant", INVALID_VARIANTS)
def test_train_names_the_invalid_file_before_its_first_step(custom_config, variant):
    break_dataset, path, phrase = INVALID_VARIANTS[variant]
    break_dataset()
    message = run_failing_command("train", custom_config, "--work-dir", "run")
    assert str(path) in message
    assert phrase in message


def test_reduce_zero_label_must_agree_between_the_splits(custom_config):
    option = "val_dataloader.dataset.reduce_zero_label=True"
    message = run_failing_command("check_data", custom_config, "--cfg-options", option)
    assert "reduce_zero_label differs" in message


def test_error_in_a_loader_worker_names_the_file_without_a_traceback(custom_config):
    truncate_image()
    options = ["--cfg-options", "train_dataloader.num_workers=1"]
    status, _, message = call_cli(
        "train", custom_config, "--skip-data-check", "--work-dir", "run", *options
    )
    assert status == 1
    assert message.startswith(f"error: {IMAGE} is truncated")
    assert "Traceback" not in message


def test_class_names_reach_the_histogram_the_heads_and_the_dumped_config():
    Path("user_config.py").write_text(
        f'_base_ = "mmveca::upernet_veca_b_custom.py"\nclass_names = {CLASSES!r}', "utf-8"
    )
    config = write_small_config("user_config.py", Path("small"), ROOT)
    histogram = run_command("check_data", config)
    pixel_count = sum(int((read_pixels(path) == 1).sum()) for path in MASK.parent.iterdir())
    assert ["l'été", f"{pixel_count:,}"] in [line.split()[:2] for line in histogram.splitlines()]
    assert "Never seen: nothing" in histogram
    assert 'a "pond"' in run_command("train", config, "--max-iters", 1)
    checkpoint = torch.load("small/run/iter_1.pth")
    for head in ("decode_head", "auxiliary_head"):
        assert len(checkpoint["state_dict"][f"{head}.conv_seg.bias"]) == len(CLASSES)
    assert mmveca.load_config("small/run/config.py").class_names == CLASSES
    message = run_failing_command("check_data", "upernet_veca_b_custom", "--data-root", ROOT)
    assert "class_names" in message


class IndexRecordingDataset(check.CheckableDataset):
    """A dataset without files that records which samples are checked."""

    def __init__(self, size):
        self.size = size
        self.read_indices = []
        self.metainfo = {}

    def __len__(self):
        return self.size

    def read_labels(self, index):
        self.read_indices.append(index)
        return {}


@pytest.mark.parametrize(("size", "expected_count"), [(1000, 1000), (1_281_167, 300)])
def test_quick_check_reads_all_of_a_small_dataset_and_samples_a_large_one(size, expected_count):
    dataset = IndexRecordingDataset(size)
    check.run_quick_check(dataset)
    assert len(set(dataset.read_indices)) == expected_count
    assert max(dataset.read_indices) > 0.9 * size


def test_image_above_the_pixel_limit_is_refused_before_decoding(monkeypatch):
    truncate_image()
    monkeypatch.setenv("MMVECA_MAX_PIXELS", "1000")
    with pytest.raises(DataError, match=r"0\.jpg is 64 x 48 pixels, .*limit of 1,000"):
        read_rgb_array(IMAGE)


def test_weighted_cross_entropy_matches_torch_with_ignored_pixels():
    logits = torch.randn(2, 3, 4, 4)
    labels = torch.randint(3, (2, 4, 4))
    labels[0] = 255
    weights = [1.0, 2.0, 5.0]
    expected = torch.nn.functional.cross_entropy(
        logits, labels, torch.tensor(weights), ignore_index=255
    )
    torch.testing.assert_close(WeightedCrossEntropy(weights)(logits, labels), expected)
    assert WeightedCrossEntropy(weights)(logits[:1], labels[:1]) == 0
