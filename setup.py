import runpy
import shutil
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).parent

# mmcv and mmcv-lite, and the forks of every toolbox, unpack into the same folders. So none of
# them is a plain requirement: installing mmveca must never overwrite what a user already has.
# mmengine is capped because the runner overrides some of its private methods.
STACK = ["torchvision>=0.16", "mmengine>=0.10.7,<0.11", "mmcv-lite>=2.0.1,<2.2", "matplotlib"]
EXTRAS = {
    "seg": [*STACK, "mmsegmentation>=1.2.2,<2", "ftfy", "regex"],  # mmseg omits the last two
    "det": [*STACK, "mmdet>=3.3,<4"],
    "pretrain": [*STACK, "mmpretrain>=1.2,<2"],
    "distill": ["timm>=1.0.20", "transformers>=4.56"],
    "raster": ["pyogrio>=0.8", "rasterio>=1.4", "shapely>=2.1"],
    "download": ["gdown>=7"],
    "export": ["onnx", "onnxruntime", "onnxscript"],
    "benchmark": ["timm>=1.0.20", "matplotlib", "segmentation-models-pytorch>=0.5"],
    "mim": ["openmim>=0.3.9", "setuptools>=77,<81"],  # mim needs pkg_resources
    "dev": ["build", "hypothesis", "mypy", "pytest", "pytest-xdist", "ruff"],
}
EXTRAS["all"] = sorted({*EXTRAS["seg"], *EXTRAS["det"], *EXTRAS["pretrain"], "setuptools>=77,<81"})


class BuildWithMimFolder(build_py):
    """Copies the configs, the tools and the model index to `mmveca/.mim`, where mim looks."""

    def run(self) -> None:
        super().run()
        if getattr(self, "editable_mode", False):
            return
        target = Path(self.build_lib, "mmveca", ".mim")
        shutil.rmtree(target, ignore_errors=True)
        for name in ("configs", "tools"):
            shutil.copytree(
                ROOT / name, target / name, ignore=shutil.ignore_patterns("__pycache__")
            )
        shutil.copy(ROOT / "model-index.yml", target)


setup(
    name="mmveca",
    version=runpy.run_path(str(ROOT / "mmveca" / "version.py"))["__version__"],
    description="VECA, a vision transformer with elastic core attention, for OpenMMLab",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=find_packages(include=["mmveca", "mmveca.*"]),
    package_data={"mmveca": ["py.typed"]},
    install_requires=[
        "hotcoco>=1.3,<2",  # not in "det": those who already have mmdet install no extra
        "huggingface-hub>=0.34",
        "imagehash>=4.3",
        "numpy",
        "packaging",
        "pillow>=9.1",
        "psutil",
        "safetensors",
        "tabulate",
        "tifffile>=2023.7",
        "torch>=2.1",
        "tqdm",
        "wrapt>=1.15",
    ],
    extras_require=EXTRAS,
    entry_points={"console_scripts": ["mmveca = mmveca.cli:main"]},
    cmdclass={"build_py": BuildWithMimFolder},
)
