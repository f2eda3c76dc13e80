"""A toy regression task. List this module in a config's `custom_imports`."""

import torch
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseModel
from mmengine.registry import METRICS, MODELS

from mmveca.tasks import Task, register_task


@MODELS.register_module()
class BrightnessModel(BaseModel):
    """Regresses the mean of the normalized input image."""

    def __init__(self, backbone, data_preprocessor):
        super().__init__(dict(data_preprocessor, type="ClsDataPreprocessor"))
        self.backbone = MODELS.build(backbone)
        self.linear = torch.nn.Linear(self.backbone.embed_dims, 1)

    def forward(self, inputs, data_samples=None, mode="predict"):
        features = self.backbone(inputs)[-1].mean(dim=(2, 3))  # [B, D]
        estimates = self.linear(features)[:, 0]
        errors = (estimates - inputs.mean(dim=(1, 2, 3))).abs()
        if mode == "loss":
            return dict(loss=errors.mean())
        return [
            dict(estimate=estimate.item(), error=error.item())
            for estimate, error in zip(estimates, errors, strict=True)
        ]


@METRICS.register_module()
class BrightnessError(BaseMetric):
    """The mean absolute error."""

    default_prefix = "brightness"

    def process(self, data_batch, data_samples):
        self.results += [sample["error"] for sample in data_samples]

    def compute_metrics(self, results):
        return dict(images=len(results), error=sum(results) / len(results))


@register_task
class Brightness(Task):
    """Tells `infer` and `sweep` how to read the outputs and the score of `BrightnessModel`."""

    metric = "brightness/error"
    minimised = (metric,)

    def matches(self, model):
        return model.get("type") == "BrightnessModel"

    def unpack(self, output, prediction, min_score):
        prediction.extra["brightness"] = output["estimate"]
