"""Dataset layouts as labeling tools export them, and datasets inside wrappers."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from detection_data import read_histogram_rows, resolve_config, score_ground_truth
from mmengine.config import Config
from PIL import Image
from pycocotools.mask import decode
from support import (
    draw_sample,
    one_stack,
    read_json,
    run_command,
    run_failing_command,
    save_image,
    write_coco_dataset,
    write_small_config,
)

import mmveca
from mmveca.data.sets.annotation_sources import read_source

SEGMENTATION_CONFIG = "upernet_veca_b_custom.py"
DETECTION_CONFIG = "mask_rcnn_veca_b_custom.py"
STANDARD_PATTERNS = ("images/{}/{}.jpg", "annotations/{}/{}.png")


def write_samples(root, image_pattern, mask_pattern, val_name="val"):
    """Write two images and masks for each split. A pattern takes the split's name and an index."""
    for split, split_name in (("train", "train"), ("val", val_name)):
        for index in range(2):
            image, mask = draw_sample((split, index))
            save_image(image, Path(root, image_pattern.format(split_name, index)))
            save_image(mask, Path(root, mask_pattern.format(split_name, index)))


def read_pixel_counts(root, *options):
    options = ["--cfg-options", "class_names=a,b,c,d,e,f,g", *options]
    return read_histogram_rows(SEGMENTATION_CONFIG, "--data-root", root, *options)


@pytest.fixture(scope="module")
def standard_pixel_counts(tmp_path_factory):
    root = tmp_path_factory.mktemp("standard")
    write_samples(root, *STANDARD_PATTERNS)
    pixel_counts = read_pixel_counts(root)
    assert pixel_counts
    return pixel_counts


@pytest.mark.parametrize(
    ("image_pattern", "mask_pattern", "options"),
    [
        ("{}/{}.jpg", "{}/{}.png", []),
        ("{}/{}.jpg", "{}/{}_mask.png", []),
        ("{}/{}.jpg", "{}/{}_mask.png", ["seg_map_suffix=_mask.png"]),
        ("{}/{}.png", "{}/{}_mask.png", []),
        ("{}/{}.png", "{}/{}_mask.png", ["seg_map_suffix=_mask.png"]),
        ("{}/{}_sat.png", "{}/{}.png", ["img_suffix=_sat.png"]),
        ("images/{}/{}.jpg", "annotations/{}/{}_gt.png", []),
        ("images/{}/{}.jpg", "annotations/{}/{}_gt.png", ["seg_map_suffix=_gt.png"]),
    ],
)
def test_shared_directories_and_suffixes_give_the_standard_layouts_labels(
    standard_pixel_counts, image_pattern, mask_pattern, options
):
    write_samples("data", image_pattern, mask_pattern, val_name="valid")
    assert read_pixel_counts("data", *options) == standard_pixel_counts


def test_roboflow_coco_export_is_loaded_and_scored():
    coco_root = write_coco_dataset(Path("coco"))
    for coco_split, roboflow_split in (("train2017", "train"), ("val2017", "valid")):
        directory = shutil.copytree(coco_root / coco_split, Path("data", roboflow_split))
        annotation_file = coco_root / f"annotations/instances_{coco_split}.json"
        shutil.copy(annotation_file, directory / "_annotations.coco.json")
    expected_rows = read_histogram_rows(DETECTION_CONFIG, "--data-root", coco_root)
    assert expected_rows
    assert read_histogram_rows(DETECTION_CONFIG, "--data-root", "data") == expected_rows
    assert score_ground_truth(resolve_config(config=DETECTION_CONFIG))["coco/bbox_mAP"] == 1


@pytest.mark.parametrize("encoding", ["gray", "palette", "RGB", "16 bits"])
def test_instance_mask_gives_each_objects_box_and_mask(encoding):
    ids = np.zeros((48, 64), np.uint8)
    ids[5:20, 10:30] = 1
    ids[15:40, 25:28] = 2
    palette = np.array([[0, 0, 0], [0, 0, 255], [9, 0, 0]], np.uint8)
    pixels = {"gray": ids, "palette": ids, "RGB": palette[ids], "16 bits": ids * np.uint16(300)}
    mask = Image.fromarray(pixels[encoding])
    if encoding == "palette":
        mask.putpalette(palette.tobytes())
    save_image(mask, Path("masks/a.png"))
    save_image(draw_sample(0)[0], Path("images/a.jpg"))
    annotations = read_source("masks", photo_folder="images")["annotations"]
    assert [annotation["bbox"] for annotation in annotations] == [[10, 5, 20, 15], [25, 15, 3, 25]]
    masks = [decode(annotation["segmentation"]) for annotation in annotations]
    np.testing.assert_equal(masks, [ids == 1, ids == 2])


