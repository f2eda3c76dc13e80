# mmseg's UperNet with a VECA backbone. Its head takes strides 4 to 32.
_base_ = "mmseg::upernet/upernet_r50_4xb4-160k_ade20k-512x512.py"
custom_imports = dict(imports=["mmveca"])
model = dict(
    pretrained=None,
    backbone=dict(
        _delete_=True,
        type="VECA",
        arch="base",
        out_indices=(3, 5, 7, 11),
        init_cfg=dict(type="Pretrained", checkpoint="pretrain/veca_b.pt"),
    ),
    neck=dict(type="Feature2Pyramid", embed_dim=768, rescales=[4, 2, 1, 0.5]),
    decode_head=dict(in_channels=[768] * 4),
    auxiliary_head=dict(in_channels=768),
)
optim_wrapper = dict(
    _delete_=True,
    constructor="VECAOptimConstructor",
    optimizer=dict(type="AdamW", lr=6e-5, weight_decay=0.05),
    paramwise_cfg=dict(layer_decay_rate=0.85),
)
