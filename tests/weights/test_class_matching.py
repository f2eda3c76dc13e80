"""`load_from` gives each class the weights that were trained under its name."""

import copy
from pathlib import Path

import pytest
import torch
from detectors import load_example_config, write_small_detector_config
from support import OBJECT_CLASSES, run_command, write_classification_dataset, write_small_config
from torch.testing import assert_close

import mmveca
from mmveca.checkpoints.loading import match_classes
from mmveca.config_tree import iter_nested_dicts
from mmveca.predict.model_builder import build_model

NEW_CLASSES = ["tree", "pond", "sun", "house"]


def build_detector(config, classes):
    cfg = mmveca.load_config(config, {"class_names": classes})
    for node in iter_nested_dicts(cfg.model):
        if "score_thr" in node:
            node.update(score_thr=0.0, max_per_img=1000)
    return build_model(cfg)


def load_matched_weights(model, source_model, classes):
    state = copy.deepcopy(source_model.state_dict())
    checkpoint = dict(state_dict=state, meta=dict(dataset_meta=dict(classes=OBJECT_CLASSES)))
    match_classes(model, checkpoint, "source.pth", classes)
    return checkpoint["state_dict"]


def predict_objects(model, classes):
    """Return the score, box and mask of each class's highest-scoring instance, by class name."""
    from mmdet.structures import DetDataSample

    image = torch.randint(256, (3, 64, 64), generator=torch.Generator().manual_seed(0))
    metainfo = dict(img_shape=(64, 64), ori_shape=(64, 64), scale_factor=(1.0, 1.0))
    with torch.no_grad():
        (output,) = model.test_step(
            dict(inputs=[image], data_samples=[DetDataSample(metainfo=metainfo)])
        )
    instances = output.pred_instances[output.pred_instances.scores.argsort()]
    best_instances = {}
    for index in range(len(instances)):
        instance = instances[index]
        class_name = classes[int(instance.labels)]
        best_instances[class_name] = [instance.scores, instance.bboxes, instance.get("masks")]
    return best_instances


@pytest.mark.parametrize("name", ["mask_rcnn", "retinanet", "dino", "mask2former_veca_b_coco"])
def test_detector_with_reordered_classes_predicts_the_same_objects(name):
    if name == "mask_rcnn":
        config = write_small_config("mask_rcnn_veca_b_custom", Path("small"))
    elif "veca" in name:
        config = write_small_detector_config(name)
    else:
        config = write_small_detector_config(load_example_config(name))
    source_model = build_detector(config, OBJECT_CLASSES)
    with torch.no_grad():
        if name == "dino":  # mmdet leaves this memory uninitialized until `init_weights`.
            source_model.level_embed.zero_()
        for key, parameter in source_model.named_parameters():
            if not key.startswith(("backbone", "neck")):
                parameter.add_(0.03 * torch.randn_like(parameter))
    classes = [*OBJECT_CLASSES[1:], OBJECT_CLASSES[0]]
    model = build_detector(config, classes)
    model.load_state_dict(load_matched_weights(model, source_model, classes))
    expected = predict_objects(source_model, OBJECT_CLASSES)
    assert expected
    assert_close(predict_objects(model, classes), expected, atol=1e-4, rtol=1e-4)


def test_added_class_gets_initial_weights_and_the_background_is_kept():
    config = write_small_config("mask_rcnn_veca_b_custom", Path("small"))
    source_model = build_detector(config, OBJECT_CLASSES)
    model = build_detector(config, NEW_CLASSES)
    state = load_matched_weights(model, source_model, NEW_CLASSES)
    for layer, rows_per_class in (
        ("bbox_head.fc_cls", 1),
        ("bbox_head.fc_reg", 4),
        ("mask_head.conv_logits", 1),
    ):
        key = f"roi_head.{layer}.weight"
        source = source_model.state_dict()[key].split(rows_per_class)
        initial = model.state_dict()[key].split(rows_per_class)
        assert_close(state[key], torch.cat([source[2], initial[1], *source[:2], *source[3:]]))


def test_unused_outputs_of_a_dense_head_do_not_shift_the_classes():
    config = write_small_detector_config(load_example_config("retinanet"))
    source_model = build_detector(config, [*OBJECT_CLASSES, "unused_1", "unused_2", "unused_3"])
    model = build_detector(config, NEW_CLASSES)
    key = "bbox_head.retina_cls.weight"
    actual = load_matched_weights(model, source_model, NEW_CLASSES)[key]
    assert_close(actual[0::4], source_model.state_dict()[key][2::6])


@pytest.mark.parametrize("classes", [["cat", "ant", "bee"], ["cat", "dog"]])
def test_classifier_with_ema_fine_tunes_on_other_classes(trained, classes):
    source = trained("cls")
    checkpoint = torch.load(source.checkpoint)
    assert "ema_state_dict" in checkpoint
    root = write_classification_dataset(Path("data"))
    if "dog" in classes:
        for split in root.iterdir():
            (split / "ant").rename(split / "dog")
            (split / "bee").rename(split / "cat" / "bee")
    options = {"class_names": classes, "optim_wrapper.optimizer.lr": 0.0, "param_scheduler": None}
    config = write_small_config(
        "veca_b_in1k", Path("small"), root, load_from=str(source.checkpoint), **options
    )
    assert "Classes kept from" in run_command("train", config, "--max-iters", 1)
    result = torch.load("small/run/iter_1.pth")
    key = "head.layers.head.weight"
    expected = checkpoint["state_dict"][key][2]
    assert_close(result["state_dict"][key][0], expected)
    assert_close(result["ema_state_dict"][f"module.{key}"][0], expected)
