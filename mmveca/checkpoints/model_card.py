"""The model card that `save_pretrained` writes as `README.md`."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tabulate import tabulate

from mmveca.checkpoints.saved_config import CONFIG_NAME, LIBRARY_NAME
from mmveca.config_tree import Options
from mmveca.errors import import_optional
from mmveca.nn import Arch
from mmveca.nn.network import describe_variant
from mmveca.weight_files.source import parse_source

BACKBONE_TASK = "feature extraction"
PIPELINE_TAGS = {
    BACKBONE_TASK: "image-feature-extraction",
    "segmentation": "image-segmentation",
    "detection": "object-detection",
    "classification": "image-classification",
    "depth": "depth-estimation",
}
# The Hub rejects a `license` that is not on its list, so any other one becomes a `license_name`.
HUB_LICENSE = re.compile(r"apache-2\.0|mit|bsd-[23]-clause|cc-by(-nc)?(-sa)?-4\.0|a?gpl-3\.0|other")
BACKBONE_USAGE = """\
backbone = mmveca.load_backbone("DIRECTORY_OR_HUB_NAME")
outputs = backbone(images)"""
PREDICTOR_USAGE = """\
predictor = mmveca.Predictor("DIRECTORY_OR_HUB_NAME")
predictor("image.jpg").overlay().save("overlay.png")"""


def render_model_card(meta: Options, task_name: str) -> str:
    """Return the card of the checkpoint with this `meta`, as Markdown with a YAML header."""
    header = _render_header(meta["mmveca"].get("teacher") or {}, task_name)
    return "\n\n".join([f"---\n{header}\n---", *_iter_paragraphs(meta, task_name)])


def _render_header(source_model: Options, task_name: str) -> str:
    hub = import_optional("huggingface_hub", "save_pretrained", extra="distill")
    fields: dict[str, Any] = dict(pipeline_tag=PIPELINE_TAGS.get(task_name), tags=["veca"])
    license_name = re.sub(r"[^a-z0-9.]+", "-", str(source_model.get("license") or "").lower())
    if HUB_LICENSE.fullmatch(license_name):
        fields.update(license=license_name)
    elif license_name:
        fields.update(license="other", license_name=license_name)
    if source_model:
        source = parse_source(source_model["name"])
        if source.is_name and "/" in source.location:
            fields.update(base_model=source.location)
    return hub.ModelCardData(library_name=LIBRARY_NAME, **fields).to_yaml()


def _iter_paragraphs(meta: Options, task_name: str) -> Iterator[str]:
    metadata = meta["mmveca"]
    dataset_meta = meta.get("dataset_meta") or {}
    yield f"# A model for {task_name}, saved by mmveca"
    if metadata["backbone"]:
        arch = Arch(**metadata["backbone"]["arch"])
        variant = describe_variant(metadata["backbone"])
        yield f"The backbone is VECA with {variant}. Its architecture is {arch}."

    yield "## Usage"
    usage = BACKBONE_USAGE if task_name == BACKBONE_TASK else PREDICTOR_USAGE
    yield f"```python\nimport mmveca\n\n{usage}\n```"
    band_stats = (dataset_meta.get("reading") or {}).get("band_stats")
    if band_stats:
        yield (
            f"The input has {len(band_stats['bands'])} band(s). Their means and standard "
            f"deviations are under `band_stats` in `{CONFIG_NAME}`."
        )

    if dataset_meta.get("classes"):
        yield "## Classes"
        yield _format_literal_rows(enumerate(dataset_meta["classes"]))
    if task_name != BACKBONE_TASK:
        yield "## Scores"
        scores = dataset_meta.get("scores")
        if scores:
            yield "These are validation scores, measured with the training run's preprocessing."
            yield _format_literal_rows((name, f"{value:.4g}") for name, value in scores.items())
        else:
            yield "No validation scores are recorded for these weights at this core count."

    yield "## Licence"
    source_model = metadata.get("teacher")
    if source_model:
        yield "The backbone derives from this pretrained model, whose licence applies to it:"
        license_name = source_model.get("license") or "not recorded; see that model's page"
        yield _format_literal_rows([("model", source_model["name"]), ("licence", license_name)])
    else:
        yield (
            "The checkpoint names no source model. If training started from pretrained weights, "
            "their licence applies."
        )


def _format_literal_rows(rows: Iterable[Sequence[object]]) -> str:
    """Return `rows` as an indented code block, in which Markdown, HTML and URLs stay text."""
    cells = [[_escape_control_characters(str(cell)) for cell in row] for row in rows]
    return textwrap.indent(tabulate(cells, tablefmt="plain", disable_numparse=True), "    ")


def _escape_control_characters(text: str) -> str:
    return text if text.isprintable() else repr(text)
