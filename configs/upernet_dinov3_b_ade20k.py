# Dense baseline: UperNet with DINOv3-B on ADE20K.
_base_ = "upernet_veca_b_ade20k.py"

model = dict(
    backbone=dict(
        _delete_=True,
        type="TimmDINOv3",
        out_indices=(3, 5, 7, 11),
        drop_path_rate=0.15,
        init_cfg=dict(type="Pretrained", checkpoint="pretrain/dinov3_b.safetensors"),
    )
)
