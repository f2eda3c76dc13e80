# The base of the plans of `mmveca fit --task instances` and `--task boxes` (docs/fit.md). The plan
# supplies the data, the anchors, the widths and the limits.
_base_ = "../mask_rcnn_veca_b_custom.py"

band_stats = None
native = dict(context="windows")

model = dict(
    type="DetailMaskRCNN",
    data_preprocessor=dict(type="MultibandDetPreprocessor", mean=None, std=None, bgr_to_rgb=False),
    backbone=dict(drop_path_rate=0.0, coord_shift=0.0, coord_rescale=1.0),
    detail=dict(type="DetailPath"),
    neck=dict(_delete_=True, type="DetailPyramid"),
    rpn_head=dict(anchor_generator=dict(scales=[1, 2**0.5])),
    roi_head=dict(
        bbox_roi_extractor=dict(finest_scale=28, roi_layer=dict(sampling_ratio=1)),
        bbox_head=dict(reg_class_agnostic=True),
        mask_roi_extractor=dict(finest_scale=56, roi_layer=dict(sampling_ratio=1)),
        mask_head=dict(num_convs=2, class_agnostic=True),
    ),
    train_cfg=dict(
        rpn=dict(assigner=dict(pos_iou_thr=0.6)),
        # A low-quality match would label a box by an object that it barely covers.
        rcnn=dict(assigner=dict(match_low_quality=False), sampler=dict(pos_fraction=0.5)),
    ),
)
train_dataloader = dict(
    sampler=dict(type="InfiniteSampler"), batch_sampler=None, dataset=dict(type="RasterCocoDataset")
)
val_dataloader = test_dataloader = dict(
    num_workers=0, persistent_workers=False, dataset=dict(pipeline=[dict(type="PackScene")])
)
optim_wrapper = dict(optimizer=dict(weight_decay=0.01), paramwise_cfg=dict(layer_decay_rate=1.0))
min_validations = None
default_hooks = dict(checkpoint=dict(save_best=None, max_keep_ckpts=1))
