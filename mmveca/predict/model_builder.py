"""Building and loading a config's model without a runner."""

from __future__ import annotations

import copy

from mmengine.config import Config
from mmengine.model import BaseModel, revert_sync_batchnorm
from mmengine.registry import MODELS, DefaultScope

from mmveca.checkpoints.loading import build_state_dict
from mmveca.checkpoints.reading import Checkpoint, get_mmveca_metadata, get_trained_classes
from mmveca.checkpoints.saving import Backbone
from mmveca.config.derived import list_class_count_paths
from mmveca.config.flags import Flags, disable_pretrained_and_ema
from mmveca.config.loading import read_config
from mmveca.config.resolver import resolve
from mmveca.config.stored import build_stored_config
from mmveca.config_tree import Options, get_backbone_config, get_nested_value
from mmveca.engine.preflight import check_same_classes
from mmveca.errors import OptionError
from mmveca.paths import StrPath
from mmveca.tasks import get_task
from mmveca.wrappers import get_backbone, keep_frozen_weights

MIN_CLASS_COUNT = 2


def build_model(cfg: Config) -> BaseModel:
    """Build the model in eval mode with random weights, without reading any file."""
    cfg = copy.deepcopy(cfg)
    disable_pretrained_and_ema(cfg)  # an adapter would load its backbone when it is built
    cfg.load_from = cfg.val_evaluator = cfg.test_evaluator = None
    cfg = resolve(cfg, Flags(has_data=False))
    for key_path in list_class_count_paths(cfg):
        if get_nested_value(cfg, key_path) is None:  # the config takes its classes from a dataset
            get_nested_value(cfg, key_path[:-1])[key_path[-1]] = MIN_CLASS_COUNT
    model = cfg.model
    if "data_preprocessor" in cfg:
        model.setdefault("data_preprocessor", cfg.data_preprocessor)
    with DefaultScope.overwrite_default_scope(cfg.get("default_scope")):
        model = keep_frozen_weights(revert_sync_batchnorm(MODELS.build(model)))
    get_task(cfg).prepare(model, cfg)
    return model.eval()


def load_model(
    config: StrPath | Config | None,
    checkpoint: StrPath,
    options: Options | None = None,
    checkpoint_content: Checkpoint | None = None,
) -> tuple[BaseModel, Config, list[str]]:
    """Load a trained model onto the CPU.

    Args:
        config: None selects the config that the checkpoint stores.
        options: Overrides of the config.
        checkpoint_content: The content of `checkpoint`, if the caller has already read it.

    Returns:
        The model, its resolved config, and the names of the classes that it was trained on.
    """
    flags = Flags(checkpoint=checkpoint, has_data=False)
    if checkpoint_content is not None:
        flags.checkpoint_content = checkpoint_content
    if config is None:
        if str(checkpoint).endswith(".py"):
            raise OptionError(
                f"{checkpoint} is a config. Pass the checkpoint after it, or instead of it."
            )
        config = build_stored_config(flags.checkpoint_content or {}, checkpoint)
    cfg = read_config(config, options)
    cfg.val_evaluator = cfg.test_evaluator = None  # nothing is evaluated here
    content = flags.checkpoint_content or {}
    cfg = resolve(cfg, flags)
    check_same_classes(content, str(checkpoint), cfg.get("class_names"))
    model = build_model(cfg)
    model.dataset_meta = dict(content.get("meta", {}).get("dataset_meta") or {})
    backbone = get_backbone(model)
    if isinstance(backbone, Backbone):
        backbone.reading = model.dataset_meta.get("reading")
        if not _has_validated_options(backbone, get_mmveca_metadata(content)):
            model.dataset_meta.pop("scores", None)
    model.load_state_dict(build_state_dict(model, content, str(checkpoint)))
    return model, cfg, get_trained_classes(content) or list(cfg.get("class_names") or ())


def _has_validated_options(backbone: Backbone, metadata: Options) -> bool:
    """Return whether `backbone` has the core count and the window in a checkpoint's `metadata`."""
    core_count = get_backbone_config(metadata).get("active_cores")
    if core_count is None:
        core_count = backbone.budget.default_count
    window = get_nested_value(metadata, ("backbone", "window"))
    return backbone.active_cores == core_count and backbone.window == window
