"""The report's files, and the parts of its page that all tasks share."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from html import escape
from pathlib import Path
from typing import Any

from mmengine.evaluator import Evaluator
from mmengine.runner import Runner

from mmveca.console import get_logger
from mmveca.engine.curves import CURVES_FILE
from mmveca.errors import OptionError
from mmveca.files import archive_files, check_output_path, write_csv
from mmveca.paths import StrPath
from mmveca.predict.reports import markup
from mmveca.predict.reports.classification import ClassificationContent
from mmveca.predict.reports.content import ReportContent
from mmveca.predict.reports.detection import DetectionContent
from mmveca.predict.reports.segmentation import SegmentationContent
from mmveca.report import write_text
from mmveca.wrappers import get_backbone

CONTENT_TYPES = (SegmentationContent, DetectionContent, ClassificationContent)


class Report:
    """The `report.html` and `report.csv` of a segmentor, a detector or a classifier.

    Create it before the test, so that an invalid option fails early. Call `write` after the test,
    on rank 0.
    """

    def __init__(self, runner: Runner, evaluator: Evaluator, checkpoint: StrPath) -> None:
        self.metric, self.content_type = _select_metric(evaluator)
        self.cfg = runner.cfg
        self.checkpoint = checkpoint
        self.network = getattr(get_backbone(runner.model), "variant", None)
        self.path = Path(runner.work_dir, "report.html")
        self.csv_path = self.path.with_suffix(".csv")
        check_output_path(self.path)
        check_output_path(self.csv_path)
        # A hash identifies the checkpoint without revealing its path.
        digest = hashlib.sha256(os.fsencode(os.path.abspath(checkpoint))).hexdigest()[:12]
        self.model_tag = f'<meta name="model" content="{digest}">'

    def write(self, scores: Mapping[str, float]) -> None:
        """Write both files. A report on another checkpoint is archived first."""
        if self.path.exists() and self.model_tag.encode() not in self.path.read_bytes():
            archived_paths = archive_files([self.path, self.csv_path])
            get_logger().warning(f"Another model's report is now {archived_paths[self.path]}")
        content = self.content_type(self.metric, self.cfg)
        write_csv(self.csv_path, *content.build_csv())
        write_text(self.path, "\n".join(self._render_page(content, scores)))

    def _render_page(self, content: ReportContent, scores: Mapping[str, float]) -> Iterator[str]:
        title = escape(f"Test of {Path(self.checkpoint).name}")
        yield '<!doctype html><html lang="en"><meta charset="utf-8">'
        yield '<meta name="viewport" content="width=device-width, initial-scale=1">'
        yield self.model_tag
        yield f"<title>{title}</title><style>{markup.STYLE}</style><h1>{title}</h1><p>"
        if self.network:
            yield f"The backbone is VECA with {escape(self.network)}."
        yield f'These are the scores on {len(content.images):,} image(s).</p><ul class="scores">'
        for name, value in scores.items():
            yield f"<li>{escape(name)} {value:.{content.score_decimals}f}</li>"
        yield "</ul>"
        yield from content.render_sections()
        yield from self._render_plots()

    def _render_plots(self) -> Iterator[str]:
        """Embed the run's training curves, and this checkpoint's sweep if there is one."""
        checkpoint_directory = Path(self.checkpoint).parent
        plots = {"Training curves": checkpoint_directory / CURVES_FILE}
        for directory in (checkpoint_directory, self.path.parent):
            sweep_path = directory / "sweep.json"
            if not sweep_path.exists():
                continue
            # The sweeps of earlier releases do not name their checkpoint.
            swept_checkpoint = json.loads(sweep_path.read_bytes()).get("checkpoint")
            if swept_checkpoint in (os.path.realpath(self.checkpoint), None):
                plots["The score against the core count"] = sweep_path.with_suffix(".png")
        for title, path in plots.items():
            if path.exists():
                yield f"<h2>{title}</h2>{markup.embed_image(path.read_bytes(), 'png', title)}"


def _select_metric(evaluator: Evaluator) -> tuple[Any, type[ReportContent]]:
    """Return the first metric that keeps results by image, and the content that shows them."""
    for metric in evaluator.metrics:
        for content_type in CONTENT_TYPES:
            if content_type.accepts_metric(metric) and not getattr(metric, "format_only", False):
                return metric, content_type
    raise OptionError(
        "--report needs an evaluator with IoUMetric, Accuracy, or CocoMetric on bbox or segm, and "
        "without format_only. Leave it out, and add --out for the scores or --show-dir for the "
        "overlays."
    )
