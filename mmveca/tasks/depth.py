"""Monocular depth estimation, with mmseg's `DepthEstimator`."""

from __future__ import annotations

import cv2
import numpy as np
from mmengine.config import Config
from mmengine.model import BaseModel
from mmengine.structures import BaseDataElement, PixelData
from PIL import Image
from torch import Tensor

from mmveca.config_tree import Options, get_type_name
from mmveca.errors import OptionError
from mmveca.tasks import drawing, segmentation_config
from mmveca.tasks.base import Prediction, ResultEntry, register_task
from mmveca.tasks.segmentation import DensePredictionTask


@register_task
class Depth(DensePredictionTask):
    """A prediction's `extra["depth"]` is `[H, W]` meters, with NaN where the image has no data."""

    name = "depth"
    metric = "rmse"
    minimised = ("rmse", "rmse_log", "abs_rel", "sq_rel", "log10", "silog")
    has_classes = False  # NYUDataset's classes are room types, which the head does not predict.
    own_data_config = "linear_veca_b_nyu.py"

    def matches(self, model: Options) -> bool:
        return get_type_name(model).endswith("DepthEstimator")

    def replace_stock_types(self, cfg: Config) -> None:
        if (cfg.model.get("test_cfg") or {}).get("mode") == "slide":
            raise OptionError("DepthEstimator ignores mode='slide'. Use 'slide_flip' or 'whole'.")
        if cfg.model.get("data_preprocessor"):
            # mmseg would pad the depth maps with 255 meters.
            cfg.model.data_preprocessor.setdefault("seg_pad_val", 0)
        segmentation_config.move_padding_to_preprocessor(cfg)

    def has_dense_output(self, model: BaseModel) -> bool:
        return True

    def make_dummy_sample(self, images: Tensor) -> BaseDataElement:
        sample = super().make_dummy_sample(images)
        sample.gt_depth_map = PixelData(data=images.new_ones(1, *images.shape[-2:]))
        return sample

    def unpack(self, output: BaseDataElement, prediction: Prediction, min_score: float) -> None:
        depth = output.pred_depth_map.data[0].float().cpu().numpy()
        if prediction.has_data is not None:
            depth[~prediction.has_data] = np.nan
        prediction.extra["depth"] = depth

    def describe_prediction(self, prediction: Prediction) -> ResultEntry:
        depths = np.ma.masked_invalid(prediction.extra["depth"]).compressed().astype(float)
        nearest = median = farthest = None
        if depths.size:
            nearest, median, farthest = np.percentile(depths, (0, 50, 100)).round(3).tolist()
        return dict(metres=dict(nearest=nearest, median=median, farthest=farthest))

    def draw_overlay(self, prediction: Prediction) -> Image.Image:
        depth = np.ma.masked_invalid(prediction.extra["depth"])
        near = far = 0
        if depth.count():
            near = depth.min()
            far = depth.max()
        levels = (255 * (far - depth) / max(far - near, 1e-6)).filled(0).astype(np.uint8)
        all_levels = np.arange(256, dtype=np.uint8)[None]
        colors = cv2.applyColorMap(all_levels, cv2.COLORMAP_INFERNO)[0, :, ::-1]
        legend = [
            (f"{far - (far - near) * level / 255:.2f} m", colors[level]) for level in (255, 128, 0)
        ]
        return drawing.draw_legend(Image.fromarray(colors[levels]), legend)

    def make_output_images(self, prediction: Prediction) -> dict[str, Image.Image]:
        return dict(depth=Image.fromarray(prediction.extra["depth"]))
