# Linear probe of a frozen VECA-B on ImageNet.
# The head reads the global feature. The backbone runs at active_cores in training too.
_base_ = "veca_b_in1k.py"

model = dict(
    backbone=dict(
        frozen_stages="all",
        drop_path_rate=0.0,
        init_cfg=dict(type="Pretrained", checkpoint="pretrain/veca_b.pt"),
    ),
    head=dict(_delete_=True, type="LinearClsHead", num_classes=1000, in_channels=768),
    init_cfg=None,
    train_cfg=None,  # no Mixup or CutMix
)

train_pipeline = [*_base_.train_pipeline[:3], dict(type="PackInputs")]  # load, crop, flip
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))

train_cfg = dict(max_epochs=10)
optim_wrapper = dict(optimizer=dict(lr=1e-3, weight_decay=0.0), clip_grad=None)
param_scheduler = [dict(type="CosineAnnealingLR", end=10, convert_to_iter_based=True)]
custom_hooks = []  # no EMA
