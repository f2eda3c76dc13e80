# Linear probe of a converted ViT-S on Imagenette.
# See docs/convert.md.
_base_ = "linear_veca_t_imagenette.py"

model = dict(backbone=dict(arch="small_plus"), neck=dict(in_channels=384))
