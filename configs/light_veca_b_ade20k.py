# UperNet with a light head and VECA-B on ADE20K.
# The head has stride 8 instead of 4, and a quarter of the channels.
_base_ = "upernet_veca_b_ade20k.py"

model = dict(
    neck=dict(rescales=[2, 1, 0.5, 0.25]),
    decode_head=dict(channels=128),
    auxiliary_head=dict(in_index=1),  # the feature map of stride 16, as in UperNet
)
