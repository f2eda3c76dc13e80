"""The parts of the model that `fit` trains: cached features, the probe, the detail path, Dice."""

from pathlib import Path

import numpy as np
import pytest
import torch
from fit_support import (
    build_plan_runner,
    load_plan,
    run_fit,
    small_fit,  # noqa: F401
    write_short_plan,
    write_spot_dataset,
)
from mmengine.structures import BaseDataElement, PixelData
from mmseg.structures import SegDataSample
from PIL import Image
from support import one_stack, save_image
from torch.testing import assert_close
from torchvision.models import resnet18

from mmveca.data.pixels.raster import Window
from mmveca.data.sets.transforms import RandomTurn
from mmveca.engine import jobs
from mmveca.errors import WeightsError
from mmveca.fitting import cached_features
from mmveca.fitting.cached_features import CachedFeatureLoader
from mmveca.heads.detail import DetailPath
from mmveca.heads.losses import BatchDiceLoss
from mmveca.heads.u_shaped import UShapedHead
from mmveca.inference.tiling import preprocess_window

CACHE_DIRECTORY = Path("cache")


def build_frozen_model(scale=1, zoom=1):
    """Return a model whose backbone sees windows at 64 px, and the path of a 128 px image."""
    write_spot_dataset(count=2)
    write_short_plan()
    window_size = int(64 / scale / zoom)
    options = {"native.window": window_size, "model.scale": scale, "model.backbone_zoom": zoom}
    runner = build_plan_runner(options)
    runner.model.init_weights()
    return runner.model, runner.train_dataloader.dataset.paths[0]


@pytest.mark.parametrize(("scale", "zoom"), [(1, 1), (0.5, 1), (1, 2)])
def test_cached_features_equal_those_of_prediction_and_rotate_with_the_crop(scale, zoom):
    model, image_path = build_frozen_model(scale, zoom)
    window_size = model.native.window
    window = Window(128 - window_size[0], 0, *window_size)
    with model.native.open(image_path) as reader:
        inputs = preprocess_window(model, reader.read(window)[0], window_size)
    patch_size = window.height // 4
    crop = Window(window.top + patch_size, 0, 3 * patch_size, 2 * patch_size)
    crop_features = torch.cat(model.extract_feat(inputs)[:4], 1)[0, :, 1:, :2].permute(1, 2, 0)

    load_features = CachedFeatureLoader(model, model.native, CACHE_DIRECTORY)
    for seed in range(12):
        np.random.seed(seed)
        # The feature maps pass through the real transform as if they were the image.
        expected = RandomTurn()(dict(img=crop_features.numpy(), seg_fields=[]))
        height, width = expected["img_shape"]
        metainfo = dict(img_path=image_path, crop=crop, turn=expected["turn"])
        metainfo["img_shape"] = (height * patch_size, width * patch_size)
        feature_maps = load_features([BaseDataElement(metainfo=metainfo)], window_size)
        actual = torch.cat(feature_maps, 1)[0].permute(1, 2, 0).numpy()
        assert_close(actual[:height, :width], expected["img"], atol=5e-3, rtol=2e-3)
        assert not actual[height:].any()


@one_stack
def test_cached_features_are_reused_bounded_and_pruned_when_their_source_changes(monkeypatch):
    model, image_path = build_frozen_model()

    def refill_cache():
        loader = CachedFeatureLoader(model, model.native, CACHE_DIRECTORY)
        loader.prune_cache([image_path])
        loader.fill_cache([image_path])
        return {path: path.stat().st_mtime_ns for path in CACHE_DIRECTORY.glob("*/*")}

    first_files = refill_cache()
    assert len(first_files) == 4
    assert refill_cache() == first_files

    save_image(255 - np.asarray(Image.open(image_path)), Path(image_path))
    second_files = refill_cache()
    assert len(second_files) == 4
    assert not first_files.keys() & second_files.keys()

    model.backbone.blocks[0].fc2.bias.data += 1
    file_size = next(iter(second_files)).stat().st_size
    monkeypatch.setattr(cached_features, "MAX_CACHE_BYTES", 2.5 * file_size)
    third_files = refill_cache()
    assert len(third_files) == 2
    assert not second_files.keys() & third_files.keys()


