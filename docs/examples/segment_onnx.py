"""Sliding-window inference with an exported segmentor, using only NumPy and ONNX Runtime."""

import itertools
import json

import numpy as np
import onnxruntime

SIZE_DIVISOR = 32  # Each window is zero-padded to a multiple of this.


def segment(path, image):
    """Return the `[H, W]` labels of the `[H, W, bands]` array `image`."""
    session = onnxruntime.InferenceSession(path)
    raw_metadata = session.get_modelmeta().custom_metadata_map
    metadata = {key: json.loads(text) for key, text in raw_metadata.items() if "." not in key}
    bands = image[..., np.subtract(metadata["bands"], 1)]
    pixels = ((bands - metadata["mean"]) / metadata["std"]).transpose(2, 0, 1)

    window_height, window_width = metadata["window"]
    tops = list_window_starts(image.shape[0], window_height, metadata["overlap"])
    lefts = list_window_starts(image.shape[1], window_width, metadata["overlap"])
    window_weights = np.outer(compute_taper(window_height), compute_taper(window_width))
    logit_sum = None
    weight_sum = np.zeros(image.shape[:2], np.float32)
    for top, left in itertools.product(tops, lefts):
        region = np.s_[..., top : top + window_height, left : left + window_width]
        logits = predict_window(session, pixels[region], metadata["window"])
        class_count, height, width = logits.shape
        if logit_sum is None:
            logit_sum = np.zeros((class_count, *image.shape[:2]), np.float32)
        logit_sum[region] += logits * window_weights[:height, :width]
        weight_sum[region] += window_weights[:height, :width]
    return compute_labels(logit_sum / weight_sum, metadata["threshold"])


def list_window_starts(length, window_length, overlap):
    stride = round(window_length * (1 - overlap))
    last_start = max(length - window_length, 0)
    return [*range(0, last_start, stride), last_start]


def compute_taper(length):
    """Return blending weights that fall towards both edges of a window."""
    return np.sin(np.linspace(0, np.pi, length + 2)[1:-1])


def predict_window(session, pixels, window_size):
    """Return the `[classes, h, w]` logits of the `[bands, h, w]` array `pixels`."""
    band_count, height, width = pixels.shape
    padded_size = [length + -length % SIZE_DIVISOR for length in window_size]
    batch = np.zeros((1, band_count, *padded_size), np.float32)
    batch[0, :, :height, :width] = pixels
    return session.run(None, {"images": batch})[0][0, :, :height, :width]


def compute_labels(logits, threshold):
    if threshold is None:
        return logits.argmax(axis=0)
    log_odds = logits[1] - logits[0] if len(logits) == 2 else logits[0]
    return (1 / (1 + np.exp(-log_odds)) > threshold).astype(int)
