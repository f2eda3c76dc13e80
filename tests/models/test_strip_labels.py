"""Labels that are computed by strips of rows, compared with mmseg's from full-size logits."""

import copy

import pytest
import torch
from mmengine.registry import DefaultScope
from mmseg.models import EncoderDecoder, SegTTAModel
from mmseg.structures import SegDataSample
from torch.utils._python_dispatch import TorchDispatchMode

from mmveca.inference import postprocessing
from mmveca.predict.model_builder import load_model
from mmveca.tasks import get_task


def make_batch(input_size, original_size, flip=None):
    """Return two smooth random images, as a test pipeline would have resized and flipped them."""
    metainfo = dict(
        img_shape=input_size,
        ori_shape=original_size,
        flip=bool(flip),
        flip_direction=flip,
        img_path="",
    )
    noise = 255 * torch.rand(2, 3, 6, 6)
    images = torch.nn.functional.interpolate(noise, input_size, mode="bicubic")
    samples = [SegDataSample(metainfo=metainfo) for _ in images]
    return dict(inputs=list(images), data_samples=samples)


def merge_views(views):
    """Return the batch that `TestTimeAug` gives for one batch of each view."""
    return {key: [view[key] for view in views] for key in views[0]}


def load_frozen_model(run):
    model, cfg, _ = load_model(run.config, run.checkpoint)
    return model.requires_grad_(False), cfg


def run_selected_step(model, cfg, batch, tta=False):
    with DefaultScope.overwrite_default_scope("mmseg"):
        step = get_task(cfg).select_step(model, cfg, "test_step", tta=tta)
    return step.run(copy.deepcopy(batch))


def assert_same_labels(actual_samples, expected_samples):
    for actual, expected in zip(actual_samples, expected_samples, strict=True):
        assert "seg_logits" not in actual
        assert "seg_logits" in expected
        expected_labels = expected.pred_sem_seg.data[0]
        assert len(expected_labels.unique()) > 1
        # Rounding can break a tie between two classes.
        assert (actual.pred_sem_seg.data[0] != expected_labels).sum() <= 1


@pytest.fixture
def model_and_config(converged_run, monkeypatch):
    """A trained segmentor, with strips so small that each image has several."""
    monkeypatch.setitem(postprocessing.MAX_STRIP_ELEMENTS, "cpu", 3000)
    return load_frozen_model(converged_run("segmentation"))


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("test_cfg", [dict(mode="whole"), dict(stride=(20, 41))], ids=str)
@pytest.mark.parametrize(
    ("input_size", "original_size", "flip"),
    [
        ((70, 101), (211, 157), None),
        ((90, 64), (33, 50), "vertical"),
        ((40, 70), (40, 70), "horizontal"),
    ],
)
def test_strip_labels_match_mmseg(
    model_and_config, input_size, original_size, flip, test_cfg, align_corners
):
    model, cfg = model_and_config
    model.test_cfg.update(test_cfg)
    model.align_corners = model.decode_head.align_corners = align_corners
    batch = make_batch(input_size, original_size, flip)
    actual = run_selected_step(model, cfg, batch)
    assert_same_labels(actual, EncoderDecoder.test_step(model, batch))


def test_strip_labels_with_tta_match_mmseg(model_and_config):
    model, cfg = model_and_config
    views = [make_batch((40, 60), (90, 131)), make_batch((70, 100), (90, 131), "horizontal")]
    batch = merge_views(views)
    actual = run_selected_step(model, cfg, batch, tta=True)
    assert_same_labels(actual, SegTTAModel(model).test_step(batch))


class LargestTensorRecorder(TorchDispatchMode):
    """Records the largest element count of any operator's output."""

    max_element_count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.max_element_count = max(self.max_element_count, result.numel())
        return result


def test_no_tensor_holds_all_classes_at_the_original_size(trained):
    model, cfg = load_frozen_model(trained("seg"))
    batch = make_batch((64, 96), (400, 600))
    with LargestTensorRecorder() as recorder:
        run_selected_step(model, cfg, batch)
        run_selected_step(model, cfg, merge_views([batch, batch]), tta=True)
    full_size_element_count = 150 * 400 * 600
    assert 0 < recorder.max_element_count < full_size_element_count / 10


def test_custom_metric_receives_logits(trained):
    model, cfg = load_frozen_model(trained("seg"))
    batch = make_batch((64, 64), (64, 64))
    cfg.test_evaluator = [dict(type="IoUMetric")]
    assert "seg_logits" not in run_selected_step(model, cfg, batch)[0]
    cfg.test_evaluator.append(dict(type="DumpResults", out_file_path="all.pkl"))
    assert "seg_logits" in run_selected_step(model, cfg, batch)[0]
