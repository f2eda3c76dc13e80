# A CPU-sized example of the raster config, on aerial images of Dubai.
# It starts from random weights.
_base_ = "upernet_veca_b_raster.py"

class_colors = {
    "#3C1098": "building",
    "#8429F6": "land",
    "#6EC1E4": "road",
    "#FEDD3A": "vegetation",
    "#E2A929": "water",
    "other": "ignore",
}
width = 128
loss = dict(_delete_=True, type="WeightedCrossEntropy", class_weight=[1.2, 0.6, 1.5, 1.2, 1.0])
head = dict(channels=32, num_classes=5, dropout_ratio=0)
model = dict(
    data_preprocessor=dict(size=(128, 128)),
    backbone=dict(
        arch="tiny", patch_size=8, out_indices=(1, 3, 4, 5), drop_path_rate=0.0, init_cfg=None
    ),
    neck=dict(embed_dim=width, rescales=[2, 1, 0.5, 0.25]),
    decode_head=dict(head, in_channels=[width] * 4, loss_decode=loss),
    auxiliary_head=None,
)

# There is no color jitter: the images come from one sensor, and color separates the classes.
train_pipeline = [*_base_.train_pipeline[:2], dict(type="PackSegInputs")]
recipe = dict(batch_size=6)
train_dataloader = dict(batch_size=6, num_workers=1, dataset=dict(pipeline=train_pipeline))
val_dataloader = test_dataloader = dict(num_workers=0)

steps = 1000
min_validations = None
train_cfg = dict(max_iters=steps, val_interval=steps)
optim_wrapper = dict(
    optimizer=dict(type="MuonAdamW", lr=2e-3), paramwise_cfg=dict(layer_decay_rate=1.0)
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, by_epoch=False, begin=0, end=50),
    dict(type="PolyLR", power=1.0, by_epoch=False, begin=50, end=steps),
]
