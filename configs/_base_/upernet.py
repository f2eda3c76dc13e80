# UperNet with a VECA backbone and a Feature2Pyramid neck.
_base_ = "mmseg::_base_/models/upernet_mae.py"

width = 768
data_preprocessor = dict(_delete_=True)  # a child config's values here go to the model's
model = dict(
    type="VECASegmentor",
    # At test time, the padding is cropped before the logits are resized.
    data_preprocessor=dict(size=(512, 512), test_cfg=dict(size_divisor=32)),
    backbone=dict(
        _delete_=True,
        type="VECA",
        arch="base",
        active_cores=None,
        out_indices=(3, 5, 7, 11),
        drop_path_rate=0.15,
    ),
    neck=dict(embed_dim=width),
    # type="UPerHead" selects mmseg's head, which has the same weights and results.
    decode_head=dict(type="FastUPerHead", in_channels=[width] * 4, num_classes=150),
    auxiliary_head=dict(in_channels=width, num_classes=150),
    test_cfg=dict(mode="slide", crop_size=(512, 512), stride=(341, 341)),
)
