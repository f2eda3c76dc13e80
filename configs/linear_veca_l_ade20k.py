# Linear probe of a frozen VECA-L on ADE20K.
_base_ = "linear_veca_b_ade20k.py"

model = dict(backbone=dict(arch="large", init_cfg=dict(checkpoint="pretrain/veca_l.pt")))
