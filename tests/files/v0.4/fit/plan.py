# Written by `mmveca fit`. Edit any value, then run fit again, or train on this file.
_base_ = "mmveca::_base_/fit.py"

# the masks' values, of which 255 is unlabelled
class_names = ['class 1', 'class 2', 'class 3', 'class 4', 'class 5', 'class 6']
reduce_zero_label = True  # the masks' values, of which 255 is unlabelled
# 6 image(s), from images/train/
train = {'data_root': 'data', 'data_prefix': {'img_path': 'images/train', 'seg_map_path': 'annotations/train'}, 'ann_file': '../fit/train.txt'}
# 3 image(s), from images/val/
val = {'data_root': 'data', 'data_prefix': {'img_path': 'images/val', 'seg_map_path': 'annotations/val'}, 'ann_file': '../fit/val.txt'}
class_pixels = [7630, 12627, 138, 2695, 2290, 2268]  # as counted in all the labels
scale = 1.0  # the least that keeps every class's thin parts; one is 3 px thick
backbone_zoom = 1  # 2 suits small photos that have thin objects
probe = True  # for a frozen backbone, or finer patches
probe_leads = False  # for a frozen backbone whose last layers know the classes
layers = None  # those that are read. None is an earlier model's, or the usual four
crop = 64  # the images' short side is about 48 px, and this is a CPU
window = [64, 64]  # what the backbone sees at once, where its features are kept
images = None  # it trains on all of them
upright = False  # the images' upper and lower halves are alike, so crops are turned
around_classes = 0.33  # the rarest class has 0.48% of the labels
batch = 8  # crops on each device, as memory allows
frozen_detail = ['conv1', 'bn1', 'layer1']  # these would take a quarter of each step
width = 2  # the decoder's. A narrow one allows more steps
workers = 0  # processes that read crops for a CPU
cores = [64]  # the numbers of core tokens that it learns to work with
bf16 = False  # whether this CPU has bf16 arithmetic
fused = False  # whether this torch has the faster AdamW
rate = 0.01  # the decoder's. The detail path has half of it
checkpoints = 5  # a stopped run resumes from the latest
validations = 1  # the last one scores the model that is kept
# as you gave it
backbone = {'init_cfg': {'type': 'Pretrained', 'checkpoint': 'converted.pth'}}
backbone_rate = 1e-05  # a higher one wipes out what the weights know
frozen = 2  # the layers that do not learn. -1 is none
keep_features = True  # a frozen backbone need see each image only once
detail = 'resnet.pth'  # the detail path's weights
randomness = {'seed': 0}  # of the crops and of the new weights
steps = 60  # as you gave it
# `fit` follows this file again if it is asked the same
asked = {'max_iters': '60', 'pretrained': 'converted.pth', 'data_root': 'data', 'seed': '0'}
data_stamp = '296052c7c4ada5cf'  # and if the images and the labels are as they were

# The choices above, in mmengine's terms
model = dict(scale=scale, backbone=dict(backbone, out_indices=layers), backbone_zoom=backbone_zoom)
model["data_preprocessor"] = dict(size=(crop, crop))
model["backbone"].update(train_cores=cores, active_cores=max(cores), frozen_stages=frozen)
model["detail"] = dict(pretrained=detail, frozen_parts=frozen_detail)
model["decode_head"] = dict(probe=probe, probe_leads=probe_leads, channels=width)
native = dict(window=window, overlap=1 / 16) if keep_features else dict(window=crop)
custom_hooks = [dict(type="KeepFeatures")] if keep_features else []
augment = [dict(type="RandomTurn", upright=upright), dict(type="JitterBands")]
pipeline = [dict(type="LoadCrop", around_classes=around_classes, zoom=1.25), *augment]
pipeline += [dict(type="PackSegInputs", meta_keys=("img_path", "img_shape", "crop", "turn"))]
train.update(pipeline=pipeline, indices=images and list(range(*images)))
train_dataloader = dict(batch_size=batch, num_workers=workers, dataset=train)
val_dataloader = test_dataloader = dict(dataset=val)
recipe = dict(batch_size=batch)
optim_wrapper = dict(
    type="Bfloat16OptimWrapper" if bf16 else "OptimWrapper",
    optimizer=dict(lr=rate, fused=fused),
    paramwise_cfg=dict(backbone_lr=backbone_rate),
)
shares = {"resnet.": dict(lr_mult=0.5), "conv_seg_probe": dict(lr_mult=0.5)}
optim_wrapper["paramwise_cfg"]["custom_keys"] = shares
warm_up = max(steps // 20, 2)
train_cfg = dict(max_iters=steps, val_interval=-(-steps // validations))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, by_epoch=False, end=warm_up),
    dict(type="PolyLR", power=1.0, by_epoch=False, begin=warm_up, end=max(steps, warm_up + 1)),
]
default_hooks = dict(checkpoint=dict(interval=-(-steps // checkpoints)))
default_hooks["logger"] = dict(interval=-(-steps // 20))
