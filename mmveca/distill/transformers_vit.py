"""A pretrained ViT in transformers' format. mmveca reads its files, and transformers runs it."""

from __future__ import annotations

import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from packaging.version import Version
from torch import Tensor

from mmveca.config_tree import Options
from mmveca.console import get_logger
from mmveca.distill.frozen_vit import (
    Normalization,
    PretrainedViT,
    explain_load_errors,
    import_vit_library,
    parse_normalization,
)
from mmveca.distill.vit_weights import ViTWeights, identify_activation, make_unsupported_error
from mmveca.errors import OptionError, WeightsError, format_truncated_list
from mmveca.nn.rope import PERIOD_BASE
from mmveca.weight_files.source import Source, read_json_file
from mmveca.weight_files.tensor_file import flatten_tensors, read_tensor_file

# The supported model types, each with the processor for a preprocessor_config.json that names none.
IMAGE_PROCESSORS = {
    "dinov3_vit": "DINOv3ViTImageProcessorFast",
    "dinov2": "BitImageProcessor",
    "dinov2_with_registers": "BitImageProcessor",
    "vit": "ViTImageProcessor",
}
WEIGHT_FILES = (  # in order of preference
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# These keys of config.json would lower the precision, or could name a kernel to download and run.
IGNORED_CONFIG_KEY = re.compile(r"(torch_)?dtype|_?attn_implementation.*")
# The features do not depend on the tensors of a task's head or of masked pretraining.
HEAD_KEY = re.compile(r"(\w+\.)?(pooler\..*|embeddings\.mask_token)|(classifier|decoder)\..*")
MERGE_ADVICE = "merge it with peft's merge_and_unload(), and save_pretrained() to a new directory."


class TransformersViT(PretrainedViT):
    """A frozen ViT from a repository on the Hub, or from a directory that `save_pretrained` wrote.

    Args:
        stored_config: The content of its config.json.
    """

    def __init__(
        self, name: str, source: Source, input_normalization: Normalization, stored_config: Options
    ) -> None:
        super().__init__(name, source, input_normalization)
        self.stored_config = stored_config

    @cached_property
    def config(self) -> Any:
        model_type = self.stored_config.get("model_type")
        if model_type not in IMAGE_PROCESSORS:
            problem = f"is a {model_type} model"
            if model_type is None:
                problem = "has no model_type in its config.json"
            raise OptionError(
                f"{self.name} {problem}. Choose a DINOv2, a DINOv3 or a plain ViT, from "
                "transformers or from timm."
            )
        values = {
            key: value
            for key, value in self.stored_config.items()
            if not IGNORED_CONFIG_KEY.fullmatch(key)
        }
        transformers = import_vit_library("transformers")
        with explain_load_errors(self.name):
            config = transformers.AutoConfig.for_model(**values)
            rows, columns = _compute_position_grid(config)
        # transformers interpolates a position embedding as if it were square.
        if rows != columns and config.model_type != "dinov3_vit":
            raise make_unsupported_error(
                self.name, f"its position embedding is {rows} x {columns}, not square"
            )
        return config

    @property
    def width(self) -> int:
        return self.config.hidden_size

    def extract_weights(self) -> ViTWeights:
        config = self.config
        state_dict = self.model.state_dict()
        weights = ViTWeights.from_state_dict(state_dict, config.num_attention_heads, self.name)
        weights.has_rope = config.model_type == "dinov3_vit"
        if weights.has_rope and config.rope_theta != PERIOD_BASE:
            raise make_unsupported_error(
                self.name, f"its rope_theta is {config.rope_theta}, not {PERIOD_BASE}"
            )
        weights.norm_eps = config.layer_norm_eps
        weights.position_antialias = config.model_type == "dinov2_with_registers"
        weights.position_grid = _compute_position_grid(config)

        activation_name = config.hidden_act
        if getattr(config, "use_swiglu_ffn", False):  # DINOv2's SwiGLU ignores hidden_act.
            activation_name = "silu"
        activation = import_vit_library("transformers.activations").ACT2FN[activation_name]
        weights.activation = identify_activation(weights, activation, activation_name, self.name)
        return weights

    def _load_model(self) -> Any:
        options = dict(config=self.config, output_loading_info=True)
        if self.config.model_type == "vit":  # A classifier's checkpoint has no pooler.
            options["add_pooling_layer"] = False
        transformers = import_vit_library("transformers")
        if Version(transformers.__version__) >= Version("4.56"):
            options["use_kernels"] = False  # The default downloads compiled kernels from the Hub.
        self._check_no_adapter()
        state_dict = self._read_state_dict()
        with explain_load_errors(self.name):
            model_class = transformers.MODEL_MAPPING[type(self.config)]
            model, loading_info = model_class.from_pretrained(
                None, state_dict=state_dict, **options
            )
        self._check_loaded_keys(loading_info)
        return model

    def _find_training_normalization(self) -> Normalization | None:
        settings = self._read_processor_settings()
        if settings is None:
            get_logger().warning(
                f"{self.name} has no preprocessor_config.json, so it is assumed to use the same "
                "image normalization as the backbone."
            )
            return None
        processor = self._build_image_processor(settings)
        mean, std = parse_normalization(0, 1, self.name)
        if processor.do_normalize:
            mean, std = parse_normalization(processor.image_mean, processor.image_std, self.name)
        max_value = 255 * processor.rescale_factor if processor.do_rescale else 255
        return np.divide(mean, max_value).tolist(), np.divide(std, max_value).tolist()

    def _compute_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        options = {}
        if self.config.model_type == "vit":  # The other types always interpolate.
            options["interpolate_pos_encoding"] = True
        tokens = self.model(images, **options).last_hidden_state
        return tokens[:, 0], tokens

    def _check_no_adapter(self) -> None:
        with suppress(WeightsError):  # Offline, the cache may not record that the file is absent.
            if self.source.find_file("adapter_config.json"):
                raise OptionError(f"The ViT {self.name} has an unmerged adapter: {MERGE_ADVICE}")

    def _read_state_dict(self) -> dict[str, Tensor]:
        """Read all the shards in fp32, with the restricted unpickler.

        Given a path, transformers would unpickle a .bin file itself. Given a repository without
        safetensors, it would also call a conversion service.
        """
        paths = [self._get_required_file(*WEIGHT_FILES)]
        if paths[0].suffix == ".json":
            paths = [self._get_required_file(name) for name in _read_shard_names(paths[0])]
        state_dict = {}
        for path in paths:
            for key, tensor in flatten_tensors(read_tensor_file(path)).items():
                state_dict[key] = tensor.float()
        return state_dict

    def _get_required_file(self, *file_names: str) -> Path:
        """Return the path of the first of `file_names` that exists, or raise `OptionError`."""
        with explain_load_errors(self.name):
            path = self.source.find_file(*file_names)
        if path is None:
            raise OptionError(
                f"The ViT {self.name} has no {' or '.join(file_names)}. Download it again, or "
                "write it with save_pretrained()."
            )
        return path

    def _check_loaded_keys(self, loading_info: Options) -> None:
        """Reject tensors that transformers dropped, and those that it initialized at random."""
        unexpected_keys = sorted(
            key for key in loading_info["unexpected_keys"] if not HEAD_KEY.fullmatch(key)
        )
        if unexpected_keys:
            raise OptionError(
                f"The ViT {self.name} has tensors that a {self.config.model_type} model would "
                f"drop: {format_truncated_list(unexpected_keys, 4)}. If they are an adapter's, "
                f"{MERGE_ADVICE} Otherwise correct its config.json, or save it without them."
            )
        missing_keys = sorted(loading_info["missing_keys"])
        if missing_keys:
            raise OptionError(f"The ViT {self.name} is missing {missing_keys}. Download it again.")

    def _read_processor_settings(self) -> Options | None:
        """Return the image processor's settings, or None if the ViT has no file with them."""
        with explain_load_errors(self.name):
            path = self.source.find_file("preprocessor_config.json", "processor_config.json")
        if path is None:
            return None
        settings = read_json_file(path)
        return settings.get("image_processor", settings)

    def _build_image_processor(self, settings: Options) -> Any:
        """Build transformers' processor, whose class has the defaults of what `settings` omit."""
        transformers = import_vit_library("transformers")
        legacy_name = settings.get("feature_extractor_type") or ""
        class_name = settings.get("image_processor_type") or legacy_name
        class_name = class_name.replace("FeatureExtractor", "ImageProcessor")
        class_name = class_name or IMAGE_PROCESSORS[self.config.model_type]
        try:
            return getattr(transformers, class_name).from_dict(settings)
        except (AttributeError, TypeError, ValueError) as error:
            raise OptionError(
                f"The preprocessor_config.json of {self.name} is not a valid {class_name}: "
                f"{error}. Correct its image_processor_type and its values."
            ) from None


def _read_shard_names(index_path: Path) -> list[str]:
    """Return the file names in a shard index, which must all be in the index's own directory."""
    weight_map = read_json_file(index_path).get("weight_map")
    if not isinstance(weight_map, dict):
        raise WeightsError(f"{index_path} has no weight_map. Download it again.")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise WeightsError(
                f"The weight_map of {index_path} has {name!r}, which is not a file name. Put every "
                "shard in the directory of the index, and list it without a directory."
            )
    return sorted(set(weight_map.values()))


def _compute_position_grid(config: Any) -> tuple[int, int]:
    """Return the rows and columns of patches in the image size of a transformers config."""
    rows, columns = np.broadcast_to(np.floor_divide(config.image_size, config.patch_size), 2)
    return int(rows), int(columns)
