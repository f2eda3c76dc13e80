# Mask R-CNN with VECA-B on COCO, with ViTDet's 100-epoch recipe.
_base_ = ["_base_/mask_rcnn.py", "_base_/coco_lsj_100e.py"]

norm = dict(type="ChannelLayerNorm")
model = dict(
    data_preprocessor=dict(pad_size_divisor=1024),  # one input size in training and testing
    backbone=dict(init_cfg=dict(type="Pretrained", checkpoint="pretrain/veca_b.pt")),
    rpn_head=dict(num_convs=2),
    roi_head=dict(
        bbox_head=dict(type="Shared4Conv1FCBBoxHead", conv_out_channels=256, norm_cfg=norm),
        mask_head=dict(norm_cfg=norm),
    ),
)
