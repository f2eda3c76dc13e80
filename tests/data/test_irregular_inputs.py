"""Irregular files are read correctly, or rejected with advice that works when it is followed."""

import builtins
import json
import os
import re
import shlex
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import shapely
from mmengine.dataset import BaseDataset
from PIL import Image
from rasterio.rio.main import main_group as run_rio
from support import (
    STORED_FILES,
    call_cli,
    draw_sample,
    one_stack,
    read_json,
    run_command,
    run_failing_command,
    save_image,
    write_segmentation_dataset,
    write_small_config,
)

import mmveca
from mmveca.data.pixels.bands import BandStats
from mmveca.data.sets import check, discovery
from mmveca.files import write_json

FIT_FLAGS = ["--max-iters", 1, "--pretrained", "none", "--work-dir", "w"]
PLAN_FLAGS = [*FIT_FLAGS, "--plan-only"]
JPEG_MASKS = STORED_FILES / "cases/exports/masks_as_jpeg"
FOREGROUND_PIXELS = 64  # in each mask of `write_samples`
LARGE_FOREGROUND_MASK = np.tri(48, 64, dtype=np.uint8) * 255


def parse_advice(message, flag="--cfg-options"):
    """Return the command-line arguments from the last `flag` to the end of `message`."""
    return shlex.split(message[message.rindex(flag) :])


def read_class_pixels():
    return mmveca.load_config("w/plan.py").class_pixels


def read_split_names(split):
    return Path(f"w/{split}.txt").read_text().split()


def write_samples(image_pattern, mask_pattern, count=6):
    for index in range(count):
        mask = np.zeros((48, 64), np.uint8)
        mask[8:16, index : index + 8] = 255
        save_image(draw_sample(index)[0], Path(image_pattern.format(index)))
        save_image(mask, Path(mask_pattern.format(index)))


@pytest.mark.parametrize(
    ("mask_pattern", "figure_stem", "advised_flag"),
    [
        ("my data/tiles/{}.png", "my data/figure", "--exclude"),
        ("my data/tiles/{}_mask.png", "my data/doc/a", "--cfg-options"),
    ],
)
def test_figure_among_the_samples_is_named_and_the_advice_excludes_it(
    mask_pattern, figure_stem, advised_flag
):
    write_samples("my data/tiles/{}.jpg", mask_pattern)
    for suffix in (".jpg", ".png"):
        save_image(np.tri(200, dtype=np.uint8) * 255, Path(figure_stem + suffix))
    message = run_failing_command("fit", "my data", *PLAN_FLAGS)
    assert f"{figure_stem}.jpg" in message
    run_command("fit", "my data", *PLAN_FLAGS, *parse_advice(message, advised_flag))
    assert read_class_pixels()[1] == 6 * FOREGROUND_PIXELS


def test_sample_that_is_an_outlier_in_one_respect_is_kept():
    write_samples("data/tiles/{}.jpg", "data/tiles/{}.png", count=10)
    write_samples("data/extra{}.jpg", "data/extra{}.png", count=1)
    save_image(LARGE_FOREGROUND_MASK, Path("data/tiles/3.png"))
    log = run_command("fit", "data", *PLAN_FLAGS)
    assert re.search(r"tiles/3.png holds \d+% of the foreground", log)
    assert "extra0" in read_split_names("train") + read_split_names("val")


def test_single_validation_image_is_not_an_outlier():
    write_samples("data/train/{}.jpg", "data/train/{}.png")
    write_samples("data/val/{}.jpg", "data/val/{}.png", count=1)
    save_image(LARGE_FOREGROUND_MASK, Path("data/val/0.png"))
    assert "Validation: 1 image" in run_command("fit", "data", *PLAN_FLAGS)


@one_stack
def test_excluded_files_are_absent_from_the_splits_and_the_stored_model():
    write_samples("data/images/{}.jpg", "data/masks/{}.png")
    shutil.copy("data/images/5.jpg", "data/images/5.jpeg")
    Path("data/train.txt").write_text("0\n1\n2\n5\n")
    Path("data/val.txt").write_text("3\n4\n")
    message = run_failing_command("fit", "data", *PLAN_FLAGS, "--exclude", "5", "typo")
    assert "matches no file" in message

    run_command("fit", "data", *FIT_FLAGS, "--exclude", Path("data/*/5").absolute(), "4.jpg")
    assert read_split_names("train") == ["0", "1", "2"]
    assert read_split_names("val") == ["3"]
    assert bytes(Path.cwd()) not in Path("w/model.pth").read_bytes()
    run_command("test", "w/model.pth", "--data-root", shutil.move("data", "moved"))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("paths", [["gray.png", "color.png"], ["color.png", "gray.png"]])
