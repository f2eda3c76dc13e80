"""The licence of a pretrained ViT, as timm or its model card records it."""

from __future__ import annotations

import re
from importlib.util import find_spec

from mmveca.errors import UserError, import_optional
from mmveca.weight_files.source import Source, parse_source

# The publishers' repositories of weights that timm also has, each with one of timm's names.
TIMM_NAMES_BY_REPOSITORY = {
    r"facebook/dinov2-.*": "vit_small_patch14_dinov2.lvd142m",
    r"facebook/dinov3-.*": "vit_small_patch16_dinov3.lvd1689m",
    r"google/vit-.*": "vit_base_patch16_224.orig_in21k",
}
FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)


def find_license(name: str) -> str | None:
    """Return the licence of the ViT `name`, such as `"apache-2.0"`, or None if it is unknown.

    This reads timm's registry, and otherwise the model card. It downloads no weights.
    """
    source = parse_source(name)
    return _find_timm_license(source) or _read_card_license(source)


def _find_timm_license(source: Source) -> str | None:
    if not source.is_name or find_spec("timm") is None:
        return None
    timm_name = source.location.removeprefix("timm/")
    for pattern, equivalent_name in TIMM_NAMES_BY_REPOSITORY.items():
        if re.fullmatch(pattern, source.location):
            timm_name = equivalent_name
    try:
        timm = import_optional("timm", "Finding a licence", extra="distill")
        config = timm.models.get_pretrained_cfg(timm_name)
    except (RuntimeError, UserError):  # timm raises RuntimeError for an unknown tag.
        return None
    return getattr(config, "license", None)


def _read_card_license(source: Source) -> str | None:
    if source.is_name and "/" not in source.location:
        return None
    try:
        path = source.find_file("README.md")
        yaml = import_optional("yaml", "Finding a licence", extra="distill")
    except UserError:
        return None
    match = path and FRONT_MATTER.match(path.read_text("utf-8-sig", "replace"))
    try:
        card = match and yaml.safe_load(match[1])
    except yaml.YAMLError:
        return None
    if not isinstance(card, dict):
        return None
    # The Hub's convention for a custom licence is `license: other`, with a `license_name`.
    license_name = card.get("license_name") or card.get("license")
    return license_name if isinstance(license_name, str) else None
