# UperNet with a converted ViT-S on CamVid.
# See docs/convert.md.
_base_ = "upernet_veca_t_camvid.py"

model = dict(
    backbone=dict(arch="small_plus", out_indices=(3, 5, 7, 11)),
    neck=dict(embed_dim=384),
    decode_head=dict(in_channels=[384] * 4, channels=64),
    auxiliary_head=dict(in_channels=384),
)
optim_wrapper = dict(optimizer=dict(type="AdamW", lr=8e-3))  # a converted backbone uses backbone_lr
