"""`Task`, the interface between the tools and a kind of model, and `Prediction`, its result."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from mmengine.config import Config
from mmengine.hooks.hook import DATA_BATCH
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from mmengine.structures import BaseDataElement
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from mmveca.config_tree import Options, get_model_config, get_type_name, list_datasets
from mmveca.data.pixels.georeference import GeoTransform
from mmveca.data.pixels.raster import Georeference, PixelReader
from mmveca.errors import OptionError
from mmveca.files import protect_inputs
from mmveca.inference.geojson import Shape, write_geojson
from mmveca.inference.instance_merging import DetectedInstance
from mmveca.inference.options import SlidingWindowOptions
from mmveca.inference.postprocessing import ProbabilityCallback
from mmveca.paths import StrPath
from mmveca.tasks import drawing
from mmveca.tasks.object_ids import ObjectIdImage
from mmveca.wrappers import has_custom_method

ResultEntry = dict[str, Any]  # of one image, or of one of its objects, in results.json


class EvaluationStep(NamedTuple):
    """The function that computes a model's outputs in validation, testing and inference.

    Attributes:
        run: Maps a batch to one output for each image.
        accepts_mixed_sizes: Whether a batch may hold images of different sizes, with the same
            result for each image as in a batch of its own.
    """

    run: Callable[[DATA_BATCH], list[BaseDataElement]]
    accepts_mixed_sizes: bool = False


class Task:
    """The base class of tasks, which also serves a model that no task matches.

    A subclass overrides `matches`, and any other method whose default does not suit it.

    Attributes:
        metric: The evaluator's main score. None selects its first one.
        minimised: The scores for which lower is better, besides those with "loss" in their name.
        own_data_config: The shipped config that trains this task on a user's data.
        has_classes: Whether a head's `num_classes` must equal the dataset's class count.
        predicts_pixel_labels: Whether the task labels each pixel, and so supports `mask_path`,
            `threshold`, `tta` and `probabilities`.
        no_prediction_message: The error for a task that does not override `unpack`.
    """

    name = "an unknown task"
    metric: str | None = None
    minimised: tuple[str, ...] = ()
    own_data_config: str | None = None
    has_classes = True
    predicts_pixel_labels = False
    no_prediction_message = (
        "No task knows this model's outputs. docs/extending.md shows how to add one."
    )

    def matches(self, model: Options) -> bool:
        """Return whether a config's `model` belongs to this task."""
        return False

    # Configs, training and evaluation

    def read_class_names(self, dataset: Options) -> list[str]:
        """Return the class names that the files of a dataset's config declare, if any."""
        return []

    def complete_config(self, cfg: Config, has_data: bool) -> None:
        """Fill in the values of `cfg` that derive from others. This must be idempotent."""

    def replace_stock_types(self, cfg: Config) -> None:
        """Replace the toolbox's types in `cfg` with mmveca's equivalents."""

    def get_scoring_config(self, stored_cfg: Config, dataset_meta: Options) -> str | None:
        """Return the shipped config whose data loaders and evaluator can score a checkpoint."""
        return self.own_data_config

    def prepare(self, model: BaseModel, cfg: Config) -> None:
        """Adjust a model that was just built from `cfg`."""

    def check_training(self, model: BaseModel) -> None:
        """Raise `OptionError` for a model that cannot train."""

    def select_step(
        self, model: BaseModel, cfg: Config, method_name: str, *, tta: bool = False
    ) -> EvaluationStep:
        """Select the function that evaluates `model` on a batch.

        Args:
            method_name: `val_step` or `test_step`, the model's method that runs by default.
            tta: Wrap the model in the config's `tta_model`.
        """
        if tta:
            return EvaluationStep(MODELS.build({**cfg.tta_model, "module": model}).test_step)
        return EvaluationStep(getattr(model, method_name))

    # Dummy inputs, for counting operations and for timing

    def get_input_size(self, cfg: Config) -> tuple[int, int]:
        """Return the height and width at which the model's cost is reported."""
        for transform in list_datasets(cfg, "test")[0]["pipeline"]:
            if get_type_name(transform) == "CenterCrop":
                return transform["crop_size"], transform["crop_size"]
        return 224, 224

    def make_dummy_sample(self, images: Tensor) -> BaseDataElement:
        """Return a data sample with dummy labels for one of the `[B, C, H, W]` `images`."""
        return None

    def run_head(self, model: BaseModel, features: Sequence[Tensor], size: Sequence[int]) -> object:
        """Run the modules after the backbone, without any step that depends on tensor values.

        Args:
            features: The backbone's outputs for images of height and width `size`.
        """
        return features

    # Predictions

    def run_model(
        self, model: BaseModel, cfg: Config, batch: DATA_BATCH, *, tta: bool = False
    ) -> Sequence[Any]:
        """Return an output for each image. `tta` is set only if `predicts_pixel_labels` is."""
        return self.select_step(model, cfg, "test_step").run(batch)

    def finish_output(
        self, model: BaseModel, output: Any, on_probabilities: ProbabilityCallback | None = None
    ) -> BaseDataElement:
        """Convert one output of `run_model` to the element that `unpack` takes.

        Args:
            on_probabilities: Receives the class probabilities, one strip of rows at a time.
        """
        return output

    def unpack(self, output: BaseDataElement, prediction: Prediction, min_score: float) -> None:
        """Fill in `prediction` from one element of what the model's `test_step` returns."""
        raise OptionError(self.no_prediction_message)

    def describe_prediction(self, prediction: Prediction) -> ResultEntry:
        """Return this task's keys of an entry in results.json."""
        return dict(prediction.extra)

    def draw_overlay(self, prediction: Prediction) -> Image.Image:
        """Return the image with the prediction drawn on it."""
        return Image.fromarray(prediction.image)

    def make_output_images(self, prediction: Prediction) -> dict[str, Image.Image]:
        """Return the images that `infer` saves besides the overlay, by name. Floats become TIFF."""
        return {}


