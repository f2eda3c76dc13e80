# UperNet with VECA-T from random weights, small enough for a CPU.
_base_ = "../upernet_veca_b_custom.py"

min_validations = None
width = 128
model = dict(
    backbone=dict(
        arch="tiny", patch_size=8, out_indices=(1, 3, 4, 5), drop_path_rate=0.0, init_cfg=None
    ),
    neck=dict(embed_dim=width, rescales=[2, 1, 0.5, 0.25]),
    decode_head=dict(in_channels=[width] * 4, channels=32),
    auxiliary_head=dict(in_channels=width, channels=32),
    test_cfg=dict(_delete_=True, mode="whole"),
)

train_dataloader = val_dataloader = test_dataloader = dict(num_workers=0, persistent_workers=False)
optim_wrapper = dict(optimizer=dict(lr=2e-3), paramwise_cfg=dict(layer_decay_rate=1.0))
