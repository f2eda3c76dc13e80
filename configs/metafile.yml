Collections:
- Name: VECA
  Metadata:
    Architecture:
    - Core-Periphery Attention
    - 2D RoPE
    - SwiGLU
  Paper:
    URL: https://arxiv.org/abs/2605.12491
Models:
- Name: distill_veca_b_in1k
  In Collection: VECA
  Config: configs/distill_veca_b_in1k.py
  Metadata:
    Parameters: 85725089
    FLOPs: 28010643456
    Input Size: 256x256
- Name: distill_veca_b_multires_in1k
  In Collection: VECA
  Config: configs/distill_veca_b_multires_in1k.py
  Metadata:
    Parameters: 85725089
    FLOPs: 28010643456
    Input Size: 256x256
- Name: distill_veca_s_convert
  In Collection: VECA
  Config: configs/distill_veca_s_convert.py
  Metadata:
    Parameters: 28719137
    FLOPs: 7688306688
    Input Size: 224x224
- Name: faster_rcnn_veca_b_custom
  In Collection: VECA
  Config: configs/faster_rcnn_veca_b_custom.py
  Metadata:
    Parameters: 105785979
    FLOPs: 515167804672
    Input Size: 800x1344
- Name: light_veca_b_40k_ade20k
  In Collection: VECA
  Config: configs/light_veca_b_40k_ade20k.py
  Metadata:
    Parameters: 93110989
    FLOPs: 100321689600
    Input Size: 512x512
- Name: light_veca_b_ade20k
  In Collection: VECA
  Config: configs/light_veca_b_ade20k.py
  Metadata:
    Parameters: 93110989
    FLOPs: 100321689600
    Input Size: 512x512
- Name: light_veca_l_40k_ade20k
  In Collection: VECA
  Config: configs/light_veca_l_40k_ade20k.py
  Metadata:
    Parameters: 313530577
    FLOPs: 342855647232
    Input Size: 512x512
- Name: light_veca_l_ade20k
  In Collection: VECA
  Config: configs/light_veca_l_ade20k.py
  Metadata:
    Parameters: 313530577
    FLOPs: 342855647232
    Input Size: 512x512
- Name: light_veca_s_40k_ade20k
  In Collection: VECA
  Config: configs/light_veca_s_40k_ade20k.py
  Metadata:
    Parameters: 25573837
    FLOPs: 27359821824
    Input Size: 512x512
- Name: light_veca_s_ade20k
  In Collection: VECA
  Config: configs/light_veca_s_ade20k.py
  Metadata:
    Parameters: 25573837
    FLOPs: 27359821824
    Input Size: 512x512
- Name: light_veca_t_dubai
  In Collection: VECA
  Config: configs/light_veca_t_dubai.py
  Metadata:
    Parameters: 1457968
    FLOPs: 492085248
    Input Size: 128x128
- Name: linear_veca_b_ade20k
  In Collection: VECA
  Config: configs/linear_veca_b_ade20k.py
  Metadata:
    Parameters: 85841975
    FLOPs: 95623348224
    Input Size: 512x512
- Name: linear_veca_b_context
  In Collection: VECA
  Config: configs/linear_veca_b_context.py
  Metadata:
    Parameters: 85771996
    FLOPs: 95551782912
    Input Size: 512x512
- Name: linear_veca_b_in1k
  In Collection: VECA
  Config: configs/linear_veca_b_in1k.py
  Metadata:
    Parameters: 86494089
    FLOPs: 22738384896
    Input Size: 224x224
- Name: linear_veca_b_nyu
  In Collection: VECA
  Config: configs/linear_veca_b_nyu.py
  Metadata:
    Parameters: 85923489
    FLOPs: 83375456256
    Input Size: 416x544
- Name: linear_veca_b_voc
  In Collection: VECA
  Config: configs/linear_veca_b_voc.py
  Metadata:
    Parameters: 85742774
    FLOPs: 95521898496
    Input Size: 512x512
- Name: linear_veca_l_ade20k
  In Collection: VECA
  Config: configs/linear_veca_l_ade20k.py
  Metadata:
    Parameters: 303351099
    FLOPs: 336120905728
    Input Size: 512x512
