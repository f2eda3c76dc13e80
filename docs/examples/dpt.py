# mmseg's DPT with a VECA backbone. Its head takes four layers with their class tokens, and no neck.
_base_ = "mmseg::dpt/dpt_vit-b16_8xb2-160k_ade20k-512x512.py"
custom_imports = dict(imports=["mmveca"])
model = dict(
    pretrained=None,
    backbone=dict(
        _delete_=True,
        type="VECA",
        arch="base",
        out_indices=(2, 5, 8, 11),
        output_cls_token=True,
        init_cfg=dict(type="Pretrained", checkpoint="pretrain/veca_b.pt"),
    ),
)
optim_wrapper = dict(
    _delete_=True,
    constructor="VECAOptimConstructor",
    optimizer=dict(type="AdamW", lr=6e-5, weight_decay=0.05),
    paramwise_cfg=dict(layer_decay_rate=0.85),
)
