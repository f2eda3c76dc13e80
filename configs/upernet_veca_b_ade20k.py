# UperNet with VECA-B on ADE20K.
_base_ = ["_base_/upernet.py", "_base_/ade20k_160k.py"]

model = dict(backbone=dict(init_cfg=dict(type="Pretrained", checkpoint="pretrain/veca_b.pt")))
