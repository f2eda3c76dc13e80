"""`CheckedCocoDataset` and `CheckedCocoMetric` on equivalent and on invalid COCO files."""

import json
from functools import partial
from pathlib import Path

import pytest
from detection_data import (
    build_dataset,
    edit_json,
    get_samples,
    resolve_config,
    score_ground_truth,
)
from PIL import Image
from support import (
    OBJECT_CLASSES,
    one_stack,
    read_json,
    run_command,
    run_failing_command,
    write_coco_dataset,
    write_small_config,
)

import mmveca

DATA_ROOT = Path("data/custom")
VAL_FILE = DATA_ROOT / "annotations/instances_val2017.json"
VAL_IMAGE = DATA_ROOT / "val2017/0.jpg"
CONFIG = "mask_rcnn_veca_b_custom"


@pytest.fixture(autouse=True)
def coco_dataset(seed_and_change_directory):
    write_coco_dataset(DATA_ROOT)


def load_validation_samples(options=None):
    """Return the resolved config, and the samples of its validation set."""
    cfg = resolve_config(options, CONFIG, DATA_ROOT)
    return cfg, get_samples(build_dataset(cfg, "val"))


def get_labels(samples):
    return [instance["bbox_label"] for sample in samples for instance in sample["instances"]]


def save_with_bom_and_crlf():
    VAL_FILE.write_text(json.dumps(read_json(VAL_FILE), indent=1), "utf-8-sig", newline="\r\n")


def save_as_utf16():
    VAL_FILE.write_text(VAL_FILE.read_text(), "utf-16")


def save_integers_as_floats():
    VAL_FILE.write_text(json.dumps(json.loads(VAL_FILE.read_text(), parse_int=float)))


def reverse_categories():
    with edit_json(VAL_FILE) as content:
        content["categories"].reverse()


def renumber_categories():
    with edit_json(VAL_FILE) as content:
        for category in content["categories"]:
            category["id"] = 10 - category["id"]
        for annotation in content["annotations"]:
            annotation["category_id"] = 10 - annotation["category_id"]


def repeat_ids_and_remove_optional_fields():
    with edit_json(VAL_FILE) as content:
        for index, annotation in enumerate(content["annotations"]):
            annotation["id"] = index // 2
            del annotation["area"]
            del annotation["iscrowd"]


@pytest.mark.parametrize(
    "modify_file",
    [
        save_with_bom_and_crlf,
        save_as_utf16,
        save_integers_as_floats,
        reverse_categories,
        renumber_categories,
        repeat_ids_and_remove_optional_fields,
    ],
)
def test_equivalent_files_give_the_same_samples_and_score(modify_file):
    _, expected_samples = load_validation_samples()
    modify_file()
    cfg, samples = load_validation_samples()
    assert samples == expected_samples
    assert score_ground_truth(cfg, samples=expected_samples)["coco/bbox_mAP"] == 1


def test_labels_and_classwise_scores_follow_the_order_of_class_names():
    _, default_samples = load_validation_samples()
    options = {"class_names": OBJECT_CLASSES[::-1], "val_evaluator.classwise": True}
    cfg, samples = load_validation_samples(options)
    assert get_labels(samples) == [2 - label for label in get_labels(default_samples)]
    for sample in samples:
        instances = sample["instances"]
        sample["instances"] = [instance for instance in instances if instance["bbox_label"] != 0]
    scores = score_ground_truth(cfg, samples=samples)
    assert [scores[f"coco/{name}_precision"] for name in OBJECT_CLASSES] == [1, 1, 0]


@one_stack
def test_checkpoint_stores_the_classes_of_the_training_file():
    for path in VAL_FILE.parent.iterdir():
        content = read_json(path)
        annotations = content["annotations"]
        content["annotations"] = [entry for entry in annotations if entry["image_id"] != 0]
        content["categories"][0]["name"] = "太 陽"
        path.write_text(json.dumps(content, ensure_ascii=False), "utf-8")
    config = write_small_config(CONFIG, Path("small"))
    log = run_command("train", config, "--max-iters", 1)
    VAL_FILE.with_stem("instances_train2017").unlink()
    run_command("test", config, "small/run/iter_1.pth", "--out", "scores.json")
    assert f"segm_mAP: {read_json('scores.json')['coco/segm_mAP']:.4f}" in log
    assert mmveca.Predictor(config, "small/run/iter_1.pth").classes == ["太 陽", "house", "tree"]


def update_first_record(section, **fields):
    with edit_json(VAL_FILE) as content:
        content[section][0].update(fields)


def remove_all_images():
    with edit_json(VAL_FILE) as content:
        content["images"].clear()


def truncate_file():
    VAL_FILE.write_text(VAL_FILE.read_text()[:99])


def shrink_image():
    Image.new("RGB", (9, 9)).save(VAL_IMAGE)


update_category = partial(update_first_record, "categories")
update_image = partial(update_first_record, "images")
update_annotation = partial(update_first_record, "annotations")
# Each case has a modification, and the path and the cause that the error must name.
INVALID_CASES = {
    "misspelled class": (
        partial(update_category, name="Sun"),
        VAL_FILE,
        "'sun' matches no category",
    ),
    "no images": (remove_all_images, VAL_FILE, "split is empty"),
    "truncated": (truncate_file, VAL_FILE, "truncated or not JSON"),
    "missing file": (VAL_FILE.unlink, VAL_FILE, "cannot be read"),
    "unknown category": (partial(update_annotation, category_id=9), VAL_FILE, "category_id 9"),
    "short box": (partial(update_annotation, bbox=[1, 2]), VAL_FILE, "four numbers"),
    "NaN": (partial(update_annotation, bbox=[float("nan"), 2, 3, 4]), VAL_FILE, "four numbers"),
    "quoted width": (partial(update_image, width="64"), VAL_FILE, "no quotes"),
    "boxes only": (partial(update_annotation, segmentation=[]), VAL_FILE, "no segmentation"),
    "missing image": (VAL_IMAGE.unlink, VAL_IMAGE, "does not exist"),
    "image size": (shrink_image, VAL_IMAGE, "annotations say 64 x 64"),
}


@pytest.mark.parametrize("case", INVALID_CASES)
def test_error_names_the_invalid_file_and_the_cause(case):
    modify_file, path, cause = INVALID_CASES[case]
    modify_file()
    message = run_failing_command("check_data", CONFIG)
    assert str(path) in message
    assert cause in message


def test_misspelled_class_name_stops_training_with_a_suggestion():
    config = write_small_config(CONFIG, Path("small"), class_names=["sun", "huose"])
    assert "Did you mean 'house'" in run_failing_command("train", config)
