# UperNet on your own rasters, at their native resolution.
# They can have any size, bit depth and band count. The layout is
# data/custom/{images,annotations}/{train,val}. See docs/own-data.md.
_base_ = "upernet_veca_b_custom.py"

image_bands = None  # 1-based band indices such as [4, 3, 2, 8], or None for all bands
rgb_bands = None  # the red, green and blue bands, which get the pretrained kernels
band_stats = None  # None measures each band's mean and standard deviation on the training set
label_void = None  # a label to ignore besides 255, such as -1
native = dict(context="windows")  # for validation, testing and infer

model = dict(data_preprocessor=dict(mean=None, std=None, bgr_to_rgb=False))

train_pipeline = [
    dict(type="LoadCrop"),  # its size is model.data_preprocessor.size
    dict(type="RandomFlip", prob=0.75, direction=["horizontal", "vertical", "diagonal"]),
    dict(type="JitterPhotos"),  # PhotoMetricDistortion, applied only to 8-bit RGB
    dict(type="PackSegInputs"),
]
train_dataloader = dict(
    sampler=dict(type="AreaSampler"),
    dataset=dict(type="RasterSegDataset", pipeline=train_pipeline),
)
val_dataloader = test_dataloader = dict(
    dataset=dict(type="RasterSegDataset", pipeline=[dict(type="PackScene")])
)
