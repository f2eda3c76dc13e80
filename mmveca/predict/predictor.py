"""The Python interface for inference on images, for any task."""

from __future__ import annotations

import os
import zlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from threading import RLock
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dataset import Compose, pseudo_collate
from mmengine.model import BaseModel
from mmengine.registry import DefaultScope
from mmengine.runner import Runner
from mmengine.structures import BaseDataElement
from numpy.typing import NDArray
from PIL import Image

from mmveca.checkpoints.layouts import get_state_dict
from mmveca.checkpoints.reading import Checkpoint
from mmveca.checkpoints.saving import check_tensor_shapes, get_tensor_shapes, write_saved_model
from mmveca.checkpoints.sources import resolve_directory
from mmveca.checkpoints.writing import convert_to_builtin_types
from mmveca.config.stored import build_stored_config, describe_model
from mmveca.config_tree import (
    Options,
    get_backbone_config,
    iter_nested_dicts,
    list_datasets,
    list_non_loading_transforms,
)
from mmveca.console import get_logger
from mmveca.data.pixels.opening import ImageSource, list_source_files
from mmveca.data.pixels.reading_options import ReadingOptions
from mmveca.data.pixels.rgb import RGBImage, load_rgb_image
from mmveca.devices import allow_tf32, check_bf16, choose_device
from mmveca.errors import DataError, OptionError, WeightsError
from mmveca.files import check_output_path, protect_inputs
from mmveca.inference.label_map import collect_probabilities
from mmveca.inference.options import SlidingWindowOptions
from mmveca.inference.postprocessing import make_probability_writer, override_threshold
from mmveca.inference.preview import PreviewReader
from mmveca.inference.tiling import preprocess_window
from mmveca.nn import VECANetwork
from mmveca.nn.graphs import InferenceGraphs
from mmveca.nn.runtime import is_experimental_enabled
from mmveca.paths import StrPath
from mmveca.predict.model_builder import load_model
from mmveca.predict.prefetching import PreparedImage, prefetch_groups
from mmveca.tasks import Prediction, Task, get_task
from mmveca.tasks.base import NativeResult, SceneTask, require_scene_task
from mmveca.wrappers import get_backbone, unwrap_model

DEFAULT_MIN_SCORE = 0.3
MAX_LOGGED_SIZES = 3  # results.json has the size of every image
MAX_ASPECT_RATIO = 1000  # beyond this, resizing leaves no row, or allocates gigabytes
# A call sets options on its model, so it needs a lock. Keeping the locks outside the predictor
# lets it be pickled.
_MODEL_LOCKS: WeakKeyDictionary[BaseModel, RLock] = WeakKeyDictionary()


