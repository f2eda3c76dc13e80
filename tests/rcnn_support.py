"""Small detectors, generated batches, and the comparison of the batched path with mmdet's."""

import copy
import functools
from unittest import mock

import numpy as np
import torch
from torch.testing import assert_close

import mmveca

# isort: split
from mmdet.models import MaskRCNN
from mmdet.models.dense_heads import anchor_head
from mmdet.structures import DetDataSample
from mmengine.config import Config
from mmengine.registry import MODELS, DefaultScope
from mmengine.structures import InstanceData
from support import MICRO_ARCH

from mmveca.config_tree import iter_nested_dicts
from mmveca.data.labels.cropped_masks import Crop, CroppedMasks
from mmveca.heads.rcnn import boxes as box_ops

CLASS_COUNT = 3
SMALL_LIMITS = {
    "rpn_head.anchor_generator.scales": [3],
    "roi_head.bbox_roi_extractor.finest_scale": 12,
    "roi_head.mask_roi_extractor.finest_scale": 12,
    "train_cfg.rpn.sampler.num": 32,
    "train_cfg.rpn_proposal.nms_pre": 60,
    "train_cfg.rpn_proposal.max_per_img": 50,
    "train_cfg.rcnn.sampler.num": 24,
    "test_cfg.rpn.nms_pre": 60,
    "test_cfg.rpn.max_per_img": 30,
    "test_cfg.rcnn.max_per_img": 12,
}


@functools.cache
def load_model_config(name):
    return mmveca.load_config(name, pretrained="none").model


def build_detector(options=(), name="mask_rcnn_veca_b_coco", width=8):
    """Build a shipped detector with small sizes and random weights."""
    cfg = Config(copy.deepcopy(load_model_config(name).to_dict()))
    cfg.backbone.update(arch=MICRO_ARCH, drop_path_rate=0.0, active_cores=8)
    cfg.data_preprocessor.pad_size_divisor = 32
    for part in iter_nested_dicts(cfg._cfg_dict):
        part.update({key: width for key in part if key in ("in_channels", "feat_channels")})
        part.update({key: width for key in part if key.endswith("out_channels")})
        part.update({key: CLASS_COUNT for key in part if key == "num_classes"})
    cfg.merge_from_dict({"neck.in_channels": MICRO_ARCH["embed_dims"], **SMALL_LIMITS})
    cfg.merge_from_dict(dict(options))
    with DefaultScope.overwrite_default_scope("mmdet"):
        detector = MODELS.build(cfg._cfg_dict)
    detector.backbone.eval()  # no random augmentation of the coordinates
    if detector.roi_head.with_mask:  # or the biases would make each mask empty or full
        for name, parameter in detector.roi_head.mask_head.named_parameters():
            if name.endswith("bias"):
                torch.nn.init.zeros_(parameter)
            elif parameter.dim() > 1:
                torch.nn.init.kaiming_normal_(parameter)
    return detector


