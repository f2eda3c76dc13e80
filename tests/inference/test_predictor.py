"""The options of a `Predictor` call: core count, probabilities, threshold, flips and precision."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from inference_support import RGB_BANDS, RGB_IMAGE, read_tiff, write_binary_model
from PIL import Image
from support import (
    one_stack,
    read_json,
    require_packages,
    run_command,
    run_failing_command,
    save_image,
    write_tiff,
)

import mmveca
from mmveca.errors import OptionError


@pytest.fixture(scope="module")
def predictor(converged_run):
    return mmveca.Predictor(converged_run("segmentation").checkpoint)


def predict_in_fp32_and_bf16(run):
    image_path = sorted(run.config.parent.glob("data/**/val*/**/0.*g"))[-1]
    return [mmveca.Predictor(run.checkpoint, amp=amp)(image_path) for amp in (False, True)]


def test_concurrent_calls_use_their_own_core_counts(predictor):
    default_count = predictor.model.backbone.active_cores

    def predict_probabilities(core_count):
        return predictor(RGB_IMAGE[:64, :64], cores=core_count, probabilities=True).probabilities

    expected = {core_count: predict_probabilities(core_count) for core_count in (1, 3, None)}
    assert not np.allclose(expected[1], expected[None], atol=1e-4)
    core_counts = list(expected) * 20
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(predict_probabilities, core_counts))
    for core_count, actual in zip(core_counts, results, strict=True):
        assert np.allclose(actual, expected[core_count], atol=1e-6)
    assert predictor.model.backbone.active_cores == default_count


def test_predictor_can_be_pickled_after_a_call(predictor):
    expected = predictor(RGB_IMAGE).segmentation
    restored = pickle.loads(pickle.dumps(predictor))
    assert restored.classes == predictor.classes
    assert np.array_equal(restored(RGB_IMAGE).segmentation, expected)


@require_packages("rasterio")
@pytest.mark.parametrize("context", [None, "windows", "whole"])
def test_probabilities_are_normalized_and_match_the_labels(predictor, context):
    bands = np.maximum(RGB_BANDS, 1)
    bands[:, :, :70] = 0
    path = write_tiff("a.tif", bands, nodata=0)
    prediction = predictor(path, context=context, probabilities=True)
    probabilities = prediction.probabilities
    assert probabilities.shape == (len(predictor.classes), 117, 171)
    assert np.isnan(probabilities[:, :, :70]).all()
    assert np.allclose(probabilities[:, :, 70:].sum(0), 1, atol=1e-5)
    assert np.array_equal(probabilities[:, :, 70:].argmax(0), prediction.segmentation[:, 70:])
    assert predictor(path, context=context, probabilities="streamed.tif").probabilities is None
    assert np.array_equal(read_tiff("streamed.tif"), probabilities, equal_nan=True)


def test_threshold_is_rejected_for_more_than_two_classes(predictor):
    with pytest.raises(OptionError, match="needs a model with two classes"):
        predictor(RGB_IMAGE, threshold=0.5)


@one_stack
@require_packages("rasterio")
@pytest.mark.parametrize("out_channels", [1, 2])
@pytest.mark.parametrize("native", [False, True])
def test_threshold_applies_to_the_foreground_probability(tmp_path, out_channels, native):
    model_files = write_binary_model(tmp_path, out_channels)
    image_path = save_image(RGB_IMAGE, Path("a.png"))
    predictor = mmveca.Predictor(*model_files)
    default = predictor(image_path, native=native, probabilities=True)
    threshold = float(np.quantile(default.probabilities[1], 0.8))
    labels = predictor(image_path, native=native, threshold=threshold).segmentation
    assert labels.mean() == pytest.approx(0.2, abs=0.02)
    assert np.array_equal(predictor(image_path, native=native).segmentation, default.segmentation)

    flags = ["--threshold", threshold, "--probabilities", "--out-dir", "out"]
    if native:
        flags.append("--native")
    run_command("infer", *model_files, image_path, *flags)
    (entry,) = read_json("out/results.json")["results"]
    read_probabilities = read_tiff if native else np.load
    foreground = read_probabilities(f"out/{entry['probabilities']}")[1]
    assert np.array_equal(Image.open(f"out/{entry['mask']}"), foreground > np.float32(threshold))
    assert "below 1" in run_failing_command("infer", *model_files, image_path, "--threshold", 50)


@pytest.mark.parametrize(("native", "width"), [(False, 64), (True, 112)])
def test_tta_is_equivariant_to_horizontal_flips(predictor, native, width):
    image = RGB_IMAGE[:64, :width]  # at these widths, the windows are symmetric

    def measure_flip_error(**options):
        options.update(native=native, probabilities=True)
        original = predictor(image.copy(), **options).probabilities
        flipped = predictor(image[:, ::-1].copy(), **options).probabilities
        return np.abs(original - flipped[..., ::-1]).max()

    assert measure_flip_error(tta=True) < 1e-4
    assert measure_flip_error() > 0.05


def test_bf16_segmentation_matches_fp32(converged_run):
    expected, actual = predict_in_fp32_and_bf16(converged_run("segmentation"))
    assert np.mean(actual.segmentation == expected.segmentation) > 0.98


def test_bf16_detection_matches_fp32(converged_run):
    expected, actual = predict_in_fp32_and_bf16(converged_run("detection"))
    assert len(actual.labels) == len(expected.labels) > 0
    # Scores can nearly tie, so objects are matched by their boxes.
    matches = abs(expected.boxes[:, None] - actual.boxes).max(axis=2).argmin(axis=1)
    np.testing.assert_allclose(actual.boxes[matches], expected.boxes, atol=1)
    np.testing.assert_array_equal(actual.labels[matches], expected.labels)
    assert 0 < abs(actual.scores[matches] - expected.scores).max() < 0.05


def test_bf16_classification_matches_fp32(converged_run):
    expected, actual = predict_in_fp32_and_bf16(converged_run("classification"))
    assert actual.labels[0] == expected.labels[0]
    assert 0 < abs(actual.scores[0] - expected.scores[0]) < 0.05
