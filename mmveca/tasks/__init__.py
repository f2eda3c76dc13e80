"""One module for each task. Other code gets a config's task from `get_task`."""

from mmveca.tasks import classification, depth, detection, distillation, segmentation  # noqa: F401
from mmveca.tasks.base import (
    TASKS,
    ExportableTask,
    Prediction,
    SceneTask,
    Task,
    get_task,
    register_task,
)

__all__ = [
    "TASKS",
    "ExportableTask",
    "Prediction",
    "SceneTask",
    "Task",
    "get_task",
    "register_task",
]
