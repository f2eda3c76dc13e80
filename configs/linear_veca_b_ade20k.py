# Linear probe of a frozen VECA-B on ADE20K.
# It follows DINOv3's protocol. The backbone runs at active_cores in training too.
_base_ = "upernet_veca_b_ade20k.py"

model = dict(
    backbone=dict(out_indices=-1, frozen_stages="all", drop_path_rate=0.0),
    neck=None,
    decode_head=dict(_delete_=True, type="LinearProbeHead", in_channels=None, num_classes=150),
    auxiliary_head=None,
)

steps = 40000
train_cfg = dict(max_iters=steps, val_interval=steps // 10)
default_hooks = dict(checkpoint=dict(interval=steps // 10))
optim_wrapper = dict(optimizer=dict(lr=1e-3, weight_decay=1e-3))
param_scheduler = [
    dict(type="LinearLR", start_factor=1e-6, by_epoch=False, begin=0, end=1500),
    dict(type="CosineAnnealingLR", eta_min=0.0, by_epoch=False, begin=1500, end=steps),
]