class SceneTask(Task, ABC):
    """A task that also predicts an image of any size, by sliding windows at native resolution."""

    def parse_native_options(self, cfg: Config, options: Options) -> SlidingWindowOptions:
        """Validate the keys of `native` in `options`. The window defaults to the input size."""
        if options.get("tta") and not self.predicts_pixel_labels:
            raise OptionError(f"--tta is for segmentation, not for {self.name}.")
        window_size = self.get_input_size(cfg)
        if not self.predicts_pixel_labels:
            window_size = (min(window_size), min(window_size))
        return SlidingWindowOptions.parse(cfg, options, window_size)

    @abstractmethod
    def predict_raster(
        self,
        model: BaseModel,
        reader: PixelReader,
        options: SlidingWindowOptions,
        prediction: Prediction,
        min_score: float,
    ) -> None:
        """Fill in `prediction` from the whole raster of `reader`."""

    @abstractmethod
    def extract_shapes(self, prediction: Prediction) -> Iterator[Shape]:
        """Yield the prediction as polygons in pixel coordinates, with their GeoJSON properties."""


class ExportableTask(Task, ABC):
    """A task whose whole model exports to ONNX."""

    @abstractmethod
    def build_export_module(self, model: BaseModel) -> nn.Module:
        """Return a module that maps normalized `[B, C, H, W]` images to a tuple of outputs."""

    @abstractmethod
    def use_exported_graph(self, model: BaseModel, graph: Callable[[Tensor], Tensor]) -> None:
        """Make `model` take its outputs from `graph`, the export of `build_export_module`."""


TASKS: list[Task] = []
TaskClass = TypeVar("TaskClass", bound=type[Task])


def register_task(task_class: TaskClass) -> TaskClass:
    """Register a task, as a class decorator. It takes precedence over those registered earlier."""
    TASKS.insert(0, task_class())
    return task_class


def get_task(cfg: Config) -> Task:
    """Return the most recently registered task that matches the config's model."""
    for task in TASKS:
        if task.matches(get_model_config(cfg)):
            return task
    return Task()


def require_scene_task(task: Task, feature: str = "--native") -> SceneTask:
    """Return `task`, or raise `OptionError` because it does not support `feature`."""
    if not isinstance(task, SceneTask):
        raise OptionError(f"{feature} is for segmentation and detection, not for {task.name}.")
    return task


def require_exportable_task(task: Task) -> ExportableTask:
    """Return `task`, or raise `OptionError` because its whole model does not export."""
    if not isinstance(task, ExportableTask):
        raise OptionError(
            f"The whole model of {task.name} does not export to ONNX. To export its backbone, "
            "give --backbone-only without --whole-model."
        )
    return task


def check_stock_step(model: BaseModel, method_name: str) -> None:
    """Raise `OptionError` if sliding windows would bypass the model's own evaluation method."""
    if has_custom_method(model, BaseModel, method_name):
        raise OptionError(
            f"{type(model).__name__} has its own {method_name}, which cannot take the samples of "
            "`native`. Leave `native` out, or derive a segmentor from mmveca.VECASegmentor."
        )


def apply_neck(model: BaseModel, features: Sequence[Tensor]) -> Sequence[Tensor]:
    """Pass the backbone's `features` through the model's neck, if it has one."""
    if getattr(model, "neck", None):
        return model.neck(features)
    return features


