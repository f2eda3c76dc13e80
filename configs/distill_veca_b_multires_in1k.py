# The authors' pretraining of VECA-B, stage 2: at 256 to 768 px.
# It starts from the stage 1 checkpoint with the lowest validation loss.
_base_ = "_base_/distill.py"

recipe = dict(batch_size=768)  # 6 GPUs x 128
steps, warm_up = 50000, 7000
model = dict(
    backbone=dict(
        with_cp=True,  # Without it, 128 images of 768 px do not fit in 80 GB.
        init_cfg=dict(type="Pretrained", checkpoint="pretrain/veca_b_stage1.pth"),
    ),
    size_phases=[
        dict(until=warm_up / steps, sizes=(256, 384, 512), weights=(0.35, 0.35, 0.30)),
        dict(until=1.0, sizes=(256, 384, 512, 768), weights=(0.15, 0.25, 0.30, 0.30)),
    ],
)

# Crops load at the largest size, and each step resizes its batch. The field of view is the same.
train_pipeline = _base_.train_pipeline
train_pipeline[1]["scale"], train_pipeline[2]["crop_size"] = 864, 768
train_dataloader = dict(sampler=dict(type="InfiniteSampler"), dataset=dict(pipeline=train_pipeline))

peak, final = 8e-5, 3e-5
train_cfg = dict(type="ResumableIterLoop", max_iters=steps, val_interval=10000)
optim_wrapper = dict(optimizer=dict(lr=peak, weight_decay=0.01))
param_scheduler = [
    dict(type="LinearLR", start_factor=final / peak, by_epoch=False, end=warm_up),
    dict(type="CosineAnnealingLR", eta_min=final, by_epoch=False, begin=warm_up, end=steps),
]
default_hooks = dict(
    checkpoint=dict(by_epoch=False, interval=2000), logger=dict(log_metric_by_epoch=False)
)
log_processor = dict(by_epoch=False)