def generate_sample(height, width, boxes, generator):
    """Return an image, and a sample with a random bitmap in each box. `boxes` may be a count."""
    if isinstance(boxes, int):
        sizes = (0.08 + 0.7 * generator.random((boxes, 2)) ** 2) * (width, height)
        starts = generator.random((boxes, 2)) * ((width, height) - sizes)
        boxes = np.concatenate((starts, starts + sizes), axis=1)
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    crops = [
        Crop(generator.integers(0, 2, (bottom - top + 1, right - left + 1), np.uint8), top, left)
        for left, top, right, bottom in (boxes // 2).astype(int).tolist()
    ]
    masks = CroppedMasks.from_crops(crops, height // 2 + 1, width // 2 + 1)
    sample = DetDataSample(
        metainfo=dict(
            img_shape=(height, width),
            ori_shape=(masks.height, masks.width),
            scale_factor=(width / masks.width, height / masks.height),
        ),
        gt_instances=InstanceData(
            bboxes=torch.from_numpy(boxes),
            labels=torch.from_numpy(generator.integers(0, CLASS_COUNT, len(boxes))),
            masks=masks.resize((height, width)),
        ),
        ignored_instances=InstanceData(  # a crowd
            bboxes=torch.tensor([[0.0, 0.0, width / 2, height / 2]]), labels=torch.tensor([0])
        ),
    )
    return torch.from_numpy(generator.integers(0, 256, (3, height, width), np.uint8)), sample


def generate_batch(*images):
    """Return what a loader gives for images described as (height, width, boxes)."""
    generator = np.random.default_rng(0)
    inputs, samples = zip(*(generate_sample(*image, generator) for image in images), strict=True)
    return dict(inputs=list(inputs), data_samples=list(samples))


# Two identical objects, one halfway between two anchors, and one that no anchor overlaps enough.
TIED_BOXES = [[8, 8, 32, 32], [8, 8, 32, 32], [36, 34, 48, 46], [3, 50, 5, 52]]
BATCHES = dict(
    mixed_sizes=[(96, 128, 5), (60, 70, 2), (90, 40, 12)],
    one_empty_image=[(64, 96, 0), (64, 64, 3)],
    only_empty_images=[(64, 64, 0), (32, 64, 0)],
    ties=[(64, 64, TIED_BOXES)],
    fewer_anchors_than_samples=[(20, 30, 1), (64, 64, 40)],
)


def replay_samples(sampler, assigned, samples, gt_slot_count, find_candidates):
    """Make mmdet's `sampler` check its assignment against `assigned`, and then draw `samples`."""
    rows = iter(zip(assigned, samples.indices, samples.is_sampled, strict=True))
    stock_sample = sampler.sample

    def sample(assign_result, pred_instances, gt_instances, **options):
        row, indices, is_sampled = next(rows)
        candidates = find_candidates(len(gt_instances), len(assign_result.gt_inds))
        assert torch.equal(
            row[candidates[candidates >= gt_slot_count]].long(), assign_result.gt_inds
        )
        assert (row != box_ops.IGNORED).sum() == (row[candidates] != box_ops.IGNORED).sum()

        def choose(gallery, count):
            chosen = gallery[torch.isin(candidates[gallery], indices[is_sampled])]
            assert len(chosen) == count
            return chosen

        with mock.patch.object(sampler, "random_choice", choose):
            result = stock_sample(assign_result, pred_instances, gt_instances, **options)
        chosen = candidates[torch.cat((result.pos_inds, result.neg_inds))]
        assert torch.equal(chosen.sort().values, indices[is_sampled].sort().values)
        return result

    return sample


def compute_gradients(detector, losses):
    """Return each loss, and its gradient for all parameters as one vector."""
    _, scalars = detector.parse_losses(losses)
    parameters = [parameter for parameter in detector.parameters() if parameter.requires_grad]
    gradients = {}
    for name in scalars.keys() - {"loss", "acc"}:
        parts = torch.autograd.grad(scalars[name], parameters, retain_graph=True, allow_unused=True)
        pairs = zip(parameters, parts, strict=True)
        gradients[name] = torch.cat(
            [(value * 0 if part is None else part).detach().flatten() for value, part in pairs]
        )
    return scalars, gradients


def check_losses(detector, batch, mask_tolerance=1e-4):
    """Compare the assignments, losses and gradients with mmdet's, given the same samples."""
    data = detector.data_preprocessor(batch, training=True)
    inputs = data["inputs"]
    data_samples = data["data_samples"]
    device = inputs.device
    draws = {}
    sample_boxes = box_ops.sample_boxes

    def record_samples(assigned, sampler):
        draws[sampler] = assigned, sample_boxes(assigned, sampler)
        return draws[sampler][1]

    with mock.patch.object(box_ops, "sample_boxes", record_samples):
        actual, actual_gradients = compute_gradients(detector, detector.loss(inputs, data_samples))

    # mmdet numbers only its valid anchors, and puts no padding after an image's objects.
    inside_flags = []
    stock_flags = anchor_head.anchor_inside_flags

    def record_flags(*arguments):
        inside_flags.append(stock_flags(*arguments))
        return inside_flags[-1]

    rpn_sampler = detector.rpn_head.sampler
    roi_sampler = detector.roi_head.bbox_sampler
    slot_count = max(1, *(len(sample.gt_instances) for sample in data_samples))
    slot_count *= roi_sampler.add_gt_as_proposals

    def find_anchors(_gt_count, _box_count):
        return inside_flags[-1].nonzero()[:, 0]

    def find_proposals(gt_count, box_count):
        indices = [*range(min(gt_count, slot_count)), *range(slot_count, slot_count + box_count)]
        return torch.tensor(indices, dtype=torch.long, device=device)

    rpn_replay = replay_samples(rpn_sampler, *draws[rpn_sampler], 0, find_anchors)
    roi_replay = replay_samples(roi_sampler, *draws[roi_sampler], slot_count, find_proposals)
    with (
        mock.patch.object(anchor_head, "anchor_inside_flags", record_flags),
        mock.patch.object(rpn_sampler, "sample", rpn_replay),
        mock.patch.object(roi_sampler, "sample", roi_replay),
    ):
        losses = MaskRCNN.loss(detector, inputs, data_samples)
    expected, expected_gradients = compute_gradients(detector, losses)
    assert list(actual) == list(expected)
    assert_close(actual["acc"], expected["acc"])
    for name, gradient in expected_gradients.items():
        tolerance = mask_tolerance if name == "loss_mask" else 1e-4
        assert_close(actual[name], expected[name], rtol=tolerance, atol=0)
        error = (actual_gradients[name] - gradient).norm()
        assert error <= tolerance * gradient.norm(), (name, float(error / gradient.norm()))


@torch.no_grad()
def check_predictions(detector, batch):
    """Compare the detections and their masks with mmdet's, and return them."""
    data = detector.eval().data_preprocessor(batch)
    actual = detector.predict(data["inputs"], copy.deepcopy(data["data_samples"]))
    expected = MaskRCNN.predict(detector, data["inputs"], data["data_samples"])
    for actual_sample, expected_sample in zip(actual, expected, strict=True):
        actual_fields = actual_sample.pred_instances.to_dict()
        expected_fields = expected_sample.pred_instances.to_dict()
        if "masks" in expected_fields:
            masks = actual_fields.pop("masks")
            expected_masks = expected_fields.pop("masks")
            assert (masks.shape, masks.dtype) == (expected_masks.shape, expected_masks.dtype)
            assert (masks != expected_masks).sum() <= 1e-3 * expected_masks.sum()
        assert_close(actual_fields, expected_fields, rtol=1e-4, atol=1e-4)
    return [sample.pred_instances for sample in actual]
