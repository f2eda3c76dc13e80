# UperNet with VECA-B and up to 256 core tokens on ADE20K.
_base_ = "upernet_veca_b_ade20k.py"

model = dict(
    backbone=dict(
        max_cores=256,
        train_cores=(64, 128, 256),
        init_cfg=dict(checkpoint="pretrain/veca_b_c256.pth"),  # trained by veca_b_c256_in1k.py
    )
)