class Predictor:
    """A trained model together with its preprocessing and postprocessing.

        predictor = Predictor("iter_160000.pth")
        predictor("image.jpg", cores=16).overlay().save("overlay.png")

    Args:
        config: A path, a shipped config's name, or a loaded config. It may be omitted, because a
            checkpoint describes its model.
        checkpoint: A checkpoint file, a work directory, or the directory or Hub name of a model
            that `save_pretrained` wrote.
        device: The default is a GPU if there is one.
        min_score: Objects below this score are dropped. The default is the checkpoint's
            `score_threshold`, which had the best F1 in validation, or else `DEFAULT_MIN_SCORE`.
        options: Overrides of the config, as with `--cfg-options`.
        amp: Run the model in bf16 mixed precision.
        checkpoint_content: The content of `checkpoint`, if the caller has already read it.
    """

    def __init__(
        self,
        config: StrPath | Config | None = None,
        checkpoint: StrPath | None = None,
        *,
        device: str | None = None,
        min_score: float | None = None,
        options: Options | None = None,
        amp: bool = False,
        checkpoint_content: Checkpoint | None = None,
    ) -> None:
        if min_score is not None and not 0 <= min_score <= 1:
            raise OptionError(f"min_score (--min-score) must be from 0 to 1, not {min_score}.")
        target_device = choose_device(device)
        if amp:
            check_bf16(target_device)
        if checkpoint is None:  # the only positional argument is the checkpoint
            if config is None or isinstance(config, Config):
                raise OptionError("Predictor needs a checkpoint. Pass its path.")
            checkpoint = config
            config = None
        checkpoint = resolve_directory(checkpoint)
        model, cfg, classes = load_model(config, checkpoint, options, checkpoint_content)
        model.window_graphs = InferenceGraphs() if is_experimental_enabled() else None
        self._set_model(model.to(target_device), cfg, classes, model.dataset_meta.get("palette"))
        self.amp = amp
        if min_score is not None:
            self.min_score = min_score
        self._model_files = [os.path.abspath(path) for path in (checkpoint, cfg.filename) if path]

    @classmethod
    def from_runner(cls, runner: Runner) -> Predictor:
        """Wrap a runner's model, with the classes of its test set."""
        metainfo = runner.test_dataloader.dataset.metainfo
        classes = list(metainfo.get("classes") or ())
        model = unwrap_model(runner.model)
        predictor = cls.__new__(cls)
        predictor._set_model(model, runner.cfg, classes, metainfo.get("palette"))
        predictor.amp = False
        predictor._model_files = []
        return predictor

    def _set_model(
        self, model: BaseModel, cfg: Config, classes: list[str], palette: object
    ) -> None:
        self.model = model
        self.cfg = cfg
        self.task = get_task(cfg)
        if type(self.task).unpack is Task.unpack:
            raise OptionError(self.task.no_prediction_message)
        dataset_meta = getattr(model, "dataset_meta", {})
        self.stored_min_score = dataset_meta.get("min_score", dataset_meta.get("score_threshold"))
        self.min_score = self._get_default_min_score()
        self.scores = dict(dataset_meta.get("scores") or {})
        self._tensor_shapes = get_tensor_shapes(model)
        class_count = max(part.get("num_classes", 0) for part in iter_nested_dicts(cfg.model))
        self.classes = classes + [f"class {index}" for index in range(len(classes), class_count)]
        self.palette = np.array(palette, np.uint8) if isinstance(palette, list | tuple) else None
        # Keyed by whether the model saw the image at less than half of its size.
        self._logged_sizes: dict[bool, set[tuple[int, int]]] = {False: set(), True: set()}

    @property
    def scores(self) -> dict[str, float]:
        """The validation scores of the model as it was when they were loaded or assigned."""
        return self._scores

    @scores.setter
    def scores(self, scores: dict[str, float]) -> None:
        self._scores = scores
        self._scored_checksum = _compute_checksum(self.model)

    def save_pretrained(self, directory: StrPath) -> Path:
        """Write the weights, a config and a model card to `directory`, and return its path.

        The saved model has this predictor's config overrides, core count and `min_score`. It has
        `scores` unless the weights, the core count or the window have changed since those were set.
        """
        with self._acquire_model(None):
            check_tensor_shapes(self.model, self._tensor_shapes)
            metadata = describe_model(self.cfg, get_backbone(self.model))
            get_backbone_config(metadata).update(_get_adjustable_options(self.model))
            meta = dict(mmveca=metadata, dataset_meta=self._build_dataset_meta())
            checkpoint = dict(meta=meta, state_dict=self.model.state_dict())
            path = write_saved_model(checkpoint, directory, self.task.name)
        try:
            build_stored_config(convert_to_builtin_types(dict(meta=meta)), path)
        except WeightsError as error:
            get_logger().warning(f"The saved model does not load without a config: {error}")
        return path

    def _build_dataset_meta(self) -> Options:
        """Return the checkpoint's `dataset_meta`, updated with this predictor's settings."""
        dataset_meta = dict(getattr(self.model, "dataset_meta", {}), scores=self.scores)
        if self.scores and _compute_checksum(self.model) != self._scored_checksum:
            get_logger().warning(
                "The scores are not saved, because the weights, the core count or the window have "
                "changed since. To save others, assign them to predictor.scores."
            )
            del dataset_meta["scores"]
        reading_options = ReadingOptions.from_config(self.cfg).to_dict()
        dataset_meta["reading"] = {**(dataset_meta.get("reading") or {}), **reading_options}
        if self.task.has_classes:
            dataset_meta["classes"] = self.classes
        if self.palette is not None:
            dataset_meta["palette"] = self.palette
        if self.min_score != self._get_default_min_score():
            dataset_meta["min_score"] = self.min_score
        return dataset_meta

    def _get_default_min_score(self) -> float:
        if self.stored_min_score is None:
            return DEFAULT_MIN_SCORE
        return float(self.stored_min_score)

    def __call__(self, image: ImageSource | Sequence[ImageSource], **options: Any) -> Any:
        """Call `predict`. For a list of images, return the list of their predictions."""
        if not isinstance(image, list | tuple):
            return self.predict(cast(ImageSource, image), **options)
        if _list_output_paths(options.get("mask_path"), options.get("probabilities")):
            raise OptionError(
                "The path in mask_path or probabilities cannot hold the results of several "
                "images. Call the predictor once for each image."
            )
        return [self.predict(item, **options) for item in self.prefetch(image, **options)]

    def predict(
        self,
        image: ImageSource | PreparedImage,
        *,
        cores: int | None = None,
        native: bool | None = None,
        context: str | None = None,
        window: int | None = None,
        mask_path: StrPath | None = None,
        progress: bool = False,
        overlap: float | None = None,
        probabilities: bool | StrPath = False,
        threshold: float | None = None,
        tta: bool | None = None,
    ) -> Prediction:
        """Predict a file, a PIL image or an `[H, W, 3]` RGB array. Concurrent calls are serialized.

        Args:
            image: At native resolution, an array may also be `[H, W]` or `[H, W, bands]`, with the
                bands and the dtype of the training images.
            cores: The core count for this call only.
            native: Predict at the image's own resolution. The default is the config's.
            context: `windows` or `whole`. It implies `native`.
            window: A window's side in pixels, by default the training size. It implies `native`.
            mask_path: Stream the labels to this GeoTIFF, and keep none in memory. It implies
                `native`.
            progress: Show a progress bar at native resolution.
            overlap: The overlap of the windows, as a fraction of their side. It implies `native`.
            probabilities: True fills in `Prediction.probabilities`. A path saves them to a `.npy`
                file, or streams them to a GeoTIFF.
            threshold: The probability above which a pixel gets the second of two classes.
            tta: Average the logits with those of the horizontally flipped image.
        """
        self._check_segmentation_options(
            mask_path=mask_path, probabilities=probabilities, threshold=threshold, tta=tta
        )
        output_paths = _list_output_paths(mask_path, probabilities)
        if len({os.path.realpath(path) for path in output_paths}) < len(output_paths):
            raise OptionError("mask_path and probabilities name one file. Pass two paths.")
        if mask_path and native is None:
            native = True
        overrides = dict(context=context, window=window, overlap=overlap)
        native_options = self.get_native_options(native, **overrides)
        if native_options and tta is not None:
            native_options = self.get_native_options(native, **overrides, tta=tta)
        source = image.source if isinstance(image, PreparedImage) else image
        input_paths = [*self._model_files, *list_source_files(source)]

        with ExitStack() as stack:
            core_count = stack.enter_context(self._acquire_model(cores))
            stack.enter_context(protect_inputs(input_paths))
            if threshold is not None:
                stack.enter_context(override_threshold(self.model, threshold))
            for path in output_paths:
                check_output_path(path)
            if native_options is None:
                prediction = self._predict_resized(image, core_count, probabilities, bool(tta))
            else:
                native_options.show_progress = progress
                prediction = self._predict_native(
                    source, core_count, probabilities, native_options, mask_path
                )
        prediction.sources = [os.path.abspath(path) for path in (*input_paths, *output_paths)]
        return prediction

    def prefetch(
        self, images: Iterable[ImageSource], **options: Any
    ) -> Generator[PreparedImage | ImageSource]:
        """Yield, for each image, the argument to pass to `predict` with the same `options`.

        Threads decode the images in advance, and a segmentor batches the windows of several.
        """
        overrides = {name: options.get(name) for name in ("context", "window", "overlap")}
        if self.get_native_options(options.get("native"), **overrides):
            yield from images  # a raster is read one window at a time
            return
        with self._enter_scope():
            _ = self._pipeline  # the scope is global, so a decoding thread must not build it
        device = next(self.model.parameters()).device
        for group in prefetch_groups(images, self._prepare_image, device):
            prepared = [item for item in group if isinstance(item, PreparedImage)]
            if len(prepared) > 1 and self._accepts_mixed_sizes:
                # After a failure each image runs alone, so only the faulty one raises.
                with self._acquire_model(options.get("cores")), suppress(RuntimeError):
                    self._run_model(prepared, bool(options.get("tta")))
            yield from group

    def get_native_options(
        self, native: bool | None = None, **overrides: object
    ) -> SlidingWindowOptions | None:
        """Return the config's `native` options with `overrides`, or None if images are resized.

        An override of None is ignored. Any other one implies `native`.
        """
        overrides = {name: value for name, value in overrides.items() if value is not None}
        configured = self.cfg.get("native")
        if configured is not None and native is False:
            raise OptionError(
                "native=False is not possible for this model: its config sets `native`, and so has "
                "no pipeline that resizes images. Leave the argument out."
            )
        if configured is None and not (native or overrides):
            return None
        options = {**(configured or {}), **overrides}
        return require_scene_task(self.task).parse_native_options(self.cfg, options)

    def build_prediction(self, path: str, output: BaseDataElement) -> Prediction:
        """Build the prediction for the image at `path` from the `output` of a test step."""
        if self.cfg.get("native") is not None:  # that step returns only scores
            return self(path)
        prediction = self._create_prediction(self._decode_image(path).rgb, None)
        self.task.unpack(output, prediction, self.min_score)
        return prediction

    def preprocess_image(self, image: ImageSource) -> torch.Tensor:
        """Return the network's `[1, C, H, W]` input: at native resolution, the central window."""
        native_options = self.get_native_options()
        if native_options is not None:
            with native_options.open(image) as reader, self._enter_scope():
                margins = np.subtract(reader.raster.size, native_options.window).clip(0) // 2
                top, left = margins.tolist()
                pixels, _ = reader.read(reader.raster.window(top, left, *native_options.window))
                return preprocess_window(self.model, pixels, native_options.window)
        with self._enter_scope():
            batch = pseudo_collate([self._run_pipeline(self._decode_image(image).rgb)])
        return self.model.data_preprocessor(batch, False)["inputs"]

    @contextmanager
    def override_active_cores(self, cores: int | None) -> Iterator[int | None]:
        """Set the default core count of all threads in a `with` block, and yield the active one."""
        backbone = get_backbone(self.model)
        if isinstance(backbone, VECANetwork):
            with backbone.override_active_cores(cores):
                yield backbone.active_cores
        elif cores is None:
            yield None
        else:
            raise OptionError(
                f"cores={cores} needs a VECA backbone, and a {type(backbone).__name__} has no core "
                "tokens. Leave it out."
            )

    def _check_segmentation_options(self, **options: object) -> None:
        if self.task.predicts_pixel_labels:
            return
        for name, value in options.items():
            if value is not None and value is not False:
                raise OptionError(
                    f"{name} is for segmentation, not for {self.task.name}. Leave it out."
                )

    @contextmanager
    def _acquire_model(self, cores: int | None) -> Iterator[int | None]:
        """Lock the model for one call, set its scope and precision, and yield the core count."""
        device = next(self.model.parameters()).device
        with ExitStack() as stack:
            stack.enter_context(_MODEL_LOCKS.setdefault(self.model, RLock()))
            core_count = stack.enter_context(self.override_active_cores(cores))
            stack.enter_context(self._enter_scope())
            stack.enter_context(torch.no_grad())
            stack.enter_context(allow_tf32())
            if self.amp:
                stack.enter_context(torch.autocast(device.type, torch.bfloat16))
            yield core_count

    def _predict_native(
        self,
        image: ImageSource,
        core_count: int | None,
        probabilities: bool | StrPath,
        options: SlidingWindowOptions,
        mask_path: StrPath | None,
    ) -> Prediction:
        is_array = isinstance(image, np.ndarray) and image.ndim in (2, 3) and image.size > 0
        if not (is_array or isinstance(image, str | os.PathLike | Image.Image)):
            raise _make_image_type_error(image, "an [H, W] or [H, W, bands] array")
        with options.open(image) as band_reader:
            prefers_full_size = not self.task.predicts_pixel_labels
            reader = PreviewReader(band_reader, prefers_full_size=prefers_full_size)
            prediction = self._create_prediction(
                reader.preview,
                core_count,
                native_result=NativeResult(reader.raster.size, mask_path),
                georeference=reader.raster.georeference,
            )
            with collect_probabilities(prediction, probabilities) as write:
                options.write_probabilities = write
                task = require_scene_task(self.task)
                task.predict_raster(self.model, reader, options, prediction, self.min_score)
        return prediction

    def _predict_resized(
        self,
        image: ImageSource | PreparedImage,
        core_count: int | None,
        probabilities: bool | StrPath,
        tta: bool,
    ) -> Prediction:
        if not isinstance(image, PreparedImage):
            image = self._prepare_image(image)
        prediction = self._create_prediction(
            image.decoded.rgb,
            core_count,
            seen_size=tuple(image.sample["inputs"].shape[-2:]),
            has_data=image.decoded.has_data,
            georeference=image.decoded.geometry.georeference,
        )
        self._log_input_size(prediction)
        if image.output is None:
            self._run_model([image], tta)
        with collect_probabilities(prediction, probabilities) as write:
            on_probabilities = write and make_probability_writer(write, image.decoded.has_data)
            output = self.task.finish_output(self.model, image.output, on_probabilities)
        self.task.unpack(output, prediction, self.min_score)
        return prediction

    def _run_model(self, images: list[PreparedImage], tta: bool) -> None:
        """Run the images as one batch, and set the `output` of each."""
        batch = pseudo_collate([image.sample for image in images])
        outputs = self.task.run_model(self.model, self.cfg, batch, tta=tta)
        for image, output in zip(images, outputs, strict=True):
            image.output = output

    def _create_prediction(
        self, rgb: NDArray[np.uint8], core_count: int | None, **fields: Any
    ) -> Prediction:
        """Create a prediction whose results the task has yet to fill in."""
        return Prediction(
            rgb, self.classes, core_count, task=self.task, palette=self.palette, **fields
        )

    def _log_input_size(self, prediction: Prediction) -> None:
        """Log the first few distinct sizes, with a warning if a side shrinks by more than half."""
        height, width = prediction.size
        input_height, input_width = prediction.seen_size or prediction.size
        loses_detail = isinstance(self.task, SceneTask) and (
            height > 2 * input_height or width > 2 * input_width
        )
        logged_sizes = self._logged_sizes[loses_detail]
        if (height, width) in logged_sizes or len(logged_sizes) == MAX_LOGGED_SIZES:
            return
        logged_sizes.add((height, width))
        message = f"Resizing images of {width} x {height} to {input_width} x {input_height}."
        if loses_detail:
            get_logger().warning(f"{message} Small objects are lost. To keep them, add --native.")
        else:
            get_logger().info(message)

    def _prepare_image(self, image: ImageSource) -> PreparedImage:
        decoded = self._decode_image(image)
        return PreparedImage(image, decoded, self._run_pipeline(decoded.rgb))

    def _decode_image(self, image: ImageSource) -> RGBImage:
        if isinstance(image, str | os.PathLike | Image.Image):
            return load_rgb_image(image, ReadingOptions.from_config(self.cfg).rgb_format)
        if not isinstance(image, np.ndarray) or image.dtype != np.uint8 or image.shape[2:] != (3,):
            raise _make_image_type_error(image, "a uint8 [H, W, 3] RGB array")
        return load_rgb_image(image)

    def _run_pipeline(self, rgb: NDArray[np.uint8]) -> Any:
        """Apply the test pipeline's transforms after loading to an `[H, W, 3]` image."""
        shape = rgb.shape[:2]
        if max(shape) > MAX_ASPECT_RATIO * min(shape):
            raise DataError(
                f"The image is {shape[1]} x {shape[0]}, and an aspect ratio above "
                f"{MAX_ASPECT_RATIO} cannot be resized to the model's input size. Split the image."
            )
        bgr = rgb[..., ::-1].copy()
        sample = dict(img=bgr, img_shape=shape, ori_shape=shape, img_id=0, img_path=None)
        return self._pipeline(sample)

    @cached_property
    def _pipeline(self) -> Compose:
        return Compose(list_non_loading_transforms(list_datasets(self.cfg, "test")[0]))

    @cached_property
    def _accepts_mixed_sizes(self) -> bool:
        return self.task.select_step(self.model, self.cfg, "test_step").accepts_mixed_sizes

    def _enter_scope(self) -> AbstractContextManager[Any]:
        return DefaultScope.overwrite_default_scope(self.cfg.get("default_scope"))


