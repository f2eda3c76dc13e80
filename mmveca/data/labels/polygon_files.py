"""Readers of labeled polygons: GeoJSON, shapefile, GeoPackage, COCO, labelme and YOLO."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mmveca.config_tree import Options
from mmveca.console import warn_once
from mmveca.data.labels import yolo
from mmveca.data.labels.class_lists import find_class_list
from mmveca.data.labels.coco import BoxLabelError, get_category_name, read_coco
from mmveca.data.labels.file_cache import compute_file_version
from mmveca.data.labels.geometry import convert_coco_segmentation, convert_labelme_shape
from mmveca.data.labels.image_names import group_by_basename
from mmveca.data.pixels.georeference import LONGITUDE_LATITUDE
from mmveca.data.pixels.listing import normalize_name, read_json
from mmveca.data.pixels.reading_options import ReadingOptions
from mmveca.errors import DataError, format_truncated_list, import_optional, suggest_close_match

if TYPE_CHECKING:
    from rasterio.crs import CRS
    from shapely import STRtree

VECTOR_SUFFIXES = (".shp", ".gpkg", ".fgb")
POLYGON_SUFFIXES = (".geojson", ".json", ".txt", *VECTOR_SUFFIXES)
CLASS_FIELDS = ("classification", "class", "label", "name")  # in order of precedence
ID_FIELDS = {"id", "fid"}
NO_CLASS = ...  # the class of every polygon in a file that has no class attribute
IGNORED_CLASS_NAMES = ("ignore", "__ignore__", "Ignore*")  # of mmveca, labelme and QuPath
QUPATH_FIELDS = {"objectType", "object_type", "isLocked"}
QUPATH_REGION_CLASS = "Region*"  # marks a region of interest, and labels nothing
UNNAMED_IMAGE = ""  # the key in `image_sizes` of a file that describes one image
MIN_OCCLUDED_FRACTION = 0.9  # of a polygon's area, from which it is drawn over its occluders
# Parsing a malformed file can raise any of these.
PARSE_ERRORS = (LookupError, TypeError, ValueError, AttributeError, OSError, RecursionError)


class PolygonSelection(NamedTuple):
    """The config's `label_field` and `label_layer`."""

    field: Any = None
    layers: tuple[str, ...] = ()

    @classmethod
    def from_options(cls, reading: ReadingOptions) -> PolygonSelection:
        """Build the selection from the reading options. `label_layer` is a name or a list."""
        layers = np.ravel(reading.label_layer or []).tolist()
        return cls(reading.label_field, tuple(map(str, layers)))


@dataclass
class PolygonFile:
    """The polygons of one file.

    Attributes:
        shapes: An array of shapely geometries, with None for those that have no area.
        classes: Each polygon's class: a name, a number, `NO_CLASS`, or None if it is unset.
        units: "pixels", "fractions" of the image size, or "map" coordinates. GeoJSON without a CRS
            has "auto": longitude and latitude if the image has a CRS, and otherwise pixels.
        images: In a file that labels many images, each polygon's image name.
        image_sizes: The height and width that the file declares, by image name.
        guessed_field: The attribute that provides `classes`, unless `label_field` named it.
        group_ids: labelme's `group_id` by polygon index, for the polygons that have one.
    """

    path: str
    shapes: Any
    classes: list[Any]
    units: str = "pixels"
    crs: CRS | None = None
    images: list[str] | None = None
    image_sizes: dict[str, tuple[int, int]] = field(default_factory=dict)
    guessed_field: str | None = None
    group_ids: dict[int, Any] = field(default_factory=dict)
    _drawing_ranks: dict[str | None, np.ndarray] = field(default_factory=dict)

    @cached_property
    def spatial_index(self) -> STRtree:
        import shapely

        return shapely.STRtree(self.shapes)

    @cached_property
    def indices_by_image(self) -> dict[str, list[int]]:
        indices: dict[str, list[int]] = {name: [] for name in self.image_sizes}
        for index, name in enumerate(self.images or ()):
            indices[name].append(index)
        return indices

    @cached_property
    def image_names_by_basename(self) -> dict[str, list[str]]:
        return group_by_basename(self.image_sizes)

    def format_label_field_advice(self) -> str:
        """Return advice to append to a message, or "" if the class attribute was not guessed."""
        if self.guessed_field is None:
            return ""
        return (
            f" The classes come from the attribute {self.guessed_field!r}. Name the right one in "
            "label_field, or if all polygons are of one class, add --cfg-options label_field=False"
        )

    def get_drawing_ranks(self, image_name: str | None) -> np.ndarray:
        """Return the sort keys for drawing the polygons of `image_name`, or all if it is None."""
        if image_name not in self._drawing_ranks:
            if image_name is None:
                indices = list(range(len(self.classes)))
            else:
                indices = self.indices_by_image[image_name]
            classes = np.array([str(self.classes[index]) for index in indices])
            self._drawing_ranks[image_name] = _compute_drawing_ranks(self.shapes[indices], classes)
        return self._drawing_ranks[image_name]


