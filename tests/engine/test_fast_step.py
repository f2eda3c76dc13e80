"""The training step: no synchronisation, compiled parts, replayed graphs and packed batches."""

import pickle
from pathlib import Path

import pytest
import recorder
import torch
from mmengine.hooks import CheckpointHook, Hook
from mmengine.structures import PixelData
from support import (
    GATHERED_OPTIONS,
    WITHOUT_RANDOMNESS,
    call_cli,
    require_torch,
    run_command,
    run_failing_command,
)
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from mmveca.config.flags import Flags
from mmveca.config.loading import read_config
from mmveca.engine import compiling, jobs, loading, training_graphs
from mmveca.engine.termination import Terminated
from mmveca.errors import DivergedError
from mmveca.nn.runtime import enable_experimental

GATHERED_BACKBONE = {f"model.backbone.{key}": value for key, value in GATHERED_OPTIONS.items()}
SGD = {"optim_wrapper.optimizer": dict(_delete_=True, type="SGD", lr=0.02)}


def train(config, step_count, hooks=(), **options):
    """Return the runner after a run with no scheduler and no validation."""
    options = {"train_cfg.max_iters": step_count, "default_hooks.logger.interval": 7, **options}
    cfg = read_config(config, options)
    cfg.update(param_scheduler=None, val_cfg=None, val_dataloader=None, val_evaluator=None)
    return jobs.train(cfg, Flags(), hooks)


def get_losses(runner):
    return torch.tensor(runner.message_hub.get_scalar("train/loss").data[0])


def read_log(runner):
    return Path(runner.logger.log_file).read_text()


