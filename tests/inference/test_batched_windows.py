"""Windows that are batched across images, as on a GPU, give the results of single windows."""

from pathlib import Path

import numpy as np
import pytest
from support import draw_sample, read_json, record_calls, run_command, save_image

import mmveca
from mmveca.errors import DataError
from mmveca.inference import tiling

WIDTHS = (150, 64, 40, 200, 150)
KEEP_SIZE = {"test_dataloader.dataset.pipeline.1.scale": (512, 64)}


@pytest.fixture
def wide_dataset():
    """Write five images of different widths, which have one to four windows each."""
    for index, width in enumerate(WIDTHS):
        image, mask = (part.resize((width, 64), 0) for part in draw_sample(index))
        save_image(image, Path(f"data/images/validation/{index}.jpg"))
        save_image(mask, Path(f"data/annotations/validation/{index}.png"))
    return Path("data")


def enable_batching(monkeypatch):
    """Batch windows on the CPU, and return a list that records the logits of each batch."""
    monkeypatch.setattr(tiling, "should_batch_images", lambda _: True)
    monkeypatch.setattr(tiling, "ACCELERATOR_BATCH_PIXELS", 64 * 300)  # the first three images
    batches = []
    record_calls(monkeypatch, "mmveca.inference.forward.compute_window_logits", batches)
    return batches


def test_batching_preserves_the_scores_of_each_image(trained, wide_dataset, monkeypatch):
    options = ["--cfg-options", "test_dataloader.dataset.pipeline.1.scale=(512,64)"]
    arguments = ["test", *trained("seg")[:2], "--data-root", wide_dataset, "--report", *options]
    run_command(*arguments, "--work-dir", "single")
    batches = enable_batching(monkeypatch)
    run_command(*arguments, "--work-dir", "batched")
    assert [len(logits) for logits in batches] == [3 + 1 + 2, 4 + 3]
    for name in ("test_by_class.csv", "report.csv"):
        assert Path("batched", name).read_bytes() == Path("single", name).read_bytes()


@pytest.mark.parametrize("options", [{}, dict(cores=8, tta=True)], ids=str)
def test_predicting_a_list_matches_predicting_each_image(
    trained, wide_dataset, monkeypatch, options
):
    predictor = mmveca.Predictor(*trained("seg")[:2], options=KEEP_SIZE)
    paths = sorted(wide_dataset.glob("images/validation/*"))
    expected = [predictor(path, probabilities=True, **options) for path in paths]
    batches = enable_batching(monkeypatch)
    actual = predictor(paths, probabilities=True, **options)
    assert len(batches) == 2
    for actual_result, expected_result in zip(actual, expected, strict=True):
        np.testing.assert_allclose(
            actual_result.probabilities, expected_result.probabilities, atol=1e-6
        )
        assert actual_result.sources == expected_result.sources
    with pytest.raises(DataError, match="absent"):
        predictor([paths[0], "absent.jpg"])


def test_infer_batches_images_and_skips_only_the_corrupt_one(trained, wide_dataset, monkeypatch):
    images = wide_dataset / "images" / "validation"
    (images / "1b.jpg").write_bytes((images / "1.jpg").read_bytes()[:200])
    run_command("infer", *trained("seg")[:2], images, "--out-dir", "single")
    batches = enable_batching(monkeypatch)
    run_command("infer", *trained("seg")[:2], images, "--out-dir", "batched")
    assert len(batches) < len(WIDTHS)
    results = read_json("batched/results.json")
    assert results == read_json("single/results.json")
    assert [Path(entry["image"]).name for entry in results["skipped"]] == ["1b.jpg"]