def test_probe_learns_the_classes_jointly_with_the_decoder():
    for index in range(4):  # Each image has a blue part and a yellow part of another width.
        mask = np.zeros((64, 64), np.uint8)
        mask[:, 16 + 8 * index :] = 255
        noise = np.random.default_rng(index).integers(0, 50, (64, 64, 3), np.uint8)
        save_image(np.dstack([mask, mask, ~mask]) // 2 + noise, Path(f"d/images/{index}.png"))
        save_image(mask, Path(f"d/masks/{index}.png"))
    run_fit("--max-iters", 20, "--plan-only")
    runner = jobs.train(load_plan())
    model = runner.model.eval()
    sample = runner.val_dataloader.dataset.get_data_info(0)
    inputs = preprocess_window(model, np.array(Image.open(sample["img_path"])), (64, 64))
    logits = model.decode_head.compute_probe_logits(model.extract_backbone_features(inputs))
    expected = np.asarray(Image.open(sample["seg_map_path"]))[8::16, 8::16] > 0
    assert (logits[0].argmax(0).numpy() == expected).mean() > 0.95


@pytest.mark.usefixtures("mmseg_scope")
def test_probe_loss_recovers_the_log_odds_of_a_rare_class():
    torch.manual_seed(0)
    head = UShapedHead([8], [4], channels=2, probe=True, num_classes=2).eval()  # No dropout.
    features = torch.randn(256, 8, 1, 1)
    masks = (torch.rand(256, 1, 32, 32) < torch.sigmoid(features[:, :1] - 4)).long()
    samples = [SegDataSample(gt_sem_seg=PixelData(data=mask)) for mask in masks]
    optimizer = torch.optim.LBFGS(head.conv_seg_probe.parameters())

    def compute_probe_loss():
        optimizer.zero_grad()
        loss = head.loss((features, torch.zeros(256, 4, 1, 1)), samples, None)["loss_probe"]
        loss.backward()
        return loss

    optimizer.step(compute_probe_loss)
    common_weights, rare_weights = head.conv_seg_probe.weight[:, :, 0, 0]
    assert_close(rare_weights - common_weights, torch.eye(8)[0], atol=0.3, rtol=0)


@pytest.mark.parametrize("saturated_part", ["probe", "decoder"])
@pytest.mark.usefixtures("mmseg_scope")
def test_probe_and_decoder_each_get_gradients_when_the_other_is_saturated(saturated_part):
    head = UShapedHead([1], [4], channels=2, probe=True, num_classes=3).eval()
    parameters = dict(probe=head.conv_seg_probe.weight, decoder=head.conv_seg.bias)
    parameters.pop(saturated_part).data[0] = 1000
    inputs = (torch.ones(1, 1, 2, 2), torch.randn(1, 4, 2, 2))
    sample = SegDataSample(gt_sem_seg=PixelData(data=torch.zeros(1, 4, 4, dtype=torch.long)))
    losses = head.loss(inputs, [sample], None)
    assert losses["loss_ce"] == 0
    sum(value for name, value in losses.items() if "loss" in name).backward()
    (other_parameter,) = parameters.values()
    assert other_parameter.grad[0] < -0.1


def test_detail_path_equals_its_pretrained_resnet_on_the_rgb_bands():
    resnet = resnet18().eval()
    torch.save(resnet.state_dict(), "resnet.pth")
    detail_path = DetailPath(5, "resnet.pth", rgb_channels=[3, 2, 1]).eval()
    detail_path.init_weights()
    images = torch.randn(1, 5, 64, 64)
    expected = torch.nn.Sequential(*list(resnet.children())[:7])(images[:, [3, 2, 1]])
    assert_close(detail_path(images)[-1], expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(WeightsError, match="Use a ResNet-18"):
        DetailPath(pretrained="micro.pth").init_weights()


def test_dice_weights_classes_equally_and_skips_ignored_pixels():
    labels = torch.tensor([[[0] * 98 + [1, 255]]])
    logits = 30 * torch.tensor([1.0, 0.0]).view(1, 2, 1, 1).expand(1, 2, 1, 100)
    assert BatchDiceLoss(smooth=1e-6)(logits, labels) == pytest.approx(1 - 196 / 197 / 2, abs=1e-4)


@one_stack
def test_dice_is_accurate_on_a_large_batch():
    labels = torch.zeros(16, 512, 512, dtype=torch.long)
    logits = torch.tensor([0.9, 0.1]).log().view(1, 2, 1, 1).expand(16, 2, 512, 512)
    assert BatchDiceLoss()(logits, labels) == pytest.approx(1 - 1.8 / 1.9 / 2, abs=1e-5)
