"""The names of ImageNet's class directories, and Tiny ImageNet's layout."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from support import require_packages, run_command, run_failing_command, save_image

from mmveca.data.sets.classification import CheckedImageFolder, CheckedImageNet
from mmveca.errors import DataError

IMAGENET_CLASSES = tuple(CheckedImageNet.METAINFO["classes"])
TINY_CLASSES = ("n01443537", "n01629819", "n01641577")
CHECK_DATA = ("check_data", "veca_b_custom", "--data-root", "data")


def build_imagenet(directories):
    for name in directories:
        Path("data/val", name).mkdir(parents=True)
        Path("data/val", name, f"{name}.JPEG").touch()
    return CheckedImageNet("data", "val")


def get_labels(dataset):
    samples = map(dataset.get_data_info, range(len(dataset)))
    return {Path(sample["img_path"]).stem: sample["gt_label"] for sample in samples}


@pytest.mark.parametrize("template", ["{}", "{:04d}"])
def test_numbered_directories_are_labels(template):
    expected = {template.format(label): label for label in range(1000)}
    dataset = build_imagenet(expected)
    assert get_labels(dataset) == expected
    assert tuple(dataset.CLASSES) == IMAGENET_CLASSES


@require_packages("timm")
def test_imagenet_wordnet_ids_map_to_imagenet_classes():
    path = Path(find_spec("timm").origin).with_name("data") / "_info/imagenet_synsets.txt"
    expected = {name: label for label, name in enumerate(path.read_text().split())}
    dataset = build_imagenet(expected)
    assert get_labels(dataset) == expected
    assert tuple(dataset.CLASSES) == IMAGENET_CLASSES


def test_other_wordnet_ids_become_the_class_names():
    directories = [f"n{index:08d}" for index in range(1000)]
    assert list(build_imagenet(directories).CLASSES) == directories


@pytest.mark.parametrize("template", ["{}", "class_{}"])
def test_thousand_unidentifiable_directories_are_rejected(template):
    with pytest.raises(DataError, match=r"WordNet id.*veca_b_custom"):
        build_imagenet([template.format(index) for index in range(1, 1001)])
    assert len(CheckedImageFolder("data", "val").CLASSES) == 1000


@pytest.fixture
def tiny_imagenet_table():
    """Write Tiny ImageNet's layout, in which val_N has the label 2 - N."""
    pixels = np.zeros((8, 8, 3), np.uint8)
    rows = []
    for label, name in enumerate(TINY_CLASSES):
        save_image(pixels + label, Path("data/train", name, "images", f"{name}_0.JPEG"))
        Path("data/train", name, f"{name}_boxes.txt").write_text(f"{name}_0.JPEG\t0\t0\t7\t7\n")
        save_image(pixels + 99, Path("data/val/images", f"val_{2 - label}.JPEG"))
        rows.append(f"val_{2 - label}.JPEG\t{name}\t0\t0\t7\t7\n")
    path = Path("data/val/val_annotations.txt")
    path.write_text("".join(rows))
    return path


def test_tiny_imagenet_validation_labels_come_from_its_table(tiny_imagenet_table):
    assert "Every file is valid" in run_command(*CHECK_DATA)
    dataset = CheckedImageNet("data", "val")
    assert get_labels(dataset) == dict(val_0=2, val_1=1, val_2=0)
    assert tuple(dataset.CLASSES) == TINY_CLASSES
    tiny_imagenet_table.write_text("val_0.JPEG\tn01641577\n")
    assert "gives no class for images/val_1.JPEG" in run_failing_command(*CHECK_DATA)


@pytest.mark.parametrize("fix", ["label file", "class directories"])
def test_advice_for_an_unlabeled_images_directory_works(tiny_imagenet_table, fix):
    tiny_imagenet_table.unlink()
    message = run_failing_command(*CHECK_DATA)
    assert "data/meta/val.txt" in message
    assert "class_names" not in message
    if fix == "label file":
        Path("data/meta").mkdir()
        Path("data/meta/val.txt").write_text("images/val_0.JPEG 2\n")
    else:
        for label, name in enumerate(TINY_CLASSES):
            Path("data/val", name).mkdir()
            Path(f"data/val/images/val_{2 - label}.JPEG").rename(f"data/val/{name}/0.JPEG")
    assert "Every file is valid" in run_command(*CHECK_DATA)