- Name: linear_veca_s_ade20k
  In Collection: VECA
  Config: configs/linear_veca_s_ade20k.py
  Metadata:
    Parameters: 21687479
    FLOPs: 24709447680
    Input Size: 512x512
- Name: linear_veca_s_camvid
  In Collection: VECA
  Config: configs/linear_veca_s_camvid.py
  Metadata:
    Parameters: 28724140
    FLOPs: 24729206784
    Input Size: 384x512
- Name: linear_veca_s_imagenette
  In Collection: VECA
  Config: configs/linear_veca_s_imagenette.py
  Metadata:
    Parameters: 28768931
    FLOPs: 3756589312
    Input Size: 128x128
- Name: linear_veca_t_imagenette
  In Collection: VECA
  Config: configs/linear_veca_t_imagenette.py
  Metadata:
    Parameters: 1315213
    FLOPs: 176161024
    Input Size: 128x128
- Name: mask2former_veca_b_ade20k
  In Collection: VECA
  Config: configs/mask2former_veca_b_ade20k.py
  Metadata:
    Parameters: 113143544
    FLOPs: 161179072512
    Input Size: 512x512
- Name: mask2former_veca_b_coco
  In Collection: VECA
  Config: configs/mask2former_veca_b_coco.py
  Metadata:
    Parameters: 111079538
    FLOPs: 609977370624
    Input Size: 1024x1024
- Name: mask2former_veca_l_ade20k
  In Collection: VECA
  Config: configs/mask2former_veca_l_ade20k.py
  Metadata:
    Parameters: 336382204
    FLOPs: 414337660928
    Input Size: 512x512
- Name: mask2former_veca_s_ade20k
  In Collection: VECA
  Config: configs/mask2former_veca_s_ade20k.py
  Metadata:
    Parameters: 43343864
    FLOPs: 77313423360
    Input Size: 512x512
- Name: mask_rcnn_dinov3_b_coco
  In Collection: VECA
  Config: configs/mask_rcnn_dinov3_b_coco.py
  Metadata:
    Parameters: 108745136
    FLOPs: 879471338752
    Input Size: 800x1344
- Name: mask_rcnn_veca_b_3x_coco
  In Collection: VECA
  Config: configs/mask_rcnn_veca_b_3x_coco.py
  Metadata:
    Parameters: 108829009
    FLOPs: 568553020672
    Input Size: 800x1344
- Name: mask_rcnn_veca_b_coco
  In Collection: VECA
  Config: configs/mask_rcnn_veca_b_coco.py
  Metadata:
    Parameters: 108829009
    FLOPs: 568553020672
    Input Size: 800x1344
- Name: mask_rcnn_veca_b_custom
  In Collection: VECA
  Config: configs/mask_rcnn_veca_b_custom.py
  Metadata:
    Parameters: 108409213
    FLOPs: 566588169472
    Input Size: 800x1344
- Name: mask_rcnn_veca_b_lsj_100e_coco
  In Collection: VECA
  Config: configs/mask_rcnn_veca_b_lsj_100e_coco.py
  Metadata:
    Parameters: 110731857
    FLOPs: 722317418496
    Input Size: 1024x1024
- Name: mask_rcnn_veca_l_coco
  In Collection: VECA
  Config: configs/mask_rcnn_veca_l_coco.py
  Metadata:
    Parameters: 328544405
    FLOPs: 1524891655424
    Input Size: 800x1344
- Name: mask_rcnn_veca_s_coco
  In Collection: VECA
  Config: configs/mask_rcnn_veca_s_coco.py
  Metadata:
    Parameters: 42471025
    FLOPs: 276559518976
    Input Size: 800x1344
- Name: mask_rcnn_veca_t_overfit
  In Collection: VECA
  Config: configs/mask_rcnn_veca_t_overfit.py
  Metadata:
    Parameters: 2542146
    FLOPs: 3315452096
    Input Size: 320x320
- Name: upernet_dinov3_b_ade20k
  In Collection: VECA
  Config: configs/upernet_dinov3_b_ade20k.py
  Metadata:
    Parameters: 126864428
    FLOPs: 240312846336
    Input Size: 512x512
