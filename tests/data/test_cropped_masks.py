"""Cropped masks and their transforms, compared with mmdet's full-size ones."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from pycocotools import mask as coco_mask

import mmveca
from mmveca.data.labels.cropped_masks import CroppedMasks, decode_crop
from mmveca.errors import DataError

# isort: split
from mmdet.structures.mask import BitmapMasks
from mmengine.dataset import Compose
from mmengine.registry import DefaultScope

HEIGHT = 120
WIDTH = 170
LOAD = dict(type="LoadCroppedAnnotations", with_mask=True)
PACK = dict(type="FastPackDetInputs")
STOCK_TYPES = {LOAD["type"]: "LoadAnnotations", PACK["type"]: "PackDetInputs"}


def encode_mask(mask):
    rle = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    return dict(rle, counts=rle["counts"].decode())


def generate_sample():
    """Return an image with polygons, both kinds of RLE, a crowd and an invalid polygon."""
    generator = np.random.default_rng(0)
    noise = np.zeros((HEIGHT, WIDTH), bool)
    noise[30:90, 100:] = generator.random((60, 70)) < 0.7
    masks = [
        [[10.5, 10, 80, 20.2, 40, 100], [-5, 110, 30, 105, 20, 130]],
        encode_mask(noise),
        dict(size=[HEIGHT, WIDTH], counts=[5000, 700, 20, 0, 9, 31, HEIGHT * WIDTH - 5760]),
        encode_mask(np.ones_like(noise)),
        encode_mask(np.zeros_like(noise)),
        [[1, 2, 3, 4]],
    ]
    instances = [
        dict(bbox=[5 * index, 8, 160, 110], bbox_label=index, mask=mask, ignore_flag=index == 3)
        for index, mask in enumerate(masks)
    ]
    image = generator.integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)
    return dict(
        img=image, img_shape=(HEIGHT, WIDTH), ori_shape=(HEIGHT, WIDTH), instances=instances
    )


def run_pipeline(transforms, sample, seed=0):
    np.random.seed(seed)
    with DefaultScope.overwrite_default_scope("mmdet"):
        return Compose(copy.deepcopy(transforms))(sample)


def assert_pipeline_matches_mmdet(transforms, seed):
    """Assert that `transforms` give the same sample as their equivalents in mmdet."""
    stock_transforms = []
    for transform in transforms:
        stock_type = STOCK_TYPES.get(transform["type"], transform["type"])
        stock_transforms.append(dict(transform, type=stock_type))
    expected = run_pipeline(stock_transforms, generate_sample(), seed)
    actual = pickle.loads(pickle.dumps(run_pipeline(transforms, generate_sample(), seed)))
    assert torch.equal(actual["inputs"], expected["inputs"])
    assert actual["data_samples"].metainfo == expected["data_samples"].metainfo
    for key in ("gt_instances", "ignored_instances"):
        objects = actual["data_samples"].get(key)
        expected_objects = expected["data_samples"].get(key)
        assert torch.equal(objects.bboxes.tensor, expected_objects.bboxes.tensor)
        assert np.array_equal(objects.masks.areas, expected_objects.masks.areas)
        assert np.array_equal(objects.masks.masks, expected_objects.masks.masks)


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=60)))
def test_decoded_crop_covers_the_bounding_box(mask):
    crop = decode_crop(encode_mask(mask))
    _, _, width, height = coco_mask.toBbox(encode_mask(mask))
    assert crop.pixels.shape == (height, width)
    assert np.array_equal(CroppedMasks.from_crops([crop], *mask.shape).masks[0], mask)


@pytest.mark.parametrize("name", ["coco", "3x_coco", "lsj_100e_coco"])
def test_shipped_pipelines_match_mmdet_without_full_size_masks(name, monkeypatch):
    cfg = mmveca.load_config(f"mask_rcnn_veca_b_{name}")
    transforms = cfg.train_dataloader.dataset.pipeline[1:]  # the sample already has its image
    for seed in range(4):
        assert_pipeline_matches_mmdet(transforms, seed)
    monkeypatch.delattr(CroppedMasks, "render_mask")
    masks = run_pipeline(transforms, generate_sample())["data_samples"].gt_instances.masks
    assert len(pickle.dumps(masks.pad((2048, 2048)))) < 2 * HEIGHT * WIDTH


@pytest.mark.parametrize(
    "transform",
    [
        dict(type="Resize", scale=(61, 333)),
        dict(type="RandomFlip", prob=1.0, direction="vertical"),
        dict(type="RandomFlip", prob=1.0, direction="diagonal"),
        dict(type="RandomCrop", crop_size=(50, 60), recompute_bbox=True),
        dict(type="FilterAnnotations", by_mask=True, min_gt_mask_area=800),
        dict(type="Rotate", prob=1.0),
        dict(type="Expand", prob=1.0),
        dict(type="RandomErasing", n_patches=3, ratio=0.3),  # edits the masks in place
    ],
    ids=lambda transform: transform["type"],
)
def test_other_transforms_match_mmdet(transform):
    pad = dict(type="Pad", size_divisor=32)
    assert_pipeline_matches_mmdet(
        [LOAD, pad, transform, dict(type="Resize", scale=(99, 77)), PACK], seed=1
    )


def test_instances_can_be_indexed_and_concatenated():
    objects = run_pipeline([LOAD, PACK], generate_sample())["data_samples"].gt_instances
    expected = copy.deepcopy(objects.masks).masks
    assert np.array_equal(objects[torch.tensor([2, 0])].masks.masks, expected[[2, 0]])
    concatenated = objects.masks.cat([objects.masks[1], BitmapMasks(expected, HEIGHT, WIDTH)])
    assert np.array_equal(concatenated.masks, expected[[1, 0, 1, 2, 3]])


def test_rle_of_another_size_is_rejected():
    sample = generate_sample()
    sample["instances"][0]["mask"] = encode_mask(np.ones((WIDTH, HEIGHT)))
    with pytest.raises(DataError, match=r"size=\[170, 120\].*Export the masks"):
        run_pipeline([LOAD], sample)
