"""Training on a frozen backbone's cached features.

The backbone runs once for each window of an image. Each training crop then takes its feature maps
from those windows.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.dist import barrier
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.registry import HOOKS
from mmengine.runner import Runner
from mmengine.structures import BaseDataElement
from torch import Tensor
from tqdm import tqdm

from mmveca.config_tree import Options
from mmveca.data.labels.cells import read_pixels_in_cells, touches_cells
from mmveca.data.pixels.bands import BandStats
from mmveca.data.pixels.opening import list_source_files, read_image_size
from mmveca.data.pixels.raster import PixelReader, Window
from mmveca.errors import OptionError
from mmveca.files import compute_fingerprint
from mmveca.fitting.feature_cache import FeatureCache
from mmveca.heartbeat import announce_stage
from mmveca.inference.options import SlidingWindowOptions
from mmveca.inference.tiling import list_windows, predict_windows, preprocess_window
from mmveca.tasks.base import get_task, require_scene_task
from mmveca.wrappers import unwrap_model

# The cache's size on disk. Beyond it, a window's features are computed whenever they are used.
MAX_CACHE_BYTES = 2**33


class CachedImage(NamedTuple):
    """An image's windows, and the cache's subdirectory for their features."""

    directory: Path
    windows: list[Window]

    def get_feature_path(self, window: Window) -> Path:
        return self.directory / f"{window.top}_{window.left}.npy"


def get_native_options(runner: Runner) -> SlidingWindowOptions:
    """Return the options of the config's `native`."""
    cfg = runner.cfg
    return require_scene_task(get_task(cfg)).parse_native_options(cfg, cfg.native)


def list_image_windows(
    path: str,
    options: SlidingWindowOptions,
    stride: Sequence[int],
    split_cells: Options | None = None,
) -> list[Window]:
    """Return the prediction's windows over the resized image at `path` that touch `split_cells`."""
    image_size = options.resizing.compute_size(read_image_size(path, options.pixel_format.pages))
    windows = list_windows(image_size, options.window, stride)
    return [window for window in windows if touches_cells(split_cells, window, image_size)]


