"""Training a classifier's head on pooled features, which a frozen backbone computes only once."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from mmengine.dataset import BaseDataset, default_collate
from mmengine.dist import barrier
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.registry import HOOKS
from mmengine.runner import Runner
from mmpretrain.structures import DataSample
from torch import Tensor
from tqdm import tqdm

from mmveca.config_tree import Sample, uses_bf16
from mmveca.data.pixels.opening import list_source_files
from mmveca.errors import OptionError
from mmveca.files import compute_fingerprint
from mmveca.fitting.feature_cache import FeatureCache
from mmveca.heartbeat import announce_stage
from mmveca.wrappers import unwrap_model

BATCH_SIZE = 16  # the images in one pass of the backbone, and in one file of the cache


@torch.no_grad()
def compute_features(runner: Runner, indices: Sequence[int]) -> np.ndarray:
    """Return the backbone's `[images, D]` features of the training images at `indices`."""
    model = unwrap_model(runner.model)
    dataset = runner.train_dataloader.dataset
    batch = default_collate([dataset[index] for index in indices])
    images = model.data_preprocessor(batch, False)["inputs"]
    with torch.autocast(images.device.type, torch.bfloat16, uses_bf16(runner.cfg)):
        return model.extract_feat(images)[-1].float().cpu().numpy()


@contextmanager
def substitute_features(model: BaseModel, dataset: BaseDataset, features: Tensor) -> Iterator[None]:
    """Within the block, train `model` on `features[i]` without reading image `i` of `dataset`."""
    features = features.to(model.data_preprocessor.device)

    def compute_loss(_images: Tensor, samples: list[DataSample]) -> dict[str, Tensor]:
        indices = [sample.sample_idx for sample in samples]
        return model.head.loss((features[indices],), samples)

    with patch.object(model, "loss", compute_loss), patch.object(dataset, "pipeline", _pack_label):
        yield


def _pack_label(sample: Sample) -> Sample:
    """Return a sample's label and index, with one pixel in place of its image."""
    data_sample = DataSample(metainfo=dict(sample_idx=sample["sample_idx"]))
    data_sample.set_gt_label(sample["gt_label"])
    return dict(inputs=torch.zeros(3, 1, 1), data_samples=data_sample)


@HOOKS.register_module()
class KeepPooledFeatures(Hook):
    """Trains a classifier on a frozen backbone's features, which it caches in `WORK_DIR/features`.

    The training pipeline runs once for each image, so it must not be random.
    """

    def __init__(self) -> None:
        self._exit_stack = ExitStack()

    @announce_stage("Caching the backbone's features")
    def before_train(self, runner: Runner) -> None:
        model = unwrap_model(runner.model)
        if any(parameter.requires_grad for parameter in model.backbone.parameters()):
            raise OptionError(
                "KeepPooledFeatures needs a frozen backbone. In a plan, set keep_features = False."
            )
        cache = FeatureCache(Path(runner.work_dir, "features"))
        batches = _list_batches(runner, cache.directory)
        if runner.rank == 0:
            cache.prune({path.parent for path, _ in batches})
        barrier()
        own_batches = batches[runner.rank :: runner.world_size]
        for path, indices in tqdm(own_batches, "Caching features", leave=False, disable=None):
            if cache.read(path) is None:
                cache.write(path, compute_features(runner, indices))
        barrier()

        arrays = []
        for path, indices in batches:
            array = cache.read(path)
            if array is None:  # Another rank wrote it to a directory that is not shared.
                array = compute_features(runner, indices)
            arrays.append(np.array(array))  # A memory map would keep its file open.
        features = torch.from_numpy(np.concatenate(arrays))
        dataset = runner.train_dataloader.dataset
        self._exit_stack.enter_context(substitute_features(model, dataset, features))

    def after_train(self, runner: Runner) -> None:
        self._exit_stack.close()


def _list_batches(runner: Runner, directory: Path) -> list[tuple[Path, range]]:
    """Return each batch's file in the cache, and the indices of its training images.

    A file's name changes with its images, with how they are read, and with the backbone.
    """
    model = unwrap_model(runner.model)
    backbone = model.backbone
    dataset = runner.train_dataloader.dataset
    backbone_options = (backbone.get_options(), backbone.active_cores, backbone.out_indices)
    pipeline = runner.cfg.train_dataloader.dataset.pipeline
    reading = (dataset.reading, pipeline, uses_bf16(runner.cfg))
    model_digest = hashlib.sha256(ascii((backbone_options, backbone.out_type, reading)).encode())
    for tensor in (*backbone.state_dict().values(), *model.data_preprocessor.buffers()):
        model_digest.update(tensor.float().cpu().numpy().tobytes())

    batches = []
    for start in range(0, len(dataset), BATCH_SIZE):
        indices = range(start, min(start + BATCH_SIZE, len(dataset)))
        digest = model_digest.copy()
        for index in indices:
            path = dataset.get_data_info(index)["img_path"]
            digest.update(ascii((path, compute_fingerprint(list_source_files(path)))).encode())
        batches.append((directory / digest.hexdigest()[:16] / f"0_{len(indices)}.npy", indices))
    return batches
