_base_ = ["upernet_veca_l_ade20k.py", "_base_/light_head.py"]

model = _base_.light_head
model["neck"]["in_channels"] = 1024
