# UperNet with VECA-S on ADE20K.
_base_ = "upernet_veca_b_ade20k.py"

width = 384
model = dict(
    backbone=dict(arch="small", init_cfg=dict(checkpoint="pretrain/veca_s.pt")),
    neck=dict(embed_dim=width),
    decode_head=dict(in_channels=[width] * 4),
    auxiliary_head=dict(in_channels=width),
)
