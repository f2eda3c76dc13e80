# Mask R-CNN with VECA-L on COCO, for 12 epochs.
_base_ = "mask_rcnn_veca_b_coco.py"

model = dict(
    backbone=dict(arch="large", init_cfg=dict(checkpoint="pretrain/veca_l.pt")),
    neck=dict(in_channels=1024),
)
# With twice as many layers, this decay gives the first layer about its learning rate in Base.
optim_wrapper = dict(paramwise_cfg=dict(layer_decay_rate=0.83))
