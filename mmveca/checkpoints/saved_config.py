"""The `config.json` of `save_pretrained`: a checkpoint's `meta` as JSON, without loss."""

from __future__ import annotations

import math
from typing import Any

from mmveca.errors import WeightsError

CONFIG_NAME = "config.json"
WEIGHTS_NAME = "model.safetensors"
LIBRARY_NAME = "mmveca"
SECTION_KEYS = ("backbone", "model", "inference", "teacher", "dataset_meta")


def is_saved_config(config: dict[str, Any]) -> bool:
    """Return whether `config` is mmveca's, and not that of transformers or timm."""
    return config.get("library_name") == LIBRARY_NAME


def build_saved_config(meta: dict[str, Any]) -> dict[str, Any]:
    """Convert the `meta` of a published checkpoint to the content of `config.json`."""
    config = dict(library_name=LIBRARY_NAME, **meta["mmveca"])
    config["dataset_meta"] = meta.get("dataset_meta")
    return _encode_value(config)


def parse_saved_config(config: dict[str, Any], source: str) -> dict[str, Any]:
    """Invert `build_saved_config`, or raise `WeightsError` if `config` is malformed."""
    try:
        metadata = {key: _decode_value(value) for key, value in config.items()}
        for key in SECTION_KEYS:
            if not isinstance(metadata.get(key), dict | None):
                raise TypeError(f"{key} is not an object")
    except (TypeError, ValueError) as error:
        raise WeightsError(
            f"The {CONFIG_NAME} of {source} is malformed: {error}. Correct it, or save the model "
            "again."
        ) from None
    dataset_meta = metadata.pop("dataset_meta", None)
    return dict(mmveca=metadata, dataset_meta=dataset_meta or {})


def _encode_value(value: Any) -> Any:
    """Tag what JSON lacks: tuples, which the toolboxes require, other keys than text, and NaN."""
    if isinstance(value, dict):
        if all(isinstance(key, str) and not key.startswith("__") for key in value):
            return {key: _encode_value(item) for key, item in value.items()}
        return {"__dict__": [_encode_value(list(pair)) for pair in value.items()]}
    if isinstance(value, tuple):
        return {"__tuple__": _encode_value(list(value))}
    if isinstance(value, list | range):
        return [_encode_value(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"__float__": str(value)}
    if isinstance(value, str | int | float | None):
        return value
    raise WeightsError(
        f"The model's config or metadata holds {value!r}, which {CONFIG_NAME} cannot store. "
        "Replace it with a number, a string, a list or a dict."
    )


def _decode_value(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode_value(item) for item in value]
    if not isinstance(value, dict):
        return value
    for tag, value_type in (("__dict__", dict), ("__tuple__", tuple), ("__float__", float)):
        if tag in value:
            return value_type(_decode_value(value[tag]))
    return {key: _decode_value(item) for key, item in value.items()}
