"""The batched Mask R-CNN, compared with mmdet's implementation on the same modules."""

import copy
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from rcnn_support import BATCHES, build_detector, check_losses, check_predictions, generate_batch
from support import REPOSITORY_ROOT, hide_packages_except, one_stack, require_torch, run_python
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from mmveca.heads import mask_rcnn
from mmveca.heads.rcnn import boxes as box_ops
from mmveca.heads.rcnn import roi_head

# isort: split
from mmdet.models import MaskRCNN
from mmdet.structures.mask import BitmapMasks, PolygonMasks

VARIANTS = dict(
    vitdet={
        "rpn_head.num_convs": 2,
        "roi_head.bbox_head.type": "Shared4Conv1FCBBoxHead",
        "roi_head.bbox_head.conv_out_channels": 8,
        "roi_head.bbox_head.norm_cfg": dict(type="ChannelLayerNorm"),
        "roi_head.mask_head.norm_cfg": dict(type="ChannelLayerNorm"),
    },
    boxes_only={"roi_head.mask_head": None, "roi_head.mask_roi_extractor": None},
    class_agnostic={
        "roi_head.bbox_head.reg_class_agnostic": True,
        "roi_head.mask_head.class_agnostic": True,
        "roi_head.mask_head.upsample_cfg": dict(type="bilinear", scale_factor=2),
        "roi_head.mask_roi_extractor.roi_layer.sampling_ratio": 2,
        "roi_head.bbox_roi_extractor.featmap_strides": [4, 8],
    },
    sampling={
        "train_cfg.rpn.allowed_border": 3,
        "train_cfg.rpn.pos_weight": 2.0,
        "train_cfg.rpn.sampler.neg_pos_ub": 1.5,
        "train_cfg.rpn.assigner.gpu_assign_thr": 3,
        "train_cfg.rpn_proposal.min_bbox_size": 9,
        "train_cfg.rcnn.pos_weight": 0.5,
        "train_cfg.rcnn.assigner.match_low_quality": False,
        "train_cfg.rcnn.assigner.neg_iou_thr": 0.2,
        "train_cfg.rcnn.sampler.add_gt_as_proposals": False,
        "test_cfg.rpn.nms_pre": -1,
        "test_cfg.rcnn.mask_thr_binary": 0.4,
    },
    losses={
        "rpn_head.loss_cls.loss_weight": 2.0,
        "rpn_head.loss_bbox": dict(type="SmoothL1Loss", beta=0.1),
        "rpn_head.bbox_coder.target_means": [0.1, 0.0, -0.1, 0.2],
        "roi_head.bbox_head.loss_cls.class_weight": [1.0, 2.0, 3.0, 0.5],
        "roi_head.mask_head.loss_mask.loss_weight": 3.0,
    },
)
SIZES = [(128, 160), (192, 224), (160, 128), (224, 192), (256, 160)]
UNSUPPORTED = {
    "train_cfg.rcnn.assigner.ignore_iof_thr": 0.5,
    "train_cfg.rpn.assigner.gt_max_assign_all": False,
    "train_cfg.rcnn.sampler.type": "OHEMSampler",
    "train_cfg.rcnn.soft_mask_target": True,
    "rpn_head.type": "RPNHead",
    "roi_head.type": "StandardRoIHead",
    "roi_head.bbox_head.reg_decoded_bbox": True,
}


@pytest.fixture(autouse=True)
def fallback_warnings(monkeypatch):
    """Record the fallbacks. A test that expects one removes it."""
    messages = []
    monkeypatch.setattr(mask_rcnn, "warn_once", messages.append)
    yield messages
    assert messages == []


def compute_loss(detector, batch):
    losses = detector(**detector.data_preprocessor(batch, training=True), mode="loss")
    return detector.parse_losses(losses)[0]


@pytest.mark.parametrize("name", BATCHES)
def test_assignments_losses_and_gradients_equal_mmdets(name, monkeypatch):
    monkeypatch.setattr(box_ops, "MAX_IOU_ELEMENTS", 100)  # one or two objects in each chunk
    check_losses(build_detector(), generate_batch(*BATCHES[name]))