@one_stack
def test_instance_masks_train_and_are_scored(tmp_path):
    write_samples("data", *STANDARD_PATTERNS)
    config = write_small_config(DETECTION_CONFIG, tmp_path, "data", class_names=["thing"])
    assert score_ground_truth(resolve_config(config=config))["coco/bbox_mAP"] == 1
    log = run_command("train", config, "--max-iters", 1)
    assert "loss_mask: " in log
    assert "coco/segm_mAP" in log


def test_instance_masks_with_several_class_names_are_rejected():
    write_samples("data", *STANDARD_PATTERNS)
    flags = ["--data-root", "data", "--cfg-options", "class_names=a,b"]
    assert "give no classes" in run_failing_command("check_data", DETECTION_CONFIG, *flags)


def wrap_dataset(wrapper_type, dataset):
    if wrapper_type == "RepeatDataset":
        return dict(type=wrapper_type, times=2, dataset=dataset)
    if wrapper_type == "ConcatDataset":
        return dict(type=wrapper_type, datasets=[dataset, dataset])
    *transforms, pack = dataset["pipeline"]
    return dict(type=wrapper_type, dataset=dict(dataset, pipeline=transforms), pipeline=[pack])


def write_config(cfg):
    cfg.work_dir = "run"
    Config(cfg.to_dict(), format_python_code=False).dump("wrapped.py")
    return "wrapped.py"


def assert_same_scores(config, run, tolerance):
    """Assert that testing the checkpoint of `run` with `config` reproduces the run's scores."""
    run_command("test", config, run.checkpoint, "--work-dir", "run", "--out", "scores.json")
    scores = read_json("scores.json")
    for name in run.min_scores:
        assert scores[name] == pytest.approx(run.scores[name], abs=tolerance)


@one_stack
@pytest.mark.parametrize(
    ("task", "wrapper_type"),
    [
        ("segmentation", "RepeatDataset"),
        ("segmentation", "ConcatDataset"),
        ("segmentation", "MultiImageMixDataset"),
        ("detection", "RepeatDataset"),
        ("detection", "ConcatDataset"),
        ("detection", "MultiImageMixDataset"),
        ("classification", "RepeatDataset"),
        ("classification", "ConcatDataset"),  # mmpretrain has no MultiImageMixDataset
    ],
)
def test_wrapped_dataset_trains_and_gives_the_same_scores(converged_run, task, wrapper_type):
    run = converged_run(task)
    cfg = mmveca.load_config(run.config)
    for loader in (cfg.train_dataloader, cfg.test_dataloader):
        loader.dataset = wrap_dataset(wrapper_type, loader.dataset.to_dict())
    config = write_config(cfg)
    assert "(train) [1/1]" in run_command("train", config, "--max-iters", 1)
    assert_same_scores(config, run, tolerance=0.005)


def select_images(content, images, category_offset):
    """Return a COCO file's `images` with ids from 0, and with shifted category ids."""
    image_ids = {image["id"]: index for index, image in enumerate(images)}
    annotations = []
    for annotation in content["annotations"]:
        if annotation["image_id"] in image_ids:
            image_id = image_ids[annotation["image_id"]]
            category_id = annotation["category_id"] + category_offset
            annotations.append(dict(annotation, image_id=image_id, category_id=category_id))
    return dict(
        images=[dict(image, id=image_ids[image["id"]]) for image in images],
        categories=[
            dict(category, id=category["id"] + category_offset)
            for category in content["categories"]
        ],
        annotations=annotations,
    )


def test_concatenated_coco_files_with_conflicting_ids_score_as_one_file(converged_run):
    run = converged_run("detection")
    cfg = mmveca.load_config(run.config)
    dataset = cfg.test_dataloader.dataset.to_dict()
    content = read_json(Path(dataset["data_root"], dataset["ann_file"]))
    midpoint = len(content["images"]) // 2
    datasets = []
    for index, images in enumerate((content["images"][:midpoint], content["images"][midpoint:])):
        path = Path(f"{index}.json").resolve()
        path.write_text(json.dumps(select_images(content, images, category_offset=index)))
        datasets.append(dict(dataset, ann_file=str(path)))
    cfg.test_dataloader.dataset = dict(type="ConcatDataset", datasets=datasets)
    assert_same_scores(write_config(cfg), run, tolerance=0.002)
