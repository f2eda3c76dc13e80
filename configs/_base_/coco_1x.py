# COCO instances with mmdet's augmentation and its 1x schedule.
_base_ = [
    "mmdet::_base_/datasets/coco_instance.py",
    "mmdet::_base_/schedules/schedule_1x.py",
    "mmdet::_base_/default_runtime.py",
    "plugin.py",
]

recipe = dict(batch_size=16, steps_per_epoch=118287 // 16)  # 8 GPUs x 2
randomness = dict(seed=0)
auto_workers = dict(default=2)  # num_workers is chosen per machine while it has this value

train_pipeline = [
    dict(type="LoadPhoto"),
    dict(type="LoadCroppedAnnotations", with_bbox=True, with_mask=True),
    dict(type="Resize", scale=(1333, 800), keep_ratio=True),
    dict(type="RandomFlip", prob=0.5),
    dict(type="FastPackDetInputs"),
]
test_pipeline = [
    dict(type="LoadPhoto"),
    dict(type="Resize", scale=(1333, 800), keep_ratio=True),
    dict(type="LoadCroppedAnnotations", with_bbox=True, with_mask=True),
    _base_.test_pipeline[-1],  # PackDetInputs
]
train_dataloader = dict(dataset=dict(type="CheckedCocoDataset", pipeline=train_pipeline))
# The batch size is 1, because padding to a batch's common size would change VECA's features.
val_dataloader = dict(batch_size=1, dataset=dict(type="CheckedCocoDataset", pipeline=test_pipeline))
val_evaluator = dict(type="CheckedCocoMetric", ann_file=None)  # None uses the dataset's ann_file
test_dataloader = val_dataloader
test_evaluator = val_evaluator

train_cfg = dict(type="ResumableEpochLoop")
val_cfg = dict(type="VECAValLoop")
test_cfg = dict(type="VECATestLoop")
default_hooks = dict(checkpoint=dict(type="SafeCheckpointHook"))

optim_wrapper = dict(
    _delete_=True,
    type="OptimWrapper",
    constructor="VECAOptimConstructor",
    optimizer=dict(type="AdamW", lr=1e-4, weight_decay=0.05),
    paramwise_cfg=dict(layer_decay_rate=0.7),
)
