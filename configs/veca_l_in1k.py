# VECA-L on ImageNet, with DeiT's 300-epoch recipe.
_base_ = "veca_b_in1k.py"

# Without with_cp, a batch of 128 images per GPU would need 74 GiB in fp32.
model = dict(backbone=dict(arch="large", with_cp=True), head=dict(in_channels=1024))