def test_gray_file_among_color_files_is_read_as_rgb(dtype, paths):
    color_pixels = np.asarray(draw_sample(0)[0]).astype(dtype)
    cv2.imwrite("gray.png", color_pixels[..., 0])
    cv2.imwrite("color.png", color_pixels)
    stats = BandStats.measure(paths, 10_000, None, None)
    with mmveca.open_image("gray.png") as image:
        pixels, _ = stats.create_reader(image).read(image.full_window)
    assert np.array_equal(pixels, color_pixels[..., [0, 0, 0]])


def test_fit_accepts_gray_training_images_with_color_validation_images():
    for split, count in (("train", 2), ("val", 1)):
        write_samples(f"data/images/{split}/{{}}.png", f"data/masks/{split}/{{}}.png", count)
    for path, mode in zip(Path("data/images/train").iterdir(), ("L", "LA"), strict=True):
        save_image(Image.open(path).convert(mode), path)
    run_command("fit", "data", *PLAN_FLAGS)
    assert "Every file is valid" in run_command("check_data", "w/plan.py")


@pytest.mark.parametrize("variant", ["unchanged", "one PNG", "shared directory", "with notes"])
def test_jpeg_masks_give_two_classes(variant):
    root = shutil.copytree(JPEG_MASKS, Path("data"))
    if variant == "one PNG":
        save_image(Image.open(root / "masks/im0.jpg"), root / "masks/im0.png")
        (root / "masks/im0.jpg").unlink()
    elif variant == "with notes":
        (root / "masks/notes.txt").write_text("exported on Monday")
    elif variant == "shared directory":
        for path in list(root.glob("masks/*")):
            path.rename(root / "images" / f"{path.stem}_mask.jpg")
        (root / "masks").rmdir()
    run_command("fit", root, *PLAN_FLAGS)
    assert read_class_pixels() == [6 * (96 * 64 - 720), 6 * 720]


def test_jpeg_masks_of_class_indices_are_rejected():
    for index in range(3):
        image, mask = draw_sample(index)
        save_image(image, Path(f"data/images/{index}.jpg"))
        save_image(mask, Path(f"data/masks/{index}.jpg"))
    assert "as PNG" in run_failing_command("fit", "data", *PLAN_FLAGS)


def test_suffix_option_is_advised_only_if_it_pairs_the_files():
    Path("data/labels").mkdir(parents=True)
    for index in range(3):
        save_image(draw_sample(index)[0], Path(f"data/images/sub/{index}.jpg"))
        Path(f"data/labels/{index}.txt").write_text("0 0.1 0.1 0.5 0.1 0.5 0.5\n")
    message = run_failing_command("fit", "data", *PLAN_FLAGS)
    assert "seg_map_suffix" not in message
    assert "same name and subdirectory" in message

    for index in range(3):
        os.renames(f"data/labels/{index}.txt", f"data/labels/sub/{index}.jpg.txt")
    _, option = parse_advice(run_failing_command("fit", "data", *PLAN_FLAGS))
    key, _, value = option.partition("=")
    split = discovery.find_split("data", "train", {key: value})
    assert list(split.labels) == ["sub/0", "sub/1", "sub/2"]


@pytest.mark.parametrize("flags", [[], ["--cfg-options", "class_names=background,building"]])
def test_half_filled_name_attribute_is_rejected_with_advice_on_label_field(flags):
    for image_index in range(2):
        features = []
        for index, name in enumerate(("Town hall", None, "School", None)):
            left = 12 * index + image_index
            geometry = shapely.box(left, 0, left + 9, 9).__geo_interface__
            features.append(dict(type="Feature", geometry=geometry, properties=dict(name=name)))
        save_image(draw_sample(image_index)[0], Path(f"data/{image_index}.jpg"))
        Path(f"data/{image_index}.geojson").write_text(json.dumps(features))
    advice = parse_advice(run_failing_command("fit", "data", *PLAN_FLAGS, *flags))
    run_command("fit", "data", *PLAN_FLAGS, *advice, *flags[1:])
    assert read_class_pixels()[1] == 8 * 81


