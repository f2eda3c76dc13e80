# Mask R-CNN with a VECA backbone and ViTDet's feature pyramid.
_base_ = "mmdet::_base_/models/mask-rcnn_r50_fpn.py"

model = dict(
    type="BatchedMaskRCNN",
    backbone=dict(_delete_=True, type="VECA", arch="base", active_cores=None, drop_path_rate=0.1),
    neck=dict(_delete_=True, type="SimplePyramid", in_channels=768, out_channels=256),
    rpn_head=dict(type="FastRPNHead"),
    roi_head=dict(type="BatchedRoIHead"),
)
