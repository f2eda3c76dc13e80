# Dense baseline: Mask R-CNN with DINOv3-B on COCO.
_base_ = "mask_rcnn_veca_b_coco.py"

model = dict(
    backbone=dict(
        _delete_=True,
        type="TimmDINOv3",
        drop_path_rate=0.1,
        init_cfg=dict(type="Pretrained", checkpoint="pretrain/dinov3_b.safetensors"),
    )
)
