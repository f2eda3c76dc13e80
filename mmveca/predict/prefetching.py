"""Decoding images in threads, ahead of the model and in groups that fill a batch."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from mmveca.data.pixels.opening import ImageSource
from mmveca.data.pixels.rgb import RGBImage
from mmveca.inference import tiling

DECODING_THREADS = 4  # with an accelerator. A CPU is busy with the model, so it gets one thread
MAX_GROUP_BYTES = 2**28  # of decoded pixels


@dataclass
class PreparedImage:
    """A decoded image, the test pipeline's sample of it, and the model's output if it has run."""

    source: ImageSource
    decoded: RGBImage
    sample: dict[str, Any]
    output: Any = None


def prefetch_groups(
    images: Iterable[ImageSource],
    prepare_image: Callable[[ImageSource], PreparedImage],
    device: torch.device,
) -> Iterator[list[PreparedImage | ImageSource]]:
    """Yield the images in order and in groups.

    If `prepare_image` fails, the image is yielded as it is, and predicting it raises the error.
    """
    group: list[PreparedImage | ImageSource] = []
    thread_count = 1 if device.type == "cpu" else DECODING_THREADS
    for item in _prepare_in_threads(images, prepare_image, thread_count):
        group.append(item)
        prepared = [member for member in group if isinstance(member, PreparedImage)]
        byte_count = sum(image.decoded.rgb.nbytes for image in prepared)
        inputs = [image.sample["inputs"] for image in prepared]
        if byte_count >= MAX_GROUP_BYTES or tiling.is_batch_full(inputs, device):
            yield group
            group = []
    if group:
        yield group


def _prepare_in_threads(
    images: Iterable[ImageSource],
    prepare_image: Callable[[ImageSource], PreparedImage],
    thread_count: int,
) -> Iterator[PreparedImage | ImageSource]:
    queue: deque[tuple[ImageSource, Future[PreparedImage]]] = deque()

    def pop_result() -> PreparedImage | ImageSource:
        image, future = queue.popleft()
        if future.exception():
            return image
        return future.result()

    with ThreadPoolExecutor(thread_count) as pool:
        for image in images:
            queue.append((image, pool.submit(prepare_image, image)))
            if len(queue) > thread_count:
                yield pop_result()
        while queue:
            yield pop_result()
