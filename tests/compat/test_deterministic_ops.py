"""The deterministic op replacements and the deformable-attention patch, tested on a CPU."""

import pytest
import torch
import torch.nn.functional as F
from detectors import write_small_detector_config
from determinism import restore_nondeterministic_mode, train_deterministically, write_case_config
from support import run_command
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import mmveca
from mmveca.compat.determinism import use_deterministic_ops

# On CUDA, each of these raises in deterministic mode.
NONDETERMINISTIC_OPS = {
    "_adaptive_avg_pool2d_backward",
    "_roi_align_backward",
    "grid_sampler_2d_backward",
    "histc",
}


class OpRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.add(op.overloadpacket.__name__)
        return op(*args, **(kwargs or {}))


def assert_replacement_matches(function, *inputs):
    def compute_output_and_gradients():
        output = function(*inputs)
        return output, torch.autograd.grad(output.sin().sum(), inputs)

    expected = compute_output_and_gradients()
    with restore_nondeterministic_mode():
        torch.use_deterministic_algorithms(True)
        with use_deterministic_ops(), OpRecorder() as recorder:
            actual = compute_output_and_gradients()
    assert not recorder.names & NONDETERMINISTIC_OPS
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("size", [1, 2, 3, 6, (None, 4)], ids=str)
@pytest.mark.parametrize("shape", [(2, 2), (4, 4), (16, 13)], ids=str)
def test_adaptive_pooling_matches_torch(shape, size):
    features = torch.randn(2, 3, *shape, requires_grad=True)
    assert_replacement_matches(torch.nn.AdaptiveAvgPool2d(size), features)


@pytest.mark.parametrize("options", [("bilinear", "zeros", False), ("bicubic", "border", True)])
def test_grid_sampling_matches_torch(options):
    features = torch.randn(2, 3, 5, 7, requires_grad=True)
    grid = torch.randn(2, 9, 4, 2, requires_grad=True)
    assert_replacement_matches(lambda *inputs: F.grid_sample(*inputs, *options), features, grid)


@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("sampling_ratio", [0, 2])
def test_roi_align_matches_the_kernel(sampling_ratio, aligned):
    from mmcv.ops import RoIAlign

    corners = torch.rand(150, 2) * 70 - 15  # some boxes reach outside the feature map
    sizes = torch.rand(150, 2) * 50
    sizes[:3] = 0
    image_indices = torch.randint(2, (150, 1)) * 2  # image 1 has no RoI
    rois = torch.cat((image_indices, corners, corners + sizes), dim=1)
    layer = RoIAlign((3, 4), 0.5, sampling_ratio, aligned=aligned)
    features = torch.randn(3, 2, 20, 26, requires_grad=True)
    assert_replacement_matches(lambda features: layer(features, rois), features)


@pytest.mark.parametrize("case", ["upernet", "mask_rcnn", "mask2former_coco"])
def test_deterministic_run_calls_no_nondeterministic_op(small_config, case):
    config = write_case_config(small_config, case)
    stock_grid_sample = F.grid_sample
    with OpRecorder() as recorder:
        train_deterministically(config, "run", 1)
    assert "convolution_backward" in recorder.names
    assert not recorder.names & NONDETERMINISTIC_OPS
    assert F.grid_sample is stock_grid_sample


def test_coco_mask2former_runs_deformable_attention_in_fp32(monkeypatch):
    from mmcv.ops import multi_scale_deform_attn as attention

    stock_attention = attention.multi_scale_deformable_attn_pytorch
    dtypes = set()

    def record_dtypes(value, shapes, locations, weights):
        dtypes.update((value.dtype, locations.dtype, weights.dtype))
        return stock_attention(value, shapes, locations, weights)

    monkeypatch.setattr(attention, "multi_scale_deformable_attn_pytorch", record_dtypes)
    config = write_small_detector_config("mask2former_veca_b_coco")
    run_command("train", config, "--max-iters", 1, "--work-dir", "run", "--amp")
    assert dtypes == {torch.float32}


@pytest.mark.parametrize("shape", [(48, 64), (90, 30)], ids=str)
def test_coco_mask2former_pads_test_images_to_the_training_size(shape):
    from mmcv.transforms import Compose
    from mmengine.registry import MODELS, DefaultScope

    cfg = mmveca.load_config("mask2former_veca_b_coco")
    _, resize, _, pack = cfg.test_dataloader.dataset.pipeline
    with DefaultScope.overwrite_default_scope("mmdet"):
        sample = Compose([resize, pack])(dict(img=torch.zeros(*shape, 3).numpy()))
        preprocessor = MODELS.build(cfg.model.data_preprocessor)
    batch = preprocessor({key: [value] for key, value in sample.items()})
    (training_pad,) = cfg.model.data_preprocessor.batch_augments
    assert batch["inputs"].shape[2:] == training_pad.size
    assert max(batch["data_samples"][0].img_shape) == 1024
