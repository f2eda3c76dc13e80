"""mmpretrain's accuracy, which also keeps the prediction for each image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from mmengine.registry import METRICS
from mmpretrain.evaluation import Accuracy

from mmveca.config_tree import Sample


class ImagePrediction(NamedTuple):
    """An image's class, its most likely class, and the probability of the latter."""

    path: str
    label: int
    predicted_label: int
    confidence: float


@METRICS.register_module()
class ImageAccuracy(Accuracy):
    """A replacement for `Accuracy` with the same options and scores.

    Attributes:
        scores: The result of the last evaluation.
        image_predictions: Its prediction for each image. Only rank 0 has them.
    """

    image_predictions: Sequence[ImagePrediction] = ()

    def process(self, data_batch: Any, data_samples: Sequence[Sample]) -> None:
        for sample in data_samples:
            super().process(data_batch, [sample])
            self.results[-1]["img_path"] = sample.get("img_path") or ""

    def evaluate(self, size: int) -> dict[str, float]:
        self.scores = super().evaluate(size)
        return self.scores

    def compute_metrics(self, results: list[Sample]) -> dict[str, float]:
        scores = super().compute_metrics(results)
        self.image_predictions = list(map(_summarize_result, results))
        return scores


def _summarize_result(result: Sample) -> ImagePrediction:
    if "pred_score" in result:
        confidence, predicted_label = result["pred_score"].max(0)
    else:
        confidence = float("nan")
        predicted_label = result["pred_label"]
    label = int(result["gt_label"])
    return ImagePrediction(result["img_path"], label, int(predicted_label), float(confidence))
