# ViTDet's data and schedule: large-scale jitter at 1024 px, for 100 epochs.
_base_ = "coco_1x.py"

size = (1024, 1024)
train_pipeline = [
    dict(type="LoadPhoto"),
    dict(type="LoadCroppedAnnotations", with_bbox=True, with_mask=True),
    dict(type="RandomFlip", prob=0.5),
    dict(type="RandomResize", scale=size, ratio_range=(0.1, 2.0), keep_ratio=True),
    dict(
        type="RandomCrop",
        crop_type="absolute_range",
        crop_size=size,
        recompute_bbox=True,
        allow_negative_crop=True,
    ),
    dict(type="FilterAnnotations", min_gt_bbox_wh=(1e-2, 1e-2)),
    dict(type="FastPackDetInputs"),
]
test_pipeline = [
    dict(type="LoadPhoto"),
    dict(type="Resize", scale=size, keep_ratio=True),
    dict(type="LoadCroppedAnnotations", with_bbox=True, with_mask=True),
    _base_.test_pipeline[-1],  # PackDetInputs
]

recipe = dict(_delete_=True, batch_size=64)  # 8 GPUs x 8
train_dataloader = dict(
    batch_size=8,
    num_workers=8,
    sampler=dict(type="InfiniteSampler"),
    batch_sampler=None,
    dataset=dict(pipeline=train_pipeline),
)
val_dataloader = test_dataloader = dict(dataset=dict(pipeline=test_pipeline))

steps = 184375  # 100 epochs of 118,000 images at a batch size of 64
train_cfg = dict(_delete_=True, type="ResumableIterLoop", max_iters=steps, val_interval=5000)
optim_wrapper = dict(optimizer=dict(weight_decay=0.1))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.001, by_epoch=False, begin=0, end=250),
    dict(type="MultiStepLR", by_epoch=False, end=steps, milestones=[163889, 177546], gamma=0.1),
]
default_hooks = dict(
    checkpoint=dict(by_epoch=False, interval=5000, max_keep_ckpts=3),
    logger=dict(log_metric_by_epoch=False),
)
log_processor = dict(by_epoch=False)
auto_scale_lr = dict(base_batch_size=64)
