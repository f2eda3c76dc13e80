"""`mmveca fit`: training a model on a directory of labelled images, without a config.

`job.FitJob` runs the stages that all tasks share. It calls a `recipe.Recipe` for those that depend
on the task, and `semantic/` holds the recipe for semantic segmentation.
"""
