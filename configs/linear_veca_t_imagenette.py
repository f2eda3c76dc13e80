# A linear probe on VECA-Tiny for Imagenette at 128 px.
# The backbone has random weights unless --pretrained names others.
_base_ = "linear_veca_b_in1k.py"

class_names = None
model = dict(
    backbone=dict(arch="tiny", init_cfg=None),
    # The neck is linear at test time. Its BatchNorm lets one schedule fit features of any scale.
    neck=dict(_delete_=True, type="LinearNeck", in_channels=128, out_channels=128),
    head=dict(in_channels=128, num_classes=None),
)
data_preprocessor = dict(num_classes=None)

load, resize, crop, pack = _base_.test_pipeline
resize = dict(resize, scale=144)
test_pipeline = [load, resize, dict(crop, crop_size=128), pack]
augment = [dict(type="RandomCrop", crop_size=128), dict(type="RandomFlip", prob=0.5)]


def loader(pipeline):
    dataset = dict(type="CheckedImageFolder", data_root="data/imagenette", pipeline=pipeline)
    return dict(batch_size=25, num_workers=0, dataset=dataset)


recipe = dict(_delete_=True, batch_size=25)
auto_scale_lr = dict(base_batch_size=25)
train_dataloader = dict(loader([load, resize, *augment, pack]), drop_last=True)
val_dataloader = test_dataloader = loader(test_pipeline)

train_cfg = dict(max_epochs=2)
optim_wrapper = dict(optimizer=dict(lr=1e-2))
param_scheduler = [dict(type="CosineAnnealingLR", end=2, convert_to_iter_based=True)]
