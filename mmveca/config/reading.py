"""Resolving a config's reading options: from a checkpoint, from the data, and into the datasets."""

from __future__ import annotations

import copy
from dataclasses import asdict

from mmengine.config import Config, ConfigDict
from mmengine.registry import DATASETS, DefaultScope

from mmveca.checkpoints.reading import Checkpoint
from mmveca.config.overrides import (
    ANY_KEY,
    get_override_paths,
    preserve_overrides,
    set_derived_value,
)
from mmveca.config_tree import (
    SPLITS,
    get_backbone_config,
    get_backbone_key_path,
    get_type_name,
    list_datasets,
    to_comparable,
)
from mmveca.console import warn_once
from mmveca.data.pixels.reading_options import IMAGE_KEYS, ReadingOptions
from mmveca.data.pixels.rgb import IMAGENET_MEAN, IMAGENET_STD, parse_bands, parse_pages
from mmveca.data.sets.raster_images import measure_bands
from mmveca.errors import OptionError
from mmveca.heartbeat import announce_stage

MMVECA_DATASET_PREFIXES = ("Checked", "Raster", "Unlabelled")
RASTER_DATASET_TYPES = ("RasterSegDataset", "RasterCocoDataset")


def fill_reading_options(
    cfg: Config, checkpoint: Checkpoint | None = None, has_data: bool = True
) -> None:
    """Complete the top-level reading options, and pass them to the datasets and the model."""
    if checkpoint:
        inherit_from_checkpoint(cfg, checkpoint)
    if has_data:
        _measure_band_stats(cfg)
    elif not checkpoint:
        _set_neutral_band_stats(cfg)
    if cfg.get("image_range") is not None and cfg.get("apply_scales") is None:
        # A checkpoint without this key is taken for one of release 0.2, which ignored scales.
        cfg.apply_scales = True
    if cfg.get("band_stats") and cfg.get("image_pages") not in (None, cfg.band_stats.get("pages")):
        cfg.band_stats.pages = parse_pages(cfg.image_pages)
    _copy_options_to_datasets(cfg)
    _apply_band_stats_to_model(cfg)


def inherit_from_checkpoint(cfg: Config, checkpoint: Checkpoint) -> None:
    """Set each image option that `cfg` leaves unset to its value in `checkpoint`."""
    stored = ReadingOptions.from_checkpoint(checkpoint)
    overridden_keys = {key_path[0] for key_path in get_override_paths(cfg)}
    if cfg.get("band_stats") and stored.band_stats and "band_stats" not in overridden_keys:
        if to_comparable(cfg.band_stats["mean"]) != to_comparable(stored.band_stats["mean"]):
            warn_once("The config's band_stats are not the checkpoint's, which are used instead.")
        clear_band_stats(cfg)
    has_new_bands = cfg.get("image_bands") not in (None, stored.image_bands)
    for key, value in stored.to_dict(IMAGE_KEYS).items():
        if cfg.get(key) is None:
            cfg[key] = value

    stats = cfg.get("band_stats")
    bands = parse_bands(cfg.get("image_bands"))
    if not (stats and bands):
        return
    if has_new_bands or "image_bands" in overridden_keys or list(bands) != list(stats["bands"]):
        # The files have another band layout, so the training files' count and names do not apply.
        if len(bands) != len(stats["bands"]):
            raise OptionError(
                f"The model takes {len(stats['bands'])} bands, and image_bands names {len(bands)}. "
                f"Name those that match the training files' {list(stats['bands'])}, in that order."
            )
        cfg.band_stats = {**stats, "bands": list(bands), "count": 0, "descriptions": None}


def clear_band_stats(cfg: Config) -> None:
    """Unset `band_stats` and the values derived from it, so that a dump can take other bands."""
    if cfg.get("band_stats"):
        cfg.band_stats = None
        get_backbone_config(cfg).update(in_channels=None, rgb_channels=None)
        cfg.model.data_preprocessor.update(mean=None, std=None)


