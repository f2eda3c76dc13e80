"""A classifier's report: accuracy by class, the confusion matrix, and the most confident errors."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from mmengine.config import Config

from mmveca.inference.scores import Confusion, count_confusion, format_score
from mmveca.predict.reports import markup
from mmveca.predict.reports.content import CsvContent, ReportContent

if TYPE_CHECKING:
    from mmveca.data.sets.accuracy import ImagePrediction

ERROR_COUNT = 24
VIEW_SIZE = 320  # pixels along the longer side


class ClassificationContent(ReportContent):
    """The content for `ImageAccuracy`."""

    def __init__(self, metric: Any, cfg: Config) -> None:
        super().__init__(metric, cfg)
        self.images = metric.image_predictions
        pairs = torch.tensor([(image.label, image.predicted_label) for image in self.images])
        # A head may have more outputs than the dataset has class names.
        unnamed_labels = range(len(self.classes), int(pairs.max()) + 1)
        self.classes += [f"class {label}" for label in unnamed_labels]
        counts = count_confusion(pairs[:, 0], pairs[:, 1], len(self.classes))
        self.confusion = Confusion(counts.numpy())

    @staticmethod
    def accepts_metric(metric: Any) -> bool:
        return hasattr(metric, "image_predictions")

    def build_csv(self) -> CsvContent:
        rows = []
        for path, label, predicted_label, confidence in self.images:
            names = (self.classes[label], self.classes[predicted_label])
            rows.append([path, *names, round(confidence, 4), int(label == predicted_label)])
        return ["image", "labelled", "predicted", "confidence", "correct"], rows

    def render_sections(self) -> Iterator[str]:
        yield markup.render_warnings(self.confusion.list_warnings(self.classes))
        yield from self._render_class_scores()
        yield from self.render_confusion_matrix(self.confusion, "images")
        errors = [image for image in self.images if image.label != image.predicted_label]
        errors.sort(key=lambda image: -image.confidence)
        yield "<h2>The most confident errors</h2>"
        if not errors:
            yield "<p>Every image is classified correctly.</p>"
            return
        yield f"<p>These are {len(errors[:ERROR_COUNT])} of the {len(errors):,} error(s)."
        yield "A confident error may be a wrong label.</p>"
        yield markup.render_views(list(map(self._render_error, errors[:ERROR_COUNT])))

    def _render_class_scores(self) -> Iterator[str]:
        areas = self.confusion.areas
        rows = []
        for label, (precision, recall) in enumerate(100 * self.confusion.precision_and_recall):
            texts = [format_score(recall), format_score(precision)]
            texts += [f"{areas.labeled[label]:,}", f"{areas.predicted[label]:,}"]
            rows.append([self.render_class_name(label), *markup.render_cells(texts)])
        yield "<h2>Scores by class</h2><p>The accuracy is over the images that are labelled as a"
        yield "class, and the precision over those that are predicted to be it, in percent.</p>"
        header = ("class", "accuracy", "precision", "labelled images", "predicted images")
        yield markup.render_table(header, rows)

    def _render_error(self, image: ImagePrediction) -> str:
        caption = (
            f"{self.format_image_name(image.path)}: labelled {self.classes[image.label]}, "
            f"predicted {self.classes[image.predicted_label]} ({image.confidence:.0%})"
        )
        return markup.render_view(self.read_rgb(image.path, VIEW_SIZE), caption)
