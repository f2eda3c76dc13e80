# mmdet's Mask R-CNN with a VECA backbone. Its heads take strides 4 to 64.
_base_ = "mmdet::mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py"
custom_imports = dict(imports=["mmveca"])
model = dict(
    backbone=dict(
        _delete_=True,
        type="VECA",
        arch="base",
        init_cfg=dict(type="Pretrained", checkpoint="pretrain/veca_b.pt"),
    ),
    neck=dict(_delete_=True, type="SimplePyramid", in_channels=768, out_channels=256),
)
optim_wrapper = dict(
    _delete_=True,
    constructor="VECAOptimConstructor",
    optimizer=dict(type="AdamW", lr=1e-4, weight_decay=0.05),
    paramwise_cfg=dict(layer_decay_rate=0.7),
)
