# Written by `mmveca fit`. Edit any value, then run fit again, or train on this file.
_base_ = "mmveca::_base_/fit.py"

# the masks' values, of which 255 is unlabelled
class_names = ['sky', 'ground', 'sun', 'house', 'tree', 'pond']
reduce_zero_label = True  # the masks' values, of which 255 is unlabelled
# the layout that was found
train = {'data_root': 'data', 'data_prefix': {'img_path': 'images/train', 'seg_map_path': 'annotations/train'}}
# the folder's own validation set
val = {'data_root': 'data', 'data_prefix': {'img_path': 'images/val', 'seg_map_path': 'annotations/val'}}
scale = 1.0  # the thinnest class is about 3 px thick
crop = 64  # the images' short side is about 48 px, and this is a CPU
native = {}  # small images are predicted by windows of the crop's size
upright = False  # the images' upper and lower halves are alike, so crops are turned
around_classes = 0.33  # the rarest class has 0.48% of the labels
batch = 8  # crops on each device: enough for BatchNorm and for Dice
workers = 0  # processes that read crops for a CPU
cores = [8]  # the numbers of core tokens that it learns to work with
bf16 = False  # whether this CPU has bf16 arithmetic
fused = True  # whether this torch has the faster AdamW
rate = 0.01  # the decoder's. The detail path has half of it
validations = 1  # the last one scores the model that is kept
backbone = {'init_cfg': {'type': 'Pretrained', 'checkpoint': 'converted.pth'}}  # your file
backbone_rate = 1e-05  # a higher one wipes out what the weights know
frozen = -1  # the number of the backbone's layers that do not learn. -1 is none
detail = 'resnet.pth'  # the detail path's weights
randomness = {'seed': 0}  # of the crops and of the new weights
steps = 60  # as you gave it
# `fit` follows this file again if it is asked the same
asked = {'data_root': 'data', 'max_iters': '60', 'pretrained': 'converted.pth', 'seed': '0', 'class_names': "['sky', 'ground', 'sun', 'house', 'tree', 'pond']"}

# The choices above, in mmengine's terms
model = dict(scale=scale, data_preprocessor=dict(size=(crop, crop)), backbone=backbone)
model["backbone"].update(train_cores=cores, active_cores=max(cores), frozen_stages=frozen)
model["detail"] = dict(pretrained=detail)
augment = [dict(type="RandomTurn", upright=upright), dict(type="JitterBands")]
pipeline = [dict(type="LoadCrop", around_classes=around_classes, zoom=1.25), *augment]
pipeline += [dict(type="PackSegInputs")]
train["pipeline"] = pipeline
train_dataloader = dict(batch_size=batch, num_workers=workers, dataset=train)
val_dataloader = test_dataloader = dict(dataset=val)
recipe = dict(batch_size=batch)
optim_wrapper = dict(
    type="Bfloat16OptimWrapper" if bf16 else "OptimWrapper",
    optimizer=dict(lr=rate, fused=fused),
    paramwise_cfg=dict(backbone_lr=backbone_rate, custom_keys={"resnet.": dict(lr_mult=0.5)}),
)
warm_up = max(steps // 20, 2)
train_cfg = dict(max_iters=steps, val_interval=-(-steps // validations))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, by_epoch=False, end=warm_up),
    dict(type="PolyLR", power=1.0, by_epoch=False, begin=warm_up, end=max(steps, warm_up + 1)),
]
default_hooks = dict(checkpoint=dict(interval=-(-steps // 5)))
default_hooks["logger"] = dict(interval=-(-steps // 20))
model["decode_head"] = dict(channels=4)