def _get_adjustable_options(model: BaseModel) -> Options:
    """Return the backbone's options that change predictions, and can be assigned after loading."""
    backbone = get_backbone(model)
    if not isinstance(backbone, VECANetwork):
        return {}
    options = dict(active_cores=backbone.active_cores)
    if backbone.gathered_cores:
        options["window"] = backbone.window
    return options


def _compute_checksum(model: BaseModel) -> int:
    """Return a checksum of the weights and the adjustable options, on any device the same."""
    checksum = zlib.crc32(repr(_get_adjustable_options(model)).encode())
    for tensor in get_state_dict(model.state_dict()).values():
        content = tensor.cpu().contiguous().flatten().view(torch.uint8)
        checksum = zlib.crc32(content.numpy().data, checksum)
    return checksum


def _make_image_type_error(image: Any, expected_array: str) -> OptionError:
    actual = type(image).__name__
    if hasattr(image, "dtype"):
        actual = f"{image.dtype} {image.shape}"
    return OptionError(f"image must be a path, a PIL image or {expected_array}, not {actual}.")


def _list_output_paths(
    mask_path: StrPath | None, probabilities: bool | StrPath | None
) -> list[StrPath]:
    """Return those arguments that name a file to write."""
    return [path for path in (mask_path, probabilities) if path and path is not True]