def _compute_drawing_ranks(shapes: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Rank polygons in file order, but rank an occluded one directly after its occluders.

    An occluder is a larger, later polygon of another class that is not ignored.
    """
    import shapely

    ranks = np.arange(len(classes), dtype=float)
    if len(set(classes)) < 2:
        return ranks
    shapes = shapely.make_valid(shapes)
    areas = shapely.area(shapes)
    # These are the indices of all intersecting pairs, sorted by `lower`.
    lower, upper = shapely.STRtree(shapes).query(shapes, "intersects")
    occludes = (upper > lower) & (areas[upper] > areas[lower]) & (areas[lower] > 0)
    occludes &= (classes[upper] != classes[lower]) & ~np.isin(classes[upper], IGNORED_CLASS_NAMES)
    occluded_indices, group_starts = np.unique(lower[occludes], return_index=True)
    occluder_groups = np.split(upper[occludes], group_starts[1:])
    for index, occluders in zip(occluded_indices, occluder_groups, strict=False):
        occluded_part = shapely.union_all(shapely.intersection(shapes[occluders], shapes[index]))
        if occluded_part.area >= MIN_OCCLUDED_FRACTION * areas[index]:
            # The fractional part draws smaller polygons later.
            ranks[index] = occluders.max() + 1 - areas[index] / areas[occluders].max()
    return ranks


def is_polygon_file(path: str) -> bool:
    """Return whether `path` has the suffix of a polygon format."""
    return path.lower().endswith(POLYGON_SUFFIXES)


def is_mostly_empty(values: Sequence[object]) -> bool:
    """Return whether more than half of an attribute's `values` are unset or NaN."""
    empty_count = sum(value in (None, "", NO_CLASS) or value != value for value in values)
    return 2 * empty_count > len(values)


def read_polygon_file(path: str, selection: PolygonSelection | None = None) -> PolygonFile:
    """Read a polygon file of any supported format. The result is cached, so do not modify it."""
    return _read_cached(path, selection or PolygonSelection(), compute_file_version(path))


@lru_cache(maxsize=32)
def _read_cached(path: str, selection: PolygonSelection, *_cache_key: object) -> PolygonFile:
    shapely = import_optional("shapely", f"Reading {path}", extra="raster")
    import_optional("rasterio", f"Reading {path}", extra="raster")
    try:
        polygon_file = _read_by_format(path, selection)
    except DataError:  # a subclass of `ValueError`, which already has a specific message
        raise
    except (*PARSE_ERRORS, shapely.errors.ShapelyError) as error:
        raise DataError(f"{path} has a damaged polygon ({error!r}). Export it again.") from None
    shapes = np.fromiter(polygon_file.shapes, object, len(polygon_file.classes))
    if not np.isfinite(shapely.get_coordinates(shapes)).all():
        raise DataError(f"{path} has a coordinate that is not a number. Export it again.")
    has_no_area = (shapely.get_dimensions(shapes) != 2) | shapely.is_empty(shapes)
    if has_no_area.any():
        warn_once(
            f"In {path}, {has_no_area.sum():,} shape(s) such as points or lines have no area to "
            "label."
        )
    shapes[has_no_area] = None
    polygon_file.shapes = shapes
    return polygon_file


def _read_by_format(path: str, selection: PolygonSelection) -> PolygonFile:
    if path.lower().endswith(VECTOR_SUFFIXES):
        return _read_vector_file(path, selection)
    if path.lower().endswith(".txt"):
        return _read_yolo_polygons(path)
    content = read_json(path)
    if isinstance(content, list):  # QuPath writes a bare list of features
        return _parse_geojson(path, dict(features=content), selection.field)
    if content.get("type") in ("Feature", "FeatureCollection"):
        return _parse_geojson(path, content, selection.field)
    if "shapes" in content:
        return _parse_labelme(path, content)
    if "images" in content:
        return _read_coco_polygons(path)
    raise DataError(f"{path} is not a GeoJSON, labelme or COCO file. Export it as one of those.")


def _read_vector_file(path: str, selection: PolygonSelection) -> PolygonFile:
    """Read the selected layers of a shapefile, a GeoPackage or a FlatGeobuf file."""
    import shapely
    from rasterio.crs import CRS

    pyogrio = import_optional("pyogrio", f"Reading {path}", extra="raster")
    polygon_file = PolygonFile(path, shapes=[], classes=[], units="map")
    crs_names = set()
    try:
        layers = [str(name) for name, geometry_type in pyogrio.list_layers(path) if geometry_type]
        for layer in _select_layers(path, layers, selection.layers):
            metadata, _, geometries, columns = pyogrio.raw.read(path, layer=layer, force_2d=True)
            attributes = {
                name: column.tolist()
                for name, column in zip(metadata["fields"], columns, strict=True)
            }
            class_field = _select_class_field(path, attributes, selection.field)
            polygon_file.shapes += list(shapely.from_wkb(geometries, on_invalid="fix"))
            if class_field:
                polygon_file.classes += attributes[class_field]
            else:
                polygon_file.classes += [NO_CLASS] * len(geometries)
            if not selection.field:
                polygon_file.guessed_field = class_field
            crs_names.add(metadata["crs"])
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
        raise DataError(
            f"{path} cannot be read ({error}). Copy it again, together with its sidecar files."
        ) from None
    if len(crs_names) > 1:
        raise DataError(f"The layers of {path} differ in their CRS. Reproject them to one CRS.")
    crs_name = next(iter(crs_names), None)
    if crs_name:
        polygon_file.crs = CRS.from_user_input(crs_name)
    return polygon_file


def _select_layers(path: str, layers: list[str], label_layers: Sequence[str]) -> Sequence[str]:
    """Return the layers to read: `label_layers` if there are any, else the file's only layer."""
    has_unknown_layer = not set(label_layers) <= set(layers)
    is_ambiguous = len(layers) > 1 and not label_layers
    if has_unknown_layer or is_ambiguous:
        raise DataError(
            f"{path} has the layer(s) {format_truncated_list(layers, 12)}. Name the one that holds "
            f"the labels, as in --cfg-options label_layer={layers[0]}, or a list of them."
        )
    return label_layers or layers


def _select_class_field(
    path: str, attributes: dict[str, list[Any]], label_field: Any
) -> str | None:
    """Return the attribute that holds the classes, or None if all polygons are of one class."""
    if label_field is False:
        return None
    names = list(attributes)
    if label_field is not None:
        if label_field not in names:
            raise DataError(
                f"{path} has no attribute {label_field!r}, only "
                f"{format_truncated_list(names, 12) or 'geometry'}."
                f"{suggest_close_match(label_field, names)} Correct label_field."
            )
        return label_field
    names_by_lowercase = {name.lower(): name for name in names}
    candidates = [names_by_lowercase[name] for name in CLASS_FIELDS if name in names_by_lowercase]
    if not candidates and names_by_lowercase.keys() - ID_FIELDS:
        raise DataError(
            f"It is unclear which attribute of {path} is the class: it has "
            f"{format_truncated_list(names, 12)}. Name it in label_field, or set label_field=False "
            "if all its polygons are of one class."
        )
    for name in candidates:
        if not is_mostly_empty(attributes[name]):
            return name
    return None


def _parse_geojson(path: str, content: Options, label_field: Any) -> PolygonFile:
    """Parse a `FeatureCollection` or a single `Feature`."""
    import shapely.geometry
    from rasterio.crs import CRS

    features = content.get("features", [content])
    attributes = _collect_geojson_attributes(features)
    is_qupath = bool(QUPATH_FIELDS & attributes.keys())
    class_field = None
    if is_qupath and label_field is None:
        class_field = "classification"
    elif features:
        class_field = _select_class_field(path, attributes, label_field)

    polygon_file = PolygonFile(path, shapes=[], classes=[], units="auto")
    for feature in features:
        class_value = _get_geojson_class(feature, class_field)
        if class_value != QUPATH_REGION_CLASS:
            geometry = feature.get("geometry")
            polygon_file.shapes.append(geometry and shapely.geometry.shape(geometry))
            polygon_file.classes.append(class_value)
    if not label_field:
        polygon_file.guessed_field = class_field

    crs_properties = (content.get("crs") or {}).get("properties") or {}
    crs_name = crs_properties.get("name")
    polygon_file.crs = CRS.from_user_input(crs_name or LONGITUDE_LATITUDE)
    if crs_name:
        polygon_file.units = "map"
    elif is_qupath:
        polygon_file.units = "pixels"
    return polygon_file


def _collect_geojson_attributes(features: Sequence[Options]) -> dict[str, list[Any]]:
    """Return each property's values by name, with None where a feature lacks the property."""
    attributes: dict[str, list[Any]] = {}
    for index, feature in enumerate(features):
        for name, value in (feature.get("properties") or {}).items():
            if name not in attributes:
                attributes[name] = [None] * len(features)
            attributes[name][index] = value
    return attributes


def _get_geojson_class(feature: Options, class_field: str | None) -> Any:
    if not class_field:
        return NO_CLASS
    value = (feature.get("properties") or {}).get(class_field)
    if isinstance(value, dict):  # QuPath's classification, with `names` for a derived class
        return value.get("name") or ": ".join(value.get("names", ())) or None
    return value


def _parse_labelme(path: str, content: Options) -> PolygonFile:
    shapes = [convert_labelme_shape(shape) for shape in content["shapes"]]
    classes = [shape["label"] for shape in content["shapes"]]
    image_sizes = {}
    if content.get("imageHeight") and content.get("imageWidth"):
        image_sizes[UNNAMED_IMAGE] = (int(content["imageHeight"]), int(content["imageWidth"]))
    group_ids = {}
    for index, shape in enumerate(content["shapes"]):
        if shape.get("group_id") is not None:
            group_ids[index] = str(shape["group_id"])
    return PolygonFile(path, shapes, classes, image_sizes=image_sizes, group_ids=group_ids)


def _read_coco_polygons(path: str) -> PolygonFile:
    content = read_coco(path)
    annotations = content["annotations"]
    if not all(annotation.get("segmentation") for annotation in annotations):
        raise BoxLabelError(
            f"{path} has boxes without a segmentation, which label no pixels. Export it with "
            "masks, or train a detector with mmveca fit --task boxes."
        )
    for cause, count in content["dropped_counts"].items():
        warn_once(f"In {path}, {count:,} {cause} are dropped.")
    names = {category["id"]: get_category_name(category) for category in content["categories"]}
    image_names = {}
    image_sizes = {}
    for image in content["images"]:
        image_name = normalize_name(image["file_name"])
        image_names[image["id"]] = image_name
        image_sizes[image_name] = (image["height"], image["width"])
    return PolygonFile(
        path,
        shapes=[convert_coco_segmentation(entry["segmentation"]) for entry in annotations],
        classes=[names[entry["category_id"]] for entry in annotations],
        images=[image_names[entry["image_id"]] for entry in annotations],
        image_sizes=image_sizes,
    )


def _read_yolo_polygons(path: str) -> PolygonFile:
    """Read a YOLO file. Its classes are names if the dataset has a class list, else indices."""
    import shapely

    objects = yolo.read_objects(path)
    class_list = find_class_list(os.path.dirname(path))
    if any(yolo_object.polygon is None for yolo_object in objects):
        raise BoxLabelError(
            f"{path} has YOLO boxes or poses, which label no pixels. Export polygons, or train a "
            "detector with mmveca fit --task boxes or with faster_rcnn_veca_b_custom.py."
        )
    shapes = [shapely.Polygon(yolo_object.polygon) for yolo_object in objects]
    classes: list[Any] = [yolo_object.class_index for yolo_object in objects]
    if class_list is not None:
        classes = [class_list.get_name(class_index, path) for class_index in classes]
    return PolygonFile(path, shapes, classes, units="fractions")
