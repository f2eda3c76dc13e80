#!/usr/bin/env python
"""Regenerate configs/metafile.yml, the model index that `mim search` reads."""

from __future__ import annotations

import argparse
from pathlib import Path

import yaml

from mmveca.analysis.cost import count_cost
from mmveca.config.loading import load_config
from mmveca.paths import get_resource_root, list_shipped_configs

COLLECTION = {
    "Name": "VECA",
    "Metadata": {"Architecture": ["Core-Periphery Attention", "2D RoPE", "SwiGLU"]},
    "Paper": {"URL": "https://arxiv.org/abs/2605.12491"},
}


def describe_config(config_path: Path) -> dict[str, object]:
    """Return a config's entry. As in every OpenMMLab metafile, `FLOPs` counts multiply-adds."""
    cost = count_cost(load_config(config_path))
    height, width = cost.size
    return {
        "Name": config_path.stem,
        "In Collection": COLLECTION["Name"],
        "Config": f"configs/{config_path.name}",
        "Metadata": {
            "Parameters": cost.parameters,
            "FLOPs": cost.total,
            "Input Size": f"{height}x{width}",
        },
    }


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    models = [describe_config(path) for path in list_shipped_configs()]
    text = yaml.dump({"Collections": [COLLECTION], "Models": models}, sort_keys=False)
    (get_resource_root() / "configs" / "metafile.yml").write_text(text)


if __name__ == "__main__":
    main()
