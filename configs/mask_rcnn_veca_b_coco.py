# Mask R-CNN with VECA-B on COCO, for 12 epochs.
_base_ = ["_base_/mask_rcnn.py", "_base_/coco_1x.py"]

model = dict(backbone=dict(init_cfg=dict(type="Pretrained", checkpoint="pretrain/veca_b.pt")))
