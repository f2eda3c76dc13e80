# ADE20K with mmseg's augmentation and its schedule of 160,000 steps.
_base_ = [
    "mmseg::_base_/datasets/ade20k.py",
    "mmseg::_base_/schedules/schedule_160k.py",
    "mmseg::_base_/default_runtime.py",
    "plugin.py",
]

recipe = dict(batch_size=16)  # 8 GPUs x 2
randomness = dict(seed=0)
auto_workers = dict(default=4)  # num_workers is chosen per machine while it has this value

train_pipeline = [
    dict(type="LoadPhoto"),
    dict(type="LoadMask", reduce_zero_label=True),
    dict(type="RandomResize", scale=(2048, 512), ratio_range=(0.5, 2.0), keep_ratio=True),
    dict(type="RandomCrop", crop_size=(512, 512), cat_max_ratio=0.75),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PhotoMetricDistortion"),
    dict(type="PackSegInputs"),
]
test_pipeline = [
    dict(type="LoadPhoto"),
    dict(type="Resize", scale=(2048, 512), keep_ratio=True),
    dict(type="LoadMask", reduce_zero_label=True),
    dict(type="PackSegInputs"),
]
train_dataloader = dict(
    batch_size=2, dataset=dict(type="CheckedADE20KDataset", pipeline=train_pipeline)
)
val_dataloader = test_dataloader = dict(
    dataset=dict(type="CheckedADE20KDataset", pipeline=test_pipeline)
)
val_evaluator = test_evaluator = dict(type="SceneIoU")

# The published protocol scales the test size, whereas mmseg's scales the original image.
tta_model = dict(type="SegmentationTTA")
tta_pipeline = [
    dict(type="LoadPhoto"),
    dict(
        type="TestTimeAug",
        transforms=[
            [
                dict(type="Resize", scale=(int(2048 * ratio), int(512 * ratio)), keep_ratio=True)
                for ratio in (0.5, 0.75, 1.0, 1.25, 1.5, 1.75)
            ],
            [dict(type="RandomFlip", prob=prob, direction="horizontal") for prob in (0.0, 1.0)],
            [dict(type="LoadMask")],
            [dict(type="PackSegInputs")],
        ],
    ),
]

train_cfg = dict(type="ResumableIterLoop")
val_cfg = dict(type="VECAValLoop")
test_cfg = dict(type="VECATestLoop")
default_hooks = dict(checkpoint=dict(type="SafeCheckpointHook"))

# These are the values of EVA-02-B, the most similar architecture with a published ADE20K recipe.
optim_wrapper = dict(
    _delete_=True,
    type="OptimWrapper",
    constructor="VECAOptimConstructor",
    optimizer=dict(type="AdamW", lr=6e-5, weight_decay=0.05),
    paramwise_cfg=dict(layer_decay_rate=0.85),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=1e-6, by_epoch=False, begin=0, end=1500),
    dict(type="PolyLR", eta_min=0.0, power=1.0, by_epoch=False, begin=1500, end=160000),
]