- Name: upernet_veca_b_40k_ade20k
  In Collection: VECA
  Config: configs/upernet_veca_b_40k_ade20k.py
  Metadata:
    Parameters: 126948301
    FLOPs: 228299931648
    Input Size: 512x512
- Name: upernet_veca_b_ade20k
  In Collection: VECA
  Config: configs/upernet_veca_b_ade20k.py
  Metadata:
    Parameters: 126948301
    FLOPs: 228299931648
    Input Size: 512x512
- Name: upernet_veca_b_c256_ade20k
  In Collection: VECA
  Config: configs/upernet_veca_b_c256_ade20k.py
  Metadata:
    Parameters: 127096141
    FLOPs: 252990849024
    Input Size: 512x512
- Name: upernet_veca_b_custom
  In Collection: VECA
  Config: configs/upernet_veca_b_custom.py
  Metadata:
    Parameters: 126834341
    FLOPs: 227058417664
    Input Size: 512x512
- Name: upernet_veca_b_fixed64_ade20k
  In Collection: VECA
  Config: configs/upernet_veca_b_fixed64_ade20k.py
  Metadata:
    Parameters: 126948301
    FLOPs: 228299931648
    Input Size: 512x512
- Name: upernet_veca_b_raster
  In Collection: VECA
  Config: configs/upernet_veca_b_raster.py
  Metadata:
    Parameters: 126834341
    FLOPs: 227058417664
    Input Size: 512x512
- Name: upernet_veca_l_40k_ade20k
  In Collection: VECA
  Config: configs/upernet_veca_l_40k_ade20k.py
  Metadata:
    Parameters: 352611793
    FLOPs: 483159572480
    Input Size: 512x512
- Name: upernet_veca_l_ade20k
  In Collection: VECA
  Config: configs/upernet_veca_l_ade20k.py
  Metadata:
    Parameters: 352611793
    FLOPs: 483159572480
    Input Size: 512x512
- Name: upernet_veca_s_40k_ade20k
  In Collection: VECA
  Config: configs/upernet_veca_s_40k_ade20k.py
  Metadata:
    Parameters: 53511373
    FLOPs: 141882703872
    Input Size: 512x512
- Name: upernet_veca_s_ade20k
  In Collection: VECA
  Config: configs/upernet_veca_s_ade20k.py
  Metadata:
    Parameters: 53511373
    FLOPs: 141882703872
    Input Size: 512x512
- Name: upernet_veca_s_camvid
  In Collection: VECA
  Config: configs/upernet_veca_s_camvid.py
  Metadata:
    Parameters: 30221335
    FLOPs: 11134373376
    Input Size: 240x320
- Name: upernet_veca_t_camvid
  In Collection: VECA
  Config: configs/upernet_veca_t_camvid.py
  Metadata:
    Parameters: 1569185
    FLOPs: 585295616
    Input Size: 240x320
- Name: upernet_veca_t_demo
  In Collection: VECA
  Config: configs/upernet_veca_t_demo.py
  Metadata:
    Parameters: 1495127
    FLOPs: 312267520
    Input Size: 96x96
- Name: veca_b_c256_in1k
  In Collection: VECA
  Config: configs/veca_b_c256_in1k.py
  Metadata:
    Parameters: 86641929
    FLOPs: 41568811008
    Input Size: 224x224
- Name: veca_b_custom
  In Collection: VECA
  Config: configs/veca_b_custom.py
  Metadata:
    Parameters: 85726627
    FLOPs: 22737618432
    Input Size: 224x224
- Name: veca_b_in1k
  In Collection: VECA
  Config: configs/veca_b_in1k.py
  Metadata:
    Parameters: 86494089
    FLOPs: 22738384896
    Input Size: 224x224
- Name: veca_l_in1k
  In Collection: VECA
  Config: configs/veca_l_in1k.py
  Metadata:
    Parameters: 304220301
    FLOPs: 80097222656
    Input Size: 224x224
- Name: veca_s_in1k
  In Collection: VECA
  Config: configs/veca_s_in1k.py
  Metadata:
    Parameters: 22013961
    FLOPs: 5848439808
    Input Size: 224x224