@pytest.mark.parametrize("name", VARIANTS)
def test_other_settings_give_mmdets_losses_and_predictions(name):
    detector = build_detector(VARIANTS[name])
    check_losses(detector, generate_batch(*BATCHES["mixed_sizes"]))
    assert all(check_predictions(detector, generate_batch(*BATCHES["mixed_sizes"])))


@pytest.mark.parametrize(("threshold", "expected_count"), [(0.05, 12), (0.99, 0)])
def test_predictions_equal_mmdets(threshold, expected_count):
    detector = build_detector({"test_cfg.rcnn.score_thr": threshold})
    detections = check_predictions(detector, generate_batch(*BATCHES["mixed_sizes"]))
    assert [len(image) for image in detections] == [expected_count] * 3
    assert all(image.masks.any() == bool(expected_count) for image in detections)


@pytest.mark.parametrize("max_uncounted", [0, 512])
def test_a_gpus_padded_mask_rois_change_no_result(max_uncounted, monkeypatch):
    monkeypatch.setattr(roi_head, "_needs_fixed_shapes", lambda _: True)
    monkeypatch.setattr(roi_head, "MAX_UNCOUNTED_MASK_ROIS", max_uncounted)
    detector = build_detector()
    check_losses(detector, generate_batch(*BATCHES["one_empty_image"]))
    assert all(check_predictions(detector, generate_batch(*BATCHES["one_empty_image"])))


def test_full_size_masks_give_the_same_loss():
    detector = build_detector()
    batch = generate_batch(*BATCHES["one_empty_image"])
    stock_batch = copy.deepcopy(batch)
    for sample in stock_batch["data_samples"]:
        masks = sample.gt_instances.masks
        sample.gt_instances.masks = BitmapMasks(masks.masks, masks.height, masks.width)
    with torch.random.fork_rng(devices=[]):
        expected = compute_loss(detector, stock_batch)
    assert compute_loss(detector, batch) == expected


def test_samples_are_uniform_among_positives_and_among_negatives():
    assigned = torch.tensor([1, 0, 2, -1, 0, 0, 3, 0, 0, 1]).repeat(4000, 1)
    sampler = SimpleNamespace(num=4, pos_fraction=0.25, neg_pos_ub=-1)
    samples = box_ops.sample_boxes(assigned, sampler)
    frequencies = samples.indices[samples.is_sampled].bincount() / 4000
    expected = torch.tensor([0.25, 0.6, 0.25, 0, 0.6, 0.6, 0.25, 0.6, 0.6, 0.25])
    assert_close(frequencies, expected, rtol=0, atol=0.03)


@pytest.mark.parametrize("key", UNSUPPORTED)
def test_an_unsupported_setting_is_logged_and_trains_as_mmdet_does(key, fallback_warnings):
    detector = build_detector({key: UNSUPPORTED[key]})
    data = detector.data_preprocessor(generate_batch((64, 64, 3)), training=True)
    with torch.random.fork_rng(devices=[]):
        expected = MaskRCNN.loss(detector, data["inputs"], data["data_samples"])
    assert_close(detector(**data, mode="loss"), expected, rtol=0, atol=0)
    assert f"because of model.{key}." in fallback_warnings.pop()
    assert detector.get_compile_targets() == []


def test_polygons_and_hooks_select_mmdets_path(fallback_warnings):
    detector = build_detector()
    batch = generate_batch((64, 64, 2))
    batch["data_samples"][0].gt_instances.masks = PolygonMasks.random(2, 64, 64, rng=0)
    assert compute_loss(detector, batch).isfinite()
    assert "poly2mask=False" in fallback_warnings.pop()
    calls = []
    detector.neck.register_forward_hook(lambda *_: calls.append("neck"))
    detector.test_step(batch)
    detector.rpn_head.rpn_cls.register_forward_hook(lambda *_: calls.append("rpn"))
    detector.test_step(batch)
    assert Counter(calls) == dict(neck=2, rpn=5)
    assert "a forward hook in model.rpn_head" in fallback_warnings.pop()


