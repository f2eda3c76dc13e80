"""The direction of imports, and the orders in which the package can be imported."""

import ast
import graphlib

from support import REPOSITORY_ROOT, hide_packages_except, one_stack, run_python

from mmveca.compat.for_mmcv import uses_fallback_ops

PACKAGE = REPOSITORY_ROOT / "mmveca"
# A part may import only those after it. The other files at the top serve all of them.
ORDER = """cli research analysis fitting predict engine config tasks inference heads data.sets
    data.labels data.pixels dinov3 backbone compat checkpoints distill weight_files patching nn"""
ENTRY_POINTS = ("", "__main__", "_plugin", "diagnostics")
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts)
    .removesuffix("__init__")
    .strip("."): path
    for path in PACKAGE.rglob("*.py")
}


def iter_imports(module):
    """Yield every dotted name that `module` imports, also in functions and for type checking."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def select_package_modules(names):
    inner = [name.removeprefix("mmveca.") for name in names if name.startswith("mmveca.")]
    return {name if name in MODULES else name.rpartition(".")[0] for name in inner}


def get_layer_index(module):
    parts = ORDER.split()
    return next((n for n, part in enumerate(parts) if f"{module}.".startswith(f"{part}.")), 99)


def test_imports_follow_the_layer_order_and_have_no_cycle():
    packages = {module for module, path in MODULES.items() if path.name == "__init__.py"}
    assert {package for package in packages if get_layer_index(package) == 99} == {"", "data"}
    graph = {module: select_package_modules(iter_imports(module)) for module in MODULES}
    upward = [
        f"{module} imports {other}"
        for module in graph.keys() - set(ENTRY_POINTS)
        for other in graph[module]
        if get_layer_index(other) < get_layer_index(module)
    ]
    assert upward == []
    graphlib.TopologicalSorter(graph).prepare()  # raises, and names the cycle


def test_the_network_imports_no_toolbox():
    modules = [module for module in MODULES if module.startswith(("nn", "patching"))]
    names = {name for module in modules for name in iter_imports(module)}
    assert {name.partition(".")[0] for name in names if name.startswith("mm")} == {"mmveca"}


REGISTERED = {"mmseg": "LinearProbeHead", "mmdet": "Float32BoxMaskRCNN", "mmpretrain": "VECA"}
RUN_IN_FORKS = """
import gc, importlib.util, os, sys
gc.disable()
import torchvision, torch.distributed.optim, scipy.optimize, matplotlib.pyplot
for name in ("timm", "transformers.models.bert.modeling_bert"):  # The toolboxes import these.
    if importlib.util.find_spec(name.partition(".")[0]):
        importlib.import_module(name)
for program in sys.argv[1:]:
    if os.fork() == 0:  # a fresh interpreter, apart from the imports above
        exec(program)
        os._exit(0)
    assert os.wait()[1] == 0, program
"""


def test_mmveca_imports_before_and_after_each_toolbox():
    programs = []
    for toolbox, name in REGISTERED.items():
        registry = f"{toolbox}.registry"
        models = f"{toolbox}.models"
        # Only compiled mmcv can import their models without us.
        toolbox_module = models if toolbox != "mmpretrain" and not uses_fallback_ops() else registry
        check = f"assert all(map({registry}.MODELS.get, {['VECA', name]}))"
        for first in (f"mmveca, {registry}", f"{toolbox_module}, mmveca"):
            programs.append(f"import {first}, {models}; {check}")
    run_python("-c", RUN_IN_FORKS, *programs)


@one_stack
def test_any_part_can_be_the_first_to_be_imported():
    """Each of these imports a library whose import registers a module that needs it."""
    parts = "config.loading tasks engine.loops predict.predictor inference.windows"
    parts += (
        " inference.segmentor data.sets.segmentation data.sets.detection heads.pyramid backbone"
    )
    run_python("-c", RUN_IN_FORKS, *(f"import mmveca.{part}" for part in parts.split()))


@one_stack
def test_the_runner_is_loaded_only_when_it_is_asked_for():
    run_python(
        "-c",
        "import sys, mmveca, mmengine\n"
        "assert not {'mmengine.runner', 'mmveca.engine.runner'} & set(sys.modules)\n"
        "assert mmengine.RUNNERS.get('VECARunner')",
        env=hide_packages_except(),
    )
