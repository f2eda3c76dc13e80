"""Sliding windows: their layout over an image, and the loop that predicts them in batches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.model import BaseModel
from mmengine.structures import BaseDataElement
from torch import Tensor

from mmveca.data.pixels.raster import Window
from mmveca.nn.runtime import is_experimental_gpu

WindowKey = TypeVar("WindowKey")
Input = TypeVar("Input")
Output = TypeVar("Output")

SIZE_DIVISOR = 32  # a window is padded to a multiple of this
CPU_BATCH_PIXELS = 2**19
ACCELERATOR_BATCH_PIXELS = 2**22
BYTES_PER_PIXEL = 2560  # UperNet on Base holds up to 2,048, by a count of its tensors


def choose_batch_size(device: torch.device, window_size: Sequence[int]) -> int:
    """Return the number of windows of `window_size` (height, width) in one batch on `device`."""
    pixel_count = CPU_BATCH_PIXELS if device.type == "cpu" else ACCELERATOR_BATCH_PIXELS
    if device.type == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free_bytes = torch.cuda.mem_get_info(device)[0] + cached_bytes
        pixel_count = min(pixel_count, free_bytes // BYTES_PER_PIXEL)
    return max(pixel_count // (window_size[0] * window_size[1]), 1)


def should_batch_images(device: torch.device) -> bool:
    """Return whether to batch the windows of resized images. A CPU gains nothing from it."""
    return is_experimental_gpu(device)


def is_batch_full(images: Iterable[Tensor], device: torch.device) -> bool:
    """Return whether these `[C, H, W]` images have enough pixels to fill a batch on `device`."""
    pixel_count = sum(image.shape[-2] * image.shape[-1] for image in images)
    return not should_batch_images(device) or pixel_count >= ACCELERATOR_BATCH_PIXELS


def compute_window_grid(
    image_size: Sequence[int], window_size: Sequence[int], stride: Sequence[int]
) -> list[list[Window]]:
    """Return the rows of windows that cover an image. Each argument is a (height, width).

    The last window along each axis is shifted back so that it ends at the image's border. A window
    that is larger than the image is clipped to it.
    """
    height, width = map(min, window_size, image_size)
    last_top = image_size[0] - height
    last_left = image_size[1] - width
    tops = [*range(0, last_top, stride[0]), last_top]
    lefts = [*range(0, last_left, stride[1]), last_left]
    return [[Window(top, left, height, width) for left in lefts] for top in tops]


def list_windows(
    image_size: Sequence[int], window_size: Sequence[int], stride: Sequence[int]
) -> list[Window]:
    """Return the windows of `compute_window_grid` in row-major order."""
    grid = compute_window_grid(image_size, window_size, stride)
    return [window for row in grid for window in row]


@dataclass
class AdaptiveBatcher:
    """A batch size that is halved, permanently, whenever the device runs out of memory."""

    size: int = 1

    def run(
        self, process_batch: Callable[[list[Input]], Sequence[Output]], inputs: list[Input]
    ) -> list[Output]:
        """Call `process_batch` on consecutive batches of `inputs`, and return all the outputs."""
        outputs: list[Output] = []
        while len(outputs) < len(inputs):
            batch = inputs[len(outputs) : len(outputs) + self.size]
            try:
                outputs += process_batch(batch)
            except torch.cuda.OutOfMemoryError:
                if len(batch) == 1:
                    raise
                self.size = len(batch) // 2
        return outputs


def predict_windows(
    windows: Iterable[WindowKey],
    read_input: Callable[[WindowKey], Input | None],
    predict_batch: Callable[[list[Input]], Sequence[Output]],
    batcher: AdaptiveBatcher | None = None,
) -> Iterator[tuple[WindowKey, Output]]:
    """Yield each window with its output, in order, reading only one batch at a time.

    Args:
        windows: Whatever identifies a window. With an image's index or path in each key, a batch
            spans several images.
        read_input: Returns a window's input, or None to skip a window that has no data.
        predict_batch: Returns one output for each input.
        batcher: Holds the batch size, which is 1 by default.
    """
    batcher = batcher or AdaptiveBatcher()
    keys: list[WindowKey] = []
    inputs: list[Input] = []
    for window in windows:
        window_input = read_input(window)
        if window_input is None:
            continue
        keys.append(window)
        inputs.append(window_input)
        if len(inputs) >= batcher.size:
            yield from zip(keys, batcher.run(predict_batch, inputs), strict=True)
            keys.clear()
            inputs.clear()
    yield from zip(keys, batcher.run(predict_batch, inputs), strict=True)


def preprocess_window(model: BaseModel, pixels: np.ndarray, padded_size: Sequence[int]) -> Tensor:
    """Normalize `[H, W, C]` pixels, and pad them to `[1, C, *padded_size]` as training does."""
    height, width = pixels.shape[:2]
    data = dict(
        inputs=[torch.from_numpy(pixels).permute(2, 0, 1)], data_samples=[BaseDataElement()]
    )
    inputs = model.data_preprocessor(data, False)["inputs"][:, :, :height, :width]
    return F.pad(inputs, (0, padded_size[1] - width, 0, padded_size[0] - height))
