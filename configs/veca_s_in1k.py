# VECA-S on ImageNet, with DeiT's 300-epoch recipe.
_base_ = "veca_b_in1k.py"

model = dict(backbone=dict(arch="small"), head=dict(in_channels=384))