class CachedFeatureLoader:
    """Returns the backbone's feature maps for a batch of training crops.

    The windows have the size that prediction uses, because a ViT's features depend on the size of
    its input. The name of an image's subdirectory changes with the image and with the backbone.

    Args:
        model: A `VECASegmentor` or a `DetailMaskRCNN`, with a frozen backbone.
        options: The config's `native`.
        split_cells: The training dataset's `ground` option. Other cells are blanked.
    """

    def __init__(
        self,
        model: BaseModel,
        options: SlidingWindowOptions,
        directory: Path,
        split_cells: Options | None = None,
    ) -> None:
        self.model = model
        self.options = options
        self.cache = FeatureCache(directory)
        self.split_cells = split_cells
        self.feature_stride = model.feature_stride
        self._images: dict[str, CachedImage] = {}

    def __call__(
        self, samples: Sequence[BaseDataElement], padded_size: Sequence[int]
    ) -> tuple[Tensor, ...]:
        """Return one `[B, C, h, w]` feature map for each output layer of the backbone."""
        height, width = self._get_feature_size(padded_size)
        padded_crops = []
        for sample in samples:
            crop = self._load_crop(sample)
            padded_crops.append(F.pad(crop, (0, width - crop.shape[2], 0, height - crop.shape[1])))
        return torch.stack(padded_crops).split(self.model.backbone.embed_dims, dim=1)

    def fill_cache(self, paths: Sequence[str]) -> None:
        """Compute and store the features of every window of these images that lacks them."""
        for path in tqdm(paths, "Caching features", unit="image", leave=False, disable=None):
            for _ in self._load_windows(path, self._get_image(path).windows):
                pass

    def prune_cache(self, paths: Sequence[str]) -> None:
        """Delete all cached features except the current ones of these images."""
        self.cache.prune({self._get_image(path).directory for path in paths})

    def count_windows(self, paths: Sequence[str]) -> int:
        return sum(len(self._get_image(path).windows) for path in paths)

    def _get_image(self, path: str) -> CachedImage:
        if path not in self._images:
            digest = self._backbone_digest.copy()
            digest.update(repr((path, compute_fingerprint(list_source_files(path)))).encode())
            directory = self.cache.directory / digest.hexdigest()[:16]
            windows = list_image_windows(path, self.options, self.options.window)
            self._images[path] = CachedImage(directory, windows)
        return self._images[path]

    @cached_property
    def _backbone_digest(self) -> Any:
        """A SHA-256 object of everything besides the image that determines the features."""
        backbone = self.model.backbone
        backbone_options = (backbone.get_options(), backbone.active_cores, backbone.out_indices)
        settings = (backbone_options, self.feature_stride, self.options, self.split_cells)
        digest = hashlib.sha256(repr(settings).encode())
        for tensor in (*backbone.state_dict().values(), *self.model.data_preprocessor.buffers()):
            digest.update(tensor.float().cpu().numpy().tobytes())
        return digest

    def _get_feature_size(self, pixel_size: Sequence[int]) -> list[int]:
        return [math.ceil(length / self.feature_stride) for length in pixel_size]

    def _load_crop(self, sample: BaseDataElement) -> Tensor:
        """Return the `[C, h, w]` features of a crop, rotated and flipped as its pixels were."""
        rotation_count, flip_step = sample.get("turn", (0, 1))
        height, width = self._get_feature_size(sample.img_shape)
        if rotation_count % 2:
            height, width = width, height
        features = self._resample_features(sample.img_path, sample.crop, height, width)
        features = torch.rot90(features, rotation_count, (1, 2))
        features = features.to(self.model.data_preprocessor.device)
        if flip_step < 0:
            return features.flip(2)
        return features

    def _resample_features(self, path: str, crop: Window, height: int, width: int) -> Tensor:
        """Return `[C, height, width]` features of `crop`, interpolated across its windows."""
        center_ys = crop.top + (torch.arange(height) + 0.5) * crop.height / height
        center_xs = crop.left + (torch.arange(width) + 0.5) * crop.width / width
        windows = [window for window in self._get_image(path).windows if _has_overlap(window, crop)]
        features_by_window = dict(self._load_windows(path, windows))
        weighted_sum = torch.zeros(())
        total_weight = torch.zeros(())
        for window in windows:
            features = features_by_window[window]
            row_count, column_count = features.shape[:2]
            row_weights = self._compute_bilinear_weights(center_ys - window.top, row_count)
            column_weights = self._compute_bilinear_weights(center_xs - window.left, column_count)
            # Index the memory-mapped array, so that only the needed patches are read.
            rows = row_weights.any(0).numpy()
            columns = column_weights.any(0).numpy()
            patches = torch.from_numpy(features[np.ix_(rows, columns)]).float()
            weighted_sum = weighted_sum + torch.einsum(
                "yi,ijc,xj->cyx", row_weights[:, rows], patches, column_weights[:, columns]
            )
            total_weight = total_weight + torch.outer(row_weights.sum(1), column_weights.sum(1))
        return weighted_sum / total_weight

    def _compute_bilinear_weights(self, positions: Tensor, patch_count: int) -> Tensor:
        """Return `[positions, patches]` weights along one axis. `positions` are window pixels."""
        patch_centers = torch.arange(patch_count) + 0.5
        distances = (positions[:, None] / self.feature_stride - patch_centers).abs()
        return (1 - distances).clamp(min=0)

    def _load_windows(
        self, path: str, windows: Iterable[Window]
    ) -> Iterator[tuple[Window, np.ndarray]]:
        """Yield each window with its features, first the cached ones and then the computed ones."""
        image = self._get_image(path)
        missing_windows = []
        for window in windows:
            features = self.cache.read(image.get_feature_path(window))
            if features is None:
                missing_windows.append(window)
            else:
                yield window, features
        if not missing_windows:
            return

        with self.options.open(path) as reader:  # This decodes a JPEG or a PNG whole.
            read_input = partial(self._read_input, reader)
            outputs = predict_windows(missing_windows, read_input, self._run_backbone)
            for window, computed in outputs:
                if self.cache.byte_count + computed.nbytes <= MAX_CACHE_BYTES:
                    self.cache.write(image.get_feature_path(window), computed)
                yield window, computed

    def _read_input(self, reader: PixelReader, window: Window) -> Tensor:
        resized_reader = self.options.resizing.wrap_reader(reader)
        stats = self.options.pixel_format
        assert isinstance(stats, BandStats)
        pixels, _ = read_pixels_in_cells(resized_reader, window, self.split_cells, stats)
        padded_size = self.model.get_padded_size(window.size, self.options)
        return preprocess_window(self.model, pixels, padded_size)

    @torch.no_grad()
    def _run_backbone(self, inputs: list[Tensor]) -> list[np.ndarray]:
        """Return each input's `[H, W, layers * C]` features in fp16."""
        feature_maps = self.model.extract_backbone_features(torch.cat(inputs))
        features = torch.cat(feature_maps, dim=1).permute(0, 2, 3, 1)
        return list(features.half().contiguous().cpu().numpy())


def _has_overlap(first: Window, second: Window) -> bool:
    for first_range, second_range in zip(first.slices, second.slices, strict=True):
        if first_range.stop <= second_range.start or second_range.stop <= first_range.start:
            return False
    return True


@HOOKS.register_module()
class KeepFeatures(Hook):
    """Trains on a frozen backbone's features, which it caches in `WORK_DIR/features`."""

    @announce_stage("Caching the backbone's features")
    def before_train(self, runner: Runner) -> None:
        model = unwrap_model(runner.model)
        is_frozen = not any(parameter.requires_grad for parameter in model.backbone.parameters())
        if not (is_frozen and hasattr(model, "load_cached_features") and runner.cfg.get("native")):
            raise OptionError(
                "KeepFeatures needs a frozen backbone, and a model that predicts at native "
                "resolution. In a plan, set keep_features = False."
            )
        dataset = runner.train_dataloader.dataset
        directory = Path(runner.work_dir, "features")
        loader = CachedFeatureLoader(
            model, get_native_options(runner), directory, dataset.split_cells
        )
        model.load_cached_features = loader
        if runner.rank == 0:
            loader.prune_cache(dataset.paths)
        barrier()
        crop_count = (runner.max_iters - runner.iter) * runner.cfg.train_dataloader.batch_size
        if crop_count < loader.count_windows(dataset.paths):
            return  # Many windows will never be used, so compute each on demand.
        loader.fill_cache(dataset.paths[runner.rank :: runner.world_size])
        barrier()

    def after_train(self, runner: Runner) -> None:
        unwrap_model(runner.model).load_cached_features = None