class ExportedBackbone(nn.Module):
    """Runs an exported graph as a model's backbone."""

    def __init__(self, graph: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.graph = graph
        # Callers find a model's device from its first parameter.
        self.device_marker = nn.Parameter(torch.empty(0))

    def forward(self, images: Tensor) -> tuple[Tensor]:
        return (self.graph(images),)


@dataclass
class NativeResult:
    """The part of a prediction that exists only at native resolution.

    Attributes:
        size: The raster's height and width.
        mask_path: The GeoTIFF that holds the labels, if they are not kept in memory.
        label_map: A segmentor's `LabelMap`.
    """

    size: tuple[int, int]
    mask_path: StrPath | None = None
    label_map: Any = None


@dataclass
class Prediction:
    """One image's result, in that image's pixel coordinates. A task fills only its own fields.

    Attributes:
        image: `[H, W, 3]` RGB. At native resolution, it can be a downsampled preview.
        cores: The core count that was used.
        segmentation: `[H, W]` indices into `classes`.
        labels: `[K]` indices into `classes`: of the objects, or of the most likely classes.
        scores: `[K]`, highest first.
        boxes: `[K, 4]` as x1, y1, x2, y2.
        extra: The outputs of any other task, such as `depth`.
        seen_size: The height and width of the model's input, after resizing.
        native_result: Set at native resolution.
        objects: A detector's K objects, with their masks, each cropped to its box.
        has_masks: Whether the detector predicts masks.
        has_data: `[H, W]`, false where the image has no data. None if every pixel has data.
        probabilities: `[classes, H, W]`, if they were requested. NaN marks a pixel without data.
        sources: The input files, which saving this prediction never overwrites.
    """

    image: NDArray[np.uint8] = field(repr=False)
    classes: Sequence[str] = field(repr=False)
    cores: int | None
    task: Task = field(repr=False)
    segmentation: np.ndarray | None = None
    labels: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    scores: np.ndarray = field(default_factory=lambda: np.empty(0))
    boxes: np.ndarray | None = None
    extra: ResultEntry = field(default_factory=dict)
    seen_size: tuple[int, int] | None = None
    native_result: NativeResult | None = field(default=None, repr=False)
    objects: list[DetectedInstance] | None = field(default=None, repr=False)
    has_masks: bool = field(default=False, repr=False)
    georeference: Georeference = field(default_factory=dict, repr=False)
    palette: NDArray[np.uint8] | None = field(default=None, repr=False)
    has_data: NDArray[np.bool_] | None = field(default=None, repr=False)
    probabilities: NDArray[np.float32] | None = field(default=None, repr=False)
    sources: Sequence[str] = field(default=(), repr=False)

    @property
    def size(self) -> tuple[int, int]:
        """The original image's height and width."""
        if self.native_result:
            return self.native_result.size
        return self.image.shape[0], self.image.shape[1]

    @cached_property
    def masks(self) -> NDArray[np.bool_] | None:
        """The `[K, H, W]` masks of `objects`, rendered on first use. None without `has_masks`."""
        if self.objects is None or not self.has_masks:
            return None
        masks = np.zeros((len(self.objects), *self.size), bool)
        for mask, instance in zip(masks, self.objects, strict=True):
            drawing.fill_mask(mask, np.asarray(instance.mask), instance.origin, True)
        return masks

    @property
    def class_colors(self) -> NDArray[np.uint8]:
        """`[classes, 3]` colors: the model's own palette if it is long enough."""
        class_count = len(self.classes)
        if self.palette is not None and len(self.palette) >= class_count:
            return self.palette[:class_count]
        return drawing.generate_palette(class_count)

    def to_dict(self) -> ResultEntry:
        """Return the entry for results.json. Object masks are in COCO's run-length encoding."""
        height, width = self.size
        seen_height, seen_width = self.seen_size or self.size
        sizes = dict(width=width, height=height, seen_width=seen_width, seen_height=seen_height)
        return dict(sizes, cores=self.cores, **self.task.describe_prediction(self))

    def overlay(self) -> Image.Image:
        """Return the image with the result drawn on it."""
        return self.task.draw_overlay(self)

    def save_geojson(self, path: StrPath, min_area: float = 0) -> None:
        """Save the regions or objects as polygons, except those under `min_area` pixels."""
        shapes = require_scene_task(self.task, "GeoJSON").extract_shapes(self)
        if not GeoTransform(self.georeference).is_georeferenced:
            shapes = self._add_qupath_properties(shapes)
        with protect_inputs(self.sources):
            write_geojson(path, shapes, self.georeference, min_area)

    def save_object_ids(self, path: StrPath) -> None:
        """Save an image in which object `i` has the value `i + 1`, as a PNG or a GeoTIFF."""
        if self.objects is None:
            raise OptionError(f"Object ids are for detection, not for {self.task.name}.")
        with protect_inputs(self.sources):
            ObjectIdImage(self.objects, self.size).save_image(path, self.georeference)

    def _add_qupath_properties(self, shapes: Iterator[Shape]) -> Iterator[Shape]:
        """Add the properties from which QuPath reads an annotation's class and color."""
        colors = self.class_colors.tolist()
        for polygons, properties in shapes:
            if "name" in properties and "label" in properties:
                classification = dict(name=properties["name"], color=colors[properties["label"]])
                properties = dict(
                    properties, objectType="annotation", classification=classification
                )
            yield polygons, properties

    def describe_label(self, label: int) -> ResultEntry:
        return dict(label=int(label), name=self.classes[label])

    def describe_scored_labels(self) -> list[ResultEntry]:
        """Return the label, class name and score of each of `labels`."""
        return [
            dict(self.describe_label(label), score=round(float(score), 5))
            for label, score in zip(self.labels, self.scores, strict=True)
        ]

    def format_captions(self) -> list[str]:
        """Return a caption such as `cat 0.93` for each of `labels`."""
        return [f"{entry['name']} {entry['score']:.2f}" for entry in self.describe_scored_labels()]
