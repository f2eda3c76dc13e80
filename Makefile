# Each target sets up what it needs. PYTHON is the interpreter that makes .venv.
PYTHON ?= python3
VENV := .venv
CLASSIC := $(CURDIR)/.venv-classic
PYTEST_ARGS ?= -n 2 --dist worksteal
# Where the GPU tests run. Name your own environment's python to test that.
GPU_PYTHON ?= $(VENV)/bin/python
.PHONY: demo test test-classic test-gpu

demo: $(VENV)/.all
	$(VENV)/bin/mmveca demo

test: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(VENV)/bin/python -m pytest $(PYTEST_ARGS)

test-classic: .venv-classic/.ready
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 "$(CLASSIC)/bin/python" -m pytest -p no:cacheprovider \
		-m "not gpu and not one_stack" $(PYTEST_ARGS)

test-gpu: $(if $(filter $(VENV)/%,$(GPU_PYTHON)),$(VENV)/.dev)
	@$(GPU_PYTHON) -m mmveca doctor --device cuda >/dev/null 2>&1 || \
		{ $(GPU_PYTHON) -m mmveca doctor --device cuda; echo "make test-gpu needs a working GPU." >&2; exit 1; }
	OMP_NUM_THREADS=2 $(GPU_PYTHON) -m pytest -m gpu -n 4 tests/gpu
	$(GPU_PYTHON) tools/benchmark.py --device cuda --amp --out-dir work_dirs/benchmark_gpu \
		--models veca dinov3 swin upernet mask-rcnn --sizes 512 1024 2048
	$(GPU_PYTHON) tools/benchmark.py --device cuda --amp --out-dir work_dirs/benchmark_gpu \
		--config upernet_veca_b_ade20k.py

$(VENV)/.all: EXTRAS := all
$(VENV)/.dev: EXTRAS := all,benchmark,dev,distill,download,export,mim,raster
$(VENV)/.all $(VENV)/.dev: setup.py constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -c constraints.txt -e ".[$(EXTRAS)]"
	@# The OpenCV that mmengine asks for needs libGL, which servers lack.
	$(VENV)/bin/python -c "import cv2" 2>/dev/null || \
		$(VENV)/bin/pip install -c constraints.txt --force-reinstall --no-deps opencv-python-headless
	touch $(VENV)/.all $@

# torch 2.1 with compiled mmcv.
.venv-classic/.ready: setup.py requirements-classic.txt
	@command -v micromamba >/dev/null || \
		{ echo "This needs micromamba: see https://mamba.readthedocs.io" >&2; exit 1; }
	micromamba create -y -q -p "$(CLASSIC)" -c conda-forge python=3.10 'mmcv=2.1.0=cpu*' \
		'pytorch=2.1.*=cpu*' 'torchvision=*=cpu*' 'numpy<2' pip 'setuptools<80'
	"$(CLASSIC)/bin/pip" install -r requirements-classic.txt -e .
	touch $@