class RecordSynchronisations(TorchDispatchMode):
    """Lists the ops that would wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.op_names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        is_indexing = name in ("index", "index_put", "index_put_")
        has_mask = is_indexing and any(x is not None and x.dtype == torch.bool for x in args[1])
        if has_mask or name in ("_local_scalar_dense", "nonzero", "masked_select", "bincount"):
            self.op_names.append(name)
        return op(*args, **(kwargs or {}))


class WatchSteps(Hook):
    """Records steps 4 to 6. The log has a line after step 3, where the images end, and 7."""

    priority = "HIGHEST"

    def __init__(self, monkeypatch):
        self.mode = RecordSynchronisations()
        self.is_active = False
        tolist = torch.Tensor.tolist

        def record_tolist(tensor):  # it reaches no dispatch mode
            if self.is_active and tensor.is_floating_point():
                self.mode.op_names.append("tolist")
            return tolist(tensor)

        monkeypatch.setattr(torch.Tensor, "tolist", record_tolist)

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter == 3:
            self.mode.__enter__()
        if runner.iter == 6:
            self.mode.__exit__(None, None, None)
        self.is_active = 3 <= runner.iter < 6


@require_torch("2.4")  # AdamW is fused on a CPU from then on
@pytest.mark.parametrize(
    ("options", "is_free"),
    [
        ({}, True),
        (GATHERED_BACKBONE, True),
        ({"model.decode_head.loss_decode.reduction": "sum"}, False),
    ],
    ids=["learned", "gathered", "mmseg's loss"],
)
def test_no_step_synchronises_between_two_log_lines(
    small_config, tmp_path, monkeypatch, options, is_free
):
    config = small_config("seg", tmp_path, plot=True, **options)
    watcher = WatchSteps(monkeypatch)
    runner = train(config, 7, [watcher], **{"optim_wrapper.clip_grad": dict(max_norm=1)})
    assert (watcher.mode.op_names == []) == is_free
    assert "grad_norm: " in read_log(runner)
    curve = runner.message_hub.get_info("curves")["losses"]["loss"]
    assert curve == dict(enumerate(get_losses(runner).tolist(), start=1))


def test_divergence_between_log_lines_is_reported_with_its_step_and_nothing_is_saved(trained):
    options = ["custom_hooks=[{'type': 'Recorder', 'nan_at_step': 2}]", "train_cfg.max_iters=4"]
    options += ["param_scheduler=None", "default_hooks.logger.interval=50"]
    message = run_failing_command(
        "train", trained("seg").config, "--work-dir", "run", "--cfg-options", *options
    )
    assert "not finite at step 2" in message
    assert list(Path("run").glob("*.pth")) == []


def test_a_users_checkpoint_hook_deletes_nothing_after_divergence(trained):
    options = dict(interval=1, by_epoch=False, max_keep_ckpts=1)  # it deletes before it writes
    hooks = [CheckpointHook(**options), recorder.Recorder(nan_at_step=2)]
    with pytest.raises(DivergedError, match="at step 2"):
        train(trained("seg").config, 4, hooks, work_dir="run")
    assert [path.name for path in Path("run").glob("*.pth")] == ["iter_1.pth"]


@require_torch("2.9")
def test_compiled_parts_train_as_the_plain_ones_in_five_graphs(small_config, tmp_path):
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    config = small_config("seg", tmp_path, **WITHOUT_RANDOMNESS, **SGD)
    expected = train(config, 6, compile=False)
    actual = train(config, 6, compile=dict(backend="aot_eager", fullgraph=True))
    assert len(set(actual.message_hub.get_scalar("train/cores").data[0])) > 2
    # The first layer, the others, the neck, and two heads
    assert counters["stats"]["unique_graphs"] == 5
    assert "Compiling failed" not in read_log(actual)
    assert_close(get_losses(actual), get_losses(expected), atol=1e-4, rtol=0)
    assert not any("forward" in vars(module) for module in actual.model.modules())


@require_torch("2.9")
def test_a_run_goes_on_if_compiling_fails_and_resumes_without_it(trained, monkeypatch):
    def fail(_graph, _inputs):
        raise RuntimeError("no C compiler")

    stock_compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda method: stock_compile(method, backend=fail))
    arguments = ["train", trained("seg").config, "--work-dir", "run", "--max-iters", 4, "--resume"]
    stop = "custom_hooks=[{'type': 'Recorder', 'terminate_at': 2}]"
    with pytest.raises(Terminated):
        call_cli(*arguments, "--compile", "--cfg-options", stop)
    assert "Compiling failed, so training goes on" in next(Path("run").glob("*/*.log")).read_text()
    log = run_command("train", "run/config.py", *arguments[2:], "--no-compile")
    assert "at step 2 of 4" in log
    assert "Compiling" not in log


@require_torch("2.9")
@pytest.mark.parametrize(
    ("setting", "device", "step_count", "expected"),
    [
        (None, "cuda", 160_000, True),
        (None, "cuda", 100, False),
        (None, "cpu", 160_000, False),
        (False, "cuda", 160_000, False),
        (True, "cpu", 1, True),
    ],
)
def test_only_long_experimental_runs_on_a_gpu_compile_by_default(
    setting, device, step_count, expected
):
    cfg = dict(compile=setting)
    assert compiling.should_compile(cfg, torch.device(device), step_count) == bool(setting)
    with enable_experimental():
        assert compiling.should_compile(cfg, torch.device(device), step_count) == expected


class SimulatedGraph:
    """Stands for a CUDA graph: capturing changes nothing, and a replay refills one tensor."""

    def __init__(self, function):
        self.function = function
        self.result = torch.empty(0)

    def replay(self):
        values = self.function()
        self.result.resize_(values.shape).copy_(values)


@pytest.fixture
def simulated_graphs(monkeypatch):
    graphs = []

    def capture_graph(function, _pool):
        graphs.append(SimulatedGraph(function))
        return graphs[-1], graphs[-1].result

    monkeypatch.setattr(training_graphs, "capture_graph", capture_graph)
    monkeypatch.setattr(training_graphs, "is_on_supported_gpu", lambda _: True)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    return graphs


@require_torch("2.9")
def test_replayed_gradients_accumulate_as_the_plain_ones(small_config, tmp_path, simulated_graphs):
    options = {"optim_wrapper.accumulative_counts": 4, "model.backbone.train_cores": [8, 64]}
    config = small_config("seg", tmp_path, **WITHOUT_RANDOMNESS, **SGD, **options)
    expected = train(config, 10, cuda_graphs=False)
    actual = train(config, 10, cuda_graphs=True)
    assert len(simulated_graphs) == 2
    assert_close(get_losses(actual), get_losses(expected), atol=1e-5, rtol=0)
    assert_close(actual.model.state_dict(), expected.model.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model.backbone.with_cp": True}, "with_cp=True"),
        ({"model.decode_head.sampler": dict(type="OHEMPixelSampler")}, "more than its tensors"),
    ],
)
def test_graphs_stand_aside_with_the_cause(trained, simulated_graphs, options, cause):
    runner = train(trained("seg").config, 3, cuda_graphs=True, work_dir="run", **options)
    assert cause in read_log(runner).partition("Training runs without CUDA graphs: ")[2]
    assert simulated_graphs == []


def test_a_packed_batch_crosses_from_a_worker_unchanged():
    tensors = [torch.rand(3, 5).T, torch.arange(7), torch.ones(0, 4), torch.tensor(True)]
    sample = dict(inputs=tensors, labels=PixelData(data=torch.arange(6).view(1, 2, 3)), name="a")
    (packed,) = DataLoader([sample], num_workers=1, collate_fn=loading.PackedBatch)
    (actual,) = packed.unpack(packed.buffer)
    assert_close(actual["inputs"], tensors)
    assert_close(actual["labels"].data, sample["labels"].data)
    assert actual["name"] == "a"
    addresses = {x.untyped_storage().data_ptr() for x in (*actual["inputs"], actual["labels"].data)}
    assert len(addresses) == 1


@pytest.mark.parametrize("family", ["seg", "det"])
def test_a_non_blocking_preprocessor_gives_the_same_inputs(trained, family):
    runner = jobs.build_runner(read_config(trained(family).config, dict(work_dir="run")))
    preprocessor = runner.model.data_preprocessor
    batch = pickle.dumps(next(iter(runner.train_dataloader)))
    expected = preprocessor(pickle.loads(batch), True)["inputs"]
    loading.make_non_blocking(preprocessor)
    assert "forward" in vars(preprocessor)
    assert_close(preprocessor(pickle.loads(batch), True)["inputs"], expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("options", "cpu_count", "device", "expected"),
    [
        ({"train_dataloader.batch_size": 16}, 16, "cuda", 14),
        ({"train_dataloader.batch_size": 16}, 16, "cpu", 4),
        ({}, 16, "cuda", 4),
        ({}, 2, "cuda", 2),
        ({"train_dataloader.batch_size": 16, "train_dataloader.num_workers": 4}, 16, "cuda", 4),
    ],
)
def test_the_worker_count_follows_the_machine_unless_it_was_set(
    monkeypatch, options, cpu_count, device, expected
):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cpu_count))
    cfg = read_config("upernet_veca_b_ade20k.py", options)
    assert loading.choose_worker_count(cfg, torch.device(device)) == expected
