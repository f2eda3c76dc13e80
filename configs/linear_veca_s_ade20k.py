# Linear probe of a frozen VECA-S on ADE20K.
_base_ = "linear_veca_b_ade20k.py"

model = dict(backbone=dict(arch="small", init_cfg=dict(checkpoint="pretrain/veca_s.pt")))
