"""The toolboxes' inference APIs run a pipeline without its dataset, and still apply its options."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import draw_sample, save_image

import mmveca
from mmveca.data.pixels.reading_options import ReadingOptions
from mmveca.data.sets.transforms import LoadPhoto


@pytest.fixture
def rgb():
    return np.array(draw_sample(0)[0])


@pytest.fixture
def reversed_path(rgb):
    """A file that `image_bands=[3, 2, 1]` reads as `rgb`."""
    return str(save_image(Image.fromarray(rgb[..., ::-1]), Path("reversed.png")))


def dump_with_reversed_bands(run):
    """Return the paths of the run's config with `image_bands=[3, 2, 1]`, and of its checkpoint."""
    cfg = mmveca.load_config(run.config, {"image_bands": [3, 2, 1]})
    mmveca.resolve(cfg).dump("dump.py")
    return "dump.py", str(run.checkpoint)


def test_mmseg_inference_applies_image_bands(converged_run, rgb, reversed_path):
    from mmseg.apis import MMSegInferencer, inference_model, init_model

    files = dump_with_reversed_bands(converged_run("segmentation"))
    model = init_model(*files, device="cpu")

    def predict(image):
        return inference_model(model, image).pred_sem_seg.data[0].numpy()

    # mmseg edits the model's pipeline for an array, so the file goes first. Arrays are BGR.
    actual = predict(reversed_path)
    expected = predict(rgb[..., ::-1].copy())
    assert (predict(rgb) != expected).any()
    np.testing.assert_equal(actual, expected)
    inferencer = MMSegInferencer(*files, device="cpu")
    np.testing.assert_equal(inferencer(reversed_path)["predictions"], expected)


def test_mmdet_inference_applies_image_bands(trained, rgb, reversed_path):
    from mmdet.apis import DetInferencer, inference_detector, init_detector

    files = dump_with_reversed_bands(trained("det"))
    model = init_detector(*files, device="cpu")

    def predict(image):
        return inference_detector(model, image).pred_instances.scores.tolist()

    actual = predict(reversed_path)
    expected = predict(rgb[..., ::-1].copy())
    assert predict(rgb) != expected
    assert actual == expected
    inferencer = DetInferencer(*files, device="cpu", show_progress=False)
    (prediction,) = inferencer(reversed_path)["predictions"]
    assert prediction["scores"] == pytest.approx(expected)


def test_the_loaders_own_options_apply_if_the_dataset_sets_none(rgb, reversed_path):
    loader = LoadPhoto(reading=dict(image_bands=[3, 2, 1]))
    sample = loader(dict(img_path=reversed_path, reading=ReadingOptions()))
    assert np.array_equal(sample["img"][..., ::-1], rgb)
