"""Evaluation in batches: mixed image sizes, padding, and recovery from running out of memory."""

from pathlib import Path

import numpy as np
import torch
from support import draw_sample, read_json, run_command, save_image
from torch.testing import assert_close

from mmveca import cli
from mmveca.inference.postprocessing import compute_labels
from mmveca.inference.strips import StripMap
from mmveca.inference.tiling import AdaptiveBatcher, predict_windows


def test_score_is_independent_of_padding_and_of_batching_mixed_sizes(converged_run):
    run = converged_run("segmentation")
    for index, width in enumerate((64, 48, 40)):
        image, mask = draw_sample(index, 64)
        save_image(np.asarray(image)[:, :width], Path(f"data/images/val/{index}.png"))
        save_image(np.asarray(mask)[:, :width], Path(f"data/annotations/val/{index}.png"))

    def compute_miou(*flags):
        arguments = [run.config, run.checkpoint, "--data-root", "data", "--out", "scores.json"]
        run_command("test", *arguments, *flags)
        return read_json("scores.json")["mIoU"]

    batch_flags = ["--cfg-options", "test_dataloader.batch_size=3"]
    assert compute_miou("--tta", *batch_flags) == compute_miou("--tta")
    transform_types = ("LoadImageFromFile", "LoadAnnotations", "PackSegInputs")
    pipeline = [dict(type=name) for name in transform_types]
    expected = compute_miou("--cfg-options", f"test_dataloader.dataset.pipeline={pipeline}")
    assert expected > 30
    assert compute_miou(*batch_flags, f"test_dataloader.dataset.pipeline={pipeline}") == expected
    pipeline.insert(1, dict(type="Pad", size=(128, 96)))
    assert compute_miou("--cfg-options", f"test_dataloader.dataset.pipeline={pipeline}") == expected


def test_strip_height_is_halved_until_it_fits_in_memory():
    model = torch.nn.Conv2d(1, 3, 1)  # It supplies only a device and `out_channels`.
    model.decode_head = None
    logits = torch.randn(21, 5, 3)
    probability_strips = {}

    def compute_rows(start, stop):
        if stop - start > 4:
            raise torch.cuda.OutOfMemoryError
        return logits[start:stop]

    labels = compute_labels(model, [StripMap(21, 5, compute_rows)], probability_strips.__setitem__)
    assert torch.equal(labels, logits.argmax(2))
    assert_close(torch.cat(list(probability_strips.values())), logits.softmax(2))


def test_window_batch_is_halved_until_it_fits_in_memory():
    batch_sizes = []

    def predict_batch(inputs):
        batch_sizes.append(len(inputs))
        if len(inputs) > 5:
            raise torch.cuda.OutOfMemoryError
        return inputs

    results = predict_windows(range(22), str, predict_batch, AdaptiveBatcher(16))
    assert list(results) == [(index, str(index)) for index in range(22)]
    assert batch_sizes == [16, 8, 4, 4, 4, 4, 4, 2]


def test_out_of_memory_message_names_the_batch_size_option():
    assert "--batch-size auto" in cli.describe_error(torch.cuda.OutOfMemoryError())