def _measure_band_stats(cfg: Config) -> None:
    """Measure a raster config's `band_stats` on its training set, unless they are set."""
    stats = cfg.get("band_stats")
    bands = parse_bands(cfg.get("image_bands"))
    if not _list_raster_datasets(cfg):
        return
    if stats:
        if bands and list(bands) != list(stats["bands"]):
            raise OptionError(
                f"band_stats.bands is set to {stats['bands']}, and image_bands to {list(bands)}. "
                "Leave one of the two out, or make them agree."
            )
        return
    _copy_options_to_datasets(cfg)
    with DefaultScope.overwrite_default_scope(cfg.get("default_scope")):
        datasets = [
            DATASETS.build({**dataset, "pipeline": []})  # Its crop sizes may still be None.
            for dataset in _list_raster_datasets(cfg)
        ]
    paths = [path for dataset in datasets for path in dataset.paths]
    with announce_stage("Measuring the bands' statistics"):
        cfg.band_stats = asdict(measure_bands(paths, ReadingOptions.from_config(cfg)))


def _set_neutral_band_stats(cfg: Config) -> None:
    """Give means of 0 and deviations of 1 to a raster model that has no data and no checkpoint."""
    bands = parse_bands(cfg.get("image_bands"))
    if bands and _list_raster_datasets(cfg) and not cfg.get("band_stats"):
        cfg.band_stats = dict(
            bands=list(bands),
            count=0,
            dtype="float32",
            rgb=[],
            mean=[0.0] * len(bands),
            std=[1.0] * len(bands),
        )


def _copy_options_to_datasets(cfg: Config) -> None:
    """Copy the reading options into each dataset's `metainfo`, which checkpoints store."""
    options = ReadingOptions.from_config(cfg).to_dict()
    if "image_range" in options and _list_raster_datasets(cfg):
        raise OptionError("This config measures each band's range itself. Leave image_range out.")
    for split in SPLITS:
        for dataset in list_datasets(cfg, split):
            # The config stored in a checkpoint has a pipeline, but no dataset type.
            type_name = get_type_name(dataset)
            if options and type_name and not type_name.startswith(MMVECA_DATASET_PREFIXES):
                warn_once(
                    f"Unless {type_name} derives from one of mmveca's datasets, it ignores "
                    f"{', '.join(options)}."
                )
            metainfo = dict(dataset.get("metainfo") or {})
            if options or "reading" in metainfo:
                with preserve_overrides(cfg, " or ".join(options), ANY_KEY):
                    dataset["metainfo"] = {**metainfo, "reading": copy.deepcopy(options)}


def _apply_band_stats_to_model(cfg: Config) -> None:
    """Derive the backbone's input channels and the preprocessor's normalization."""
    stats = cfg.get("band_stats")
    if not stats:
        return
    backbone = get_backbone_key_path(cfg)
    preprocessor = ("model", "data_preprocessor")
    imagenet_mean = [round(255 * value, 3) for value in IMAGENET_MEAN]
    imagenet_std = [round(255 * value, 3) for value in IMAGENET_STD]
    set_derived_value(cfg, (*backbone, "in_channels"), len(stats["bands"]), "band_stats", [3])
    set_derived_value(cfg, (*backbone, "rgb_channels"), list(stats["rgb"]), "band_stats")
    set_derived_value(cfg, (*preprocessor, "mean"), stats["mean"], "band_stats", [imagenet_mean])
    set_derived_value(cfg, (*preprocessor, "std"), stats["std"], "band_stats", [imagenet_std])
    set_derived_value(cfg, (*preprocessor, "bgr_to_rgb"), False, "band_stats", [True])


def _list_raster_datasets(cfg: Config) -> list[ConfigDict]:
    datasets = list_datasets(cfg, "train")
    return [dataset for dataset in datasets if get_type_name(dataset) in RASTER_DATASET_TYPES]
