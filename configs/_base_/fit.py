# The base of every segmentation plan of `mmveca fit` (docs/fit.md). The plan supplies the data.
_base_ = "../upernet_veca_b_raster.py"

model = dict(
    type="VECASegmentor",
    backbone=dict(drop_path_rate=0.0, coord_shift=0.0, coord_rescale=1.0),
    detail=dict(type="DetailPath"),
    neck=None,
    decode_head=dict(
        _delete_=True,
        type="UShapedHead",
        in_channels=[None] * 4,
        num_classes=None,
        loss_decode=[
            dict(type="CrossEntropyLoss", avg_non_ignore=True),
            dict(type="BatchDiceLoss"),
        ],
    ),
    auxiliary_head=None,
    test_cfg=dict(_delete_=True, mode="whole"),
)
val_dataloader = test_dataloader = dict(num_workers=0, persistent_workers=False)
val_evaluator = test_evaluator = dict(iou_metrics=["mIoU", "mDice"])
optim_wrapper = dict(
    optimizer=dict(weight_decay=0.01),
    # The Dice loss has a useful gradient for a rare class only once the logits are large, so the
    # classifier gets a higher learning rate.
    paramwise_cfg=dict(layer_decay_rate=1.0, custom_keys=dict(conv_seg=dict(lr_mult=10))),
)
min_validations = None
default_hooks = dict(checkpoint=dict(save_best=None, max_keep_ckpts=1))
