# Distills a pretrained ViT into its own converted backbone.
# The student takes the architecture of `model.teacher` (docs/convert.md).
_base_ = "_base_/distill.py"

model = dict(
    backbone=dict(
        arch="small_plus", train_cores=dict(budgets=[1, 8, 16, 32, 64], weights=[1, 3, 2, 2, 2])
    ),
    teacher="facebook/dinov2-small",
    teacher_dims=384,
    inherit=True,
    layer_weight=8.0,
    # Before step 300, mosaics only slow the convergence down.
    mosaics=dict(after=300, sides=(1, 2, 3), weights=(2, 1, 1)),
)

read, pack = dict(type="LoadPhoto"), dict(type="PackInputs")
bicubic = dict(backend="pillow", interpolation="bicubic")
train_pipeline = [
    read,
    dict(bicubic, type="RandomResizedCrop", scale=224, crop_ratio_range=(0.3, 1.0)),
    dict(type="RandomFlip", prob=0.5),
    pack,
]
resize, crop = dict(bicubic, type="ResizeEdge", scale=224), dict(type="CenterCrop", crop_size=224)
test_pipeline = [read, resize, crop, pack]

loader = dict(batch_size=64, num_workers=4)
train_dataloader = dict(
    loader, sampler=dict(type="InfiniteSampler"), dataset=dict(pipeline=train_pipeline)
)
val_dataloader = test_dataloader = dict(loader, dataset=dict(pipeline=test_pipeline))

steps, warm_up = 10_000, 700
recipe = dict(batch_size=64)
train_cfg = dict(type="ResumableIterLoop", max_iters=steps, val_interval=1000)
optim_wrapper = dict(
    optimizer=dict(type="RelativeAdamW", lr=1e-3, betas=(0.9, 0.95), weight_decay=0.0),
    clip_grad=dict(max_norm=1.0),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, by_epoch=False, end=warm_up),
    dict(type="PolyLR", power=1.0, by_epoch=False, begin=warm_up, end=steps),
]
default_hooks = dict(
    checkpoint=dict(by_epoch=False, interval=500, max_keep_ckpts=1, save_best=None),
    logger=dict(log_metric_by_epoch=False),
)
log_processor = dict(by_epoch=False)
