# mmdet's RetinaNet with a VECA backbone. Its head takes strides 8 to 128.
_base_ = "mmdet::retinanet/retinanet_r50_fpn_1x_coco.py"
custom_imports = dict(imports=["mmveca"])
runner_type = "VECARunner"
init_cfg = dict(type="Pretrained", checkpoint="pretrain/veca_b.pt")
model = dict(
    backbone=dict(_delete_=True, type="VECA", arch="base", init_cfg=init_cfg),
    neck=dict(_delete_=True, type="SimplePyramid", in_channels=768, scales=[2, 1, 0.5], num_outs=5),
)