class OperatorRecorder(TorchDispatchMode):
    """Counts the operators that would wait for a GPU, and finds the largest result."""

    def __init__(self):
        super().__init__()
        self.synchronisation_count = 0
        self.max_bytes = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        name = operator.overloadpacket.__name__
        if name in ("index", "index_put", "index_put_"):
            dtypes = {index.dtype for index in arguments[1] if index is not None}
            self.synchronisation_count += torch.bool in dtypes
        self.synchronisation_count += name in ("_local_scalar_dense", "nonzero", "_unique2")
        result = operator(*arguments, **(options or {}))
        if isinstance(result, torch.Tensor):
            self.max_bytes = max(self.max_bytes, result.untyped_storage().nbytes())
        return result


def test_synchronisations_do_not_grow_with_the_batch():
    """This sees the operators' own reads. The GPU tests count every synchronisation."""
    detector = build_detector()
    counts = []
    for batch_size in (1, 4):
        data = detector.data_preprocessor(generate_batch(*[(64, 64, 3)] * batch_size), True)
        with OperatorRecorder() as recorder:
            detector.parse_losses(detector(**data, mode="loss"))[0].backward()
        counts.append(recorder.synchronisation_count)
    with OperatorRecorder() as recorder:
        MaskRCNN.loss(detector, data["inputs"], data["data_samples"])
    assert counts[0] == counts[1] <= 2
    assert recorder.synchronisation_count > 50


def test_2000_objects_train_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(box_ops, "MAX_IOU_ELEMENTS", 2**17)
    batch = generate_batch((128, 128, 2000))  # 4,092 anchors: 33 MB of IoUs, and as much of masks
    with OperatorRecorder() as recorder:
        loss = compute_loss(build_detector(), batch)
        loss.backward()
    assert loss.isfinite()
    assert recorder.max_bytes <= 2**20
    assert batch["data_samples"][0].gt_instances.masks._rendered is None


def test_bf16_keeps_boxes_in_fp32_and_gives_every_head_a_gradient():
    detector = build_detector()
    batch = generate_batch((32, 600, 4))
    with torch.autocast("cpu", torch.bfloat16):
        loss = compute_loss(detector, batch)
        (sample,) = detector.test_step(batch)
    loss.backward()
    for head in (detector.neck, detector.rpn_head, detector.roi_head):
        assert all(parameter.grad.isfinite().all() for parameter in head.parameters())
    assert detector.rpn_head.rpn_conv.weight.grad.any()
    boxes = sample.pred_instances.bboxes
    assert boxes.dtype == torch.float32
    assert (boxes != boxes.bfloat16()).any()


def test_nan_features_give_a_nan_loss_and_no_detections():
    detector = build_detector()
    for level in detector.neck.levels:
        torch.nn.init.constant_(level[-1].bias, torch.nan)
    batch = generate_batch((64, 64, 2))
    assert compute_loss(detector, batch).isnan()
    assert len(detector.test_step(batch)[0].pred_instances) == 0


@one_stack
@require_torch("2.9")
def test_each_compile_target_is_one_graph_for_all_image_sizes():
    detector = build_detector()
    graph_counts = Counter()
    batches = [generate_batch((height, width, 3), (96, 96, 2)) for height, width in SIZES]
    with torch.random.fork_rng(devices=[]):
        expected = [compute_loss(detector, batch) for batch in batches]
    torch.compiler.reset()
    for module, name in detector.get_compile_targets():

        def count_graph(graph, _inputs, name=name):
            graph_counts[name] += 1
            return graph

        method = getattr(module, name)
        setattr(module, name, torch.compile(method, backend=count_graph, fullgraph=True))
    assert_close([compute_loss(detector, batch) for batch in batches], expected)
    assert len(graph_counts) == 5
    assert max(graph_counts.values()) <= 2  # one with static shapes, then one with dynamic shapes


@require_torch("2.9")
@pytest.mark.parametrize("env", [{"TRITON_INTERPRET": "1"}, {}], ids=["interpret", "build"])
def test_kernels_equal_their_definitions_and_build_for_sm_90(env):
    pytest.importorskip("triton")
    run_python(
        REPOSITORY_ROOT / "tests" / "rcnn_kernels.py", env=env | hide_packages_except("mmdet")
    )
