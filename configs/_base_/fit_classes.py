# The base of every classification plan of `mmveca fit` (docs/fit.md). The plan supplies the data.
_base_ = "../veca_b_custom.py"

model = dict(
    backbone=dict(drop_path_rate=0.0, coord_shift=0.0, coord_rescale=1.0),
    head=dict(_delete_=True, type="StandardizedLinearHead", in_channels=None, num_classes=None),
    init_cfg=None,
    train_cfg=None,  # no Mixup or CutMix
)
train_dataloader = dict(sampler=dict(_delete_=True, type="InfiniteSampler", shuffle=True))
val_dataloader = test_dataloader = dict(batch_size=16)
auto_workers = None

train_cfg = dict(_delete_=True, type="ResumableIterLoop")
optim_wrapper = dict(clip_grad=None, paramwise_cfg=dict(layer_decay_rate=1.0))
min_validations = None
default_hooks = dict(
    checkpoint=dict(by_epoch=False, save_best=None, max_keep_ckpts=1),
    logger=dict(log_metric_by_epoch=False),
)
log_processor = dict(by_epoch=False)
