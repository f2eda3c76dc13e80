"""The image of labels that `fit` writes shows every class, its name, and the files' names."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw
from support import one_stack, save_image, write_tiff

from mmveca.data.labels.rle import encode_crop
from mmveca.data.pixels.bands import BandStats
from mmveca.data.pixels.rgb import RGBFormat
from mmveca.fitting import preview
from mmveca.fitting.classification import preview as classification_preview
from mmveca.fitting.flags import FitFlags
from mmveca.fitting.job import FitJob
from mmveca.fitting.objects import preview as object_preview
from mmveca.tasks.drawing import generate_palette

pytestmark = one_stack
PREVIEW_PATH = Path("labels.jpg")


@pytest.fixture
def tiles(monkeypatch):
    """The tiles of the preview that a test writes."""
    recorded_tiles = []
    write_grid = preview.write_grid

    def write_and_record(tiles, *arguments):
        recorded_tiles.extend(tiles)
        write_grid(tiles, *arguments)

    monkeypatch.setattr(preview, "write_grid", write_and_record)
    return recorded_tiles


@pytest.fixture
def texts(monkeypatch):
    """The texts that a test draws."""
    recorded_texts = []
    draw_text = ImageDraw.ImageDraw.text

    def draw_and_record(canvas, origin, text, *arguments, **options):
        recorded_texts.append(text)
        draw_text(canvas, origin, text, *arguments, **options)

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", draw_and_record)
    return recorded_texts


def find_color_box(tile, color):
    """Return the box of the pixels that have exactly `color`, as x1, y1, x2, y2."""
    rows, columns = np.nonzero((tile.pixels == color).all(axis=2))
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def build_content(file_name, annotations, class_names=("a", "b")):
    return dict(
        images=[dict(id=1, file_name=file_name)],
        categories=[dict(id=10 + label, name=name) for label, name in enumerate(class_names)],
        annotations=[dict(annotation, image_id=1) for annotation in annotations],
    )


def test_a_rare_class_in_the_corner_of_a_large_mask_gets_a_tile(tiles, texts):
    Path("d/images").mkdir(parents=True)
    for index in range(10):
        size = (64, 2600) if index == 8 else (32, 32)  # No evenly spaced tile shows image 8.
        mask = np.zeros(size, np.uint8)
        mask[:16] = 1
        if index == 8:
            mask[-2:, -2:] = 2
        save_image(np.full((*size, 3), 128, np.uint8), Path(f"d/images/é{index}.png"))
        save_image(mask, Path(f"d/masks/é{index}.png"))
    options = dict(class_names=["ground", "sky", "дом", "unused"])
    recipe = FitJob(FitFlags("d", task="semantic", options=options)).recipe
    recipe.analyze_labels()
    recipe.summarize_labels(PREVIEW_PATH)
    assert len(tiles) == 9
    assert tiles[-1].captions == ["é8.png", "192 x 64 px at x=2408, y=0"]
    color = recipe._dataset.metainfo["palette"][2]
    assert find_color_box(tiles[-1], color) == [380, 124, 384, 128]
    assert {"é0.png", "é8.png", "2: дом", "3: unused (none in training)"} <= set(texts)


@pytest.mark.parametrize(
    "segmentation",
    [
        None,
        [[20, 10, 50, 10, 50, 30, 20, 30]],
        encode_crop(np.ones((20, 30), bool), (20, 10), 48, 96),
    ],
    ids=["box", "polygon", "rle"],
)
def test_an_outline_is_in_place_and_visible_on_its_own_color(tiles, segmentation):
    color = generate_palette(2)[1]
    save_image(np.full((48, 96, 3), color), Path("d/sub/1.png"))
    save_image(np.zeros((48, 96, 3), np.uint8), Path("d/sub/2.png"))
    annotation = dict(category_id=11, bbox=[20, 10, 30, 20], segmentation=segmentation)
    for file_name in ("sub/1.png", "sub/2.png"):
        content = build_content(file_name, [annotation])
        object_preview.write_preview(content, ["a", "b"], "d", RGBFormat(), PREVIEW_PATH)
    assert np.abs(tiles[0].pixels.astype(int) - color).max() > 100
    assert find_color_box(tiles[1], color) == pytest.approx([80, 40, 200, 120], abs=1)


def test_small_objects_in_a_multiband_raster_are_shown_in_windows(tiles):
    write_tiff(Path("scene.tif"), np.ones((5, 1200, 1200), np.uint16))
    stats = BandStats([1, 2, 3, 4, 5], 5, "uint16", [1.0] * 5, [1.0] * 5, rgb=[])
    annotations = [dict(category_id=10, bbox=[10 * index, 20, 4, 4]) for index in range(1, 4)]
    annotations.append(dict(category_id=11, bbox=[1195, 1195, 4, 4]))
    content = build_content("scene.tif", annotations)
    object_preview.write_preview(content, ["a", "b"], ".", stats, PREVIEW_PATH)
    assert [list(tile.positions) for tile in tiles] == [[0], [1]]
    assert find_color_box(tiles[1], generate_palette(2)[1]) == [364, 364, 380, 380]
    rows = object_preview.format_class_table(content, ["b", "a", "c"]).splitlines()[2:]
    assert [" ".join(row.split()) for row in rows] == ["b 1 1 4 x 4", "a 3 1 4 x 4", "c 0 0 -"]


def test_each_of_150_classes_has_a_tile_and_a_legend_entry(tiles, texts):
    path = str(save_image(np.zeros((8, 32), np.uint8), Path("1.png")))
    class_names = [f"class {label}" for label in range(150)]
    image_paths = {f"{name}/1": path for name in class_names}
    classification_preview.write_preview(image_paths, class_names, RGBFormat(), PREVIEW_PATH)
    assert [tile.captions for tile in tiles] == [["1.png", name] for name in class_names]
    assert {f"{label}: class {label}" for label in range(150)} <= set(texts)
    assert Image.open(PREVIEW_PATH).width < 3000


def test_characters_that_no_font_has_are_escaped():
    assert preview.select_font("Ωé")[0] == "Ωé"
    assert preview.select_font("é\n\udcff\U0010fff0")[0] == r"é\n\udcff\U0010fff0"
