# Mask R-CNN with VECA-S on COCO, for 12 epochs.
_base_ = "mask_rcnn_veca_b_coco.py"

model = dict(
    backbone=dict(arch="small", init_cfg=dict(checkpoint="pretrain/veca_s.pt")),
    neck=dict(in_channels=384),
)