@pytest.mark.parametrize(
    "flags",
    [
        ["--split", "test", "--cfg-options", "log_level=INFO"],
        ["--tta", "--cfg-options", "test_dataloader.dataset.data_prefix.img_path=images/testing"],
    ],
)
def test_images_without_labels_are_predicted_with_format_only(trained, flags):
    config, checkpoint, _ = trained("seg")
    root = write_segmentation_dataset(Path("ade"), counts=(1, 1))
    image_path = save_image(draw_sample(0)[0], root / "images/testing/ADE_test_1.jpg")
    command = ["test", config, checkpoint, "--data-root", root, "--work-dir", "w", *flags]
    message = run_failing_command(*command)
    assert "remove" not in message

    _, *advised_options = parse_advice(message.partition("DIR")[0] + "DIR")
    run_command(*command, *advised_options)
    labels = np.asarray(Image.open("DIR/ADE_test_1.png"))
    assert labels.shape == (48, 64)
    if "--tta" not in flags:
        expected = mmveca.Predictor(config, checkpoint)(image_path).segmentation
        assert np.array_equal(labels, expected + 1)


def test_png_above_the_pixel_limit_is_predicted_after_the_advised_conversion(trained, monkeypatch):
    config, checkpoint, _ = trained("seg")
    save_image(np.asarray(draw_sample(0)[0]).repeat(2, 0).repeat(2, 1), Path("a.png"))
    monkeypatch.setenv("MMVECA_MAX_PIXELS", str(100 * 100))
    command = ["infer", config, checkpoint, "--native", "--out-dir", "out"]
    message = call_cli(*command, "a.png").err
    assert "--native" not in message
    conversion = re.search(r"`rio (.*)`", message)[1].replace("IMAGE", "a.png")
    run_rio(conversion.split(), standalone_mode=False)
    assert "1 predicted" in run_command(*command, "a.png.tif")


def test_load_crop_in_the_rgb_config_names_the_config_that_supports_it(tmp_path):
    root = write_segmentation_dataset(Path("data"), ("train", "val"), (2, 1))
    pipeline = [dict(type="LoadCrop"), dict(type="PackSegInputs")]
    options = {"class_names": list("abcdefg"), "train_dataloader.dataset.pipeline": pipeline}
    config = write_small_config("upernet_veca_b_custom", tmp_path, root, **options)
    advised_name = re.search(r"\w+\.py", run_failing_command("check_data", config))[0]
    config = write_small_config(advised_name, tmp_path, root, **options)
    assert "Every file is valid" in run_command("check_data", config)


@pytest.mark.parametrize("name", ["a.gif", "a.png", "a.webp"])
def test_animation_is_reported_and_the_advice_predicts_every_frame(trained, monkeypatch, name):
    config, checkpoint, _ = trained("seg")
    frames = [Image.new("RGB", (32, 32), (red, 0, 0)) for red in (0, 80, 160)]
    frames[0].save(name, save_all=True, append_images=frames[1:], lossless=True)
    command = ["infer", config, checkpoint, name, "--out-dir", "out"]
    warnings = []
    monkeypatch.setattr("mmveca.data.pixels.opening.warn_once", warnings.append)
    run_command(*command)
    (message,) = set(warnings)
    assert "animation of 3 frames" in message

    run_command(*command, *parse_advice(message))
    frame_paths = [entry["image"] for entry in read_json("out/results.json")["results"]]
    assert [mmveca.open_image(path).values[0, 0, 0] for path in frame_paths] == [0, 80, 160]


class PathDataset(BaseDataset):
    def __init__(self, paths):
        self.paths = paths
        super().__init__(serialize_data=False)

    def load_data_list(self):
        return [dict(img_path=path) for path in self.paths]


def test_shared_image_check_opens_each_file_at_most_twice(monkeypatch):
    """In the worst case, all files have the same size and the same bytes in the middle."""
    paths = []
    for index in range(60):
        pixels = np.zeros((200, 200), np.uint8)
        pixels[0, 0] = index % 59
        paths.append(str(save_image(pixels, Path(f"{index}.bmp"))))
    train_dataset = PathDataset(paths[:30])
    val_dataset = PathDataset(paths[30:])
    warnings = []
    opened_paths = []
    open_file = builtins.open

    def record_open(path, *arguments):
        opened_paths.append(path)
        return open_file(path, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(check, "warn_once", warnings.append)
        patch.setattr(builtins, "open", record_open)
        check.warn_if_images_duplicated(train_dataset, val_dataset)
    assert len(opened_paths) <= 2 * len(paths)
    assert re.search(r"^1 held-out.* 59.bmp is 0.bmp", warnings[0])


def test_partial_file_of_a_dead_process_is_removed_on_the_next_write():
    dead_process_file = Path(".a.json.99999999.partial")
    live_process_file = Path(f".a.json.{os.getppid()}.partial")
    dead_process_file.touch()
    live_process_file.touch()
    write_json("a.json", {})
    assert not dead_process_file.exists()
    assert live_process_file.exists()
