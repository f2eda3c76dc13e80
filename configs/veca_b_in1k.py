# VECA-B on ImageNet, with DeiT's 300-epoch recipe.
_base_ = "_base_/imagenet_300e.py"

model = dict(backbone=dict(arch="base"), head=dict(in_channels=768))
