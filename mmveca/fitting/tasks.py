"""The tasks of `mmveca fit`. The argument parser reads their names, so this imports no torch."""

from __future__ import annotations

from pkgutil import resolve_name
from typing import Any

# A recipe's module imports its toolbox, so it is imported only when its task is chosen.
RECIPES_BY_TASK = {
    "semantic": "mmveca.fitting.semantic.recipe:SemanticRecipe",
    "instances": "mmveca.fitting.objects.recipe:InstanceRecipe",
    "boxes": "mmveca.fitting.objects.recipe:BoxRecipe",
    "classes": "mmveca.fitting.classification.recipe:ClassificationRecipe",
}
TASK_NAMES = tuple(RECIPES_BY_TASK)


def import_recipe_class(task: str) -> type[Any]:
    """Return the subclass of `Recipe` for `task`."""
    return resolve_name(RECIPES_BY_TASK[task])
