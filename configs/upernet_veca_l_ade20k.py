# UperNet with VECA-L on ADE20K.
_base_ = "upernet_veca_b_ade20k.py"

width = 1024
model = dict(
    backbone=dict(
        arch="large", out_indices=(7, 11, 15, 23), init_cfg=dict(checkpoint="pretrain/veca_l.pt")
    ),
    neck=dict(embed_dim=width),
    decode_head=dict(in_channels=[width] * 4),
    auxiliary_head=dict(in_channels=width),
)
# With twice as many layers, this decay gives the first layer about its learning rate in Base.
optim_wrapper = dict(paramwise_cfg=dict(layer_decay_rate=0.92))
