# UperNet with a light head and VECA-S on ADE20K.
_base_ = "upernet_veca_s_ade20k.py"

model = dict(
    neck=dict(rescales=[2, 1, 0.5, 0.25]),
    decode_head=dict(channels=128),
    auxiliary_head=dict(in_index=1),
)
