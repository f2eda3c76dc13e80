"""The runner that the commands use, as does any config with `runner_type="VECARunner"`."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mmengine
from mmengine.config import Config, ConfigDict
from mmengine.dist import master_only
from mmengine.logging import MMLogger
from mmengine.model import BaseModel, MMDistributedDataParallel, revert_sync_batchnorm
from mmengine.optim import OptimWrapper
from mmengine.registry import RUNNERS
from mmengine.runner import BaseLoop, Runner
from torch import nn
from torch.utils.data import DataLoader

from mmveca import console
from mmveca.checkpoints.loading import build_state_dict, match_classes
from mmveca.checkpoints.reading import (
    Checkpoint,
    list_resume_candidates,
    read_checkpoint,
    read_first_resumable,
)
from mmveca.checkpoints.sources import list_resumable_checkpoints
from mmveca.checkpoints.writing import convert_to_builtin_types, write_checkpoint
from mmveca.compat import for_mmcv
from mmveca.compat.determinism import use_deterministic_ops
from mmveca.config import replacement
from mmveca.config.resolver import format_config, resolve
from mmveca.config_tree import Options, uses_bf16
from mmveca.data.sets.check import run_quick_check
from mmveca.devices import allow_tf32, check_bf16
from mmveca.engine import distributed, loading, loops, preflight, resume, termination
from mmveca.engine.hooks import list_object_metrics
from mmveca.engine.message_hub import DeferredMessageHub
from mmveca.engine.optim import scale_one_cycle_by_group
from mmveca.engine.preflight import check_same_classes, get_class_names
from mmveca.engine.probes import add_probes, write_probes
from mmveca.engine.work_dir import TakeOverWorkDir, lock_directory
from mmveca.files import write_atomically
from mmveca.heartbeat import announce_stage
from mmveca.nn.runtime import enable_experimental, is_experimental_gpu
from mmveca.paths import StrPath
from mmveca.tasks import get_task
from mmveca.training_state import ACCUMULATION_KEY
from mmveca.wrappers import get_backbone, has_adapter, keep_frozen_weights, unwrap_model


@RUNNERS.register_module()
class VECARunner(Runner):
    """mmengine's `Runner` with preflight checks, strict loading, atomic saving and exact resuming.

    Attributes:
        checkpoint_cache: The checkpoints that a caller has read already, by path.
        is_training: Whether `train` has been called.
    """

    uses_mmveca_hooks = True  # For such a runner, the resolver adds mmveca's hooks and loops.
    optim_wrapper: OptimWrapper
    param_schedulers: Any
    _resume: bool
    _timestamp: str
    _randomness_cfg: Options

    def __init__(self, *args: object, **options: object) -> None:
        self.checkpoint_cache: dict[str, Checkpoint] = {}
        self.is_training = False
        self._pending_resume: tuple[str, Checkpoint] | None = None  # a path and its content
        self._has_resumed = False
        super().__init__(*args, **options)

    @classmethod
    def from_cfg(cls, cfg: Config) -> VECARunner:
        if not isinstance(cfg, Config):
            cfg = Config(cfg)
        cfg = resolve(cfg)
        # Plain assignment would create config keys. Formatting the config with yapf is slow.
        object.__setattr__(cfg, "_format_python_code", False)
        object.__setattr__(cfg, "_resolved_copy", copy.deepcopy(cfg))
        return super().from_cfg(cfg)

    @property
    def resolved_config(self) -> Config:
        """The config as the resolver returned it. mmengine mutates `cfg` as it builds from it."""
        return vars(self.cfg).get("_resolved_copy", self.cfg)

    @property
    def backbone(self) -> Any:
        return get_backbone(self.model)

    @property
    def accumulation_steps(self) -> int:
        """The number of forward passes in one optimizer step."""
        return (self.cfg.get("optim_wrapper") or {}).get("accumulative_counts", 1)

    @property
    def device_batch_size(self) -> int:
        loader = self._train_dataloader
        if isinstance(loader, dict):  # It has not been built yet.
            return loader.get("batch_size") or 1
        return loader.batch_size or 1

    @property
    def effective_batch_size(self) -> int:
        return self.device_batch_size * self.world_size * self.accumulation_steps

    @property
    def _is_compile_requested(self) -> bool:
        return self.cfg.get("compile") not in (None, False)

    def setup_env(self, env_cfg: Options) -> None:
        self.device = distributed.set_up_process(self.launcher, env_cfg)
        self._allows_tf32 = env_cfg.get("tf32", True)
        super().setup_env(env_cfg)
        # Runners that start in the same second would share one logger and one message hub.
        duplicate_count = sum(self._timestamp in name for name in MMLogger._instance_dict)
        if duplicate_count:
            self._timestamp += f"_{duplicate_count + 1}"

    def build_logger(self, *args: object, **options: object) -> MMLogger:
        logger = super().build_logger(*args, **options)
        console.configure_logger(logger, self)
        return logger

    def build_message_hub(self, message_hub: Options | None = None) -> DeferredMessageHub:
        options = {"name": self._experiment_name, **(message_hub or {})}
        return DeferredMessageHub.get_instance(**options)

    def _maybe_compile(self, target: str) -> None:
        """Leave the config's `compile` to a resumable loop, which compiles the model's parts."""
        if not isinstance(self.train_loop, loops.ResumableEpochLoop):
            super()._maybe_compile(target)

    def build_visualizer(self, visualizer: Any = None) -> Any:
        # Visualizers are cached by name, so a second runner would get the first one's.
        if isinstance(visualizer, dict):
            visualizer = {**visualizer, "name": self.experiment_name}
        return super().build_visualizer(visualizer)

    def dump_config(self) -> None:
        """Write the config only if the work directory has none.

        A test, or a run that fails its checks, must not replace an earlier run's config.
        `TakeOverWorkDir` replaces it when training starts.
        """
        if not Path(self.work_dir, Path(self.cfg.filename or "").name).is_file():
            self.write_config()

    @master_only
    def write_config(self) -> None:
        """Write the resolved config to the work directory."""
        name = Path(self.cfg.filename or f"{self.timestamp}.py").name
        with write_atomically(Path(self.work_dir, name)) as partial_path:
            partial_path.write_text(format_config(self.resolved_config), "utf-8")

    @announce_stage("Building the model")
    def build_model(self, model: BaseModel) -> nn.Module:
        model = keep_frozen_weights(super().build_model(model))
        get_task(self.cfg).prepare(model, self.cfg)
        with enable_experimental(self._is_compile_requested):
            if is_experimental_gpu(self.device):
                loading.make_non_blocking(model.data_preprocessor)
        if self.cfg.get("probe_cores"):
            add_probes(model, self.cfg.probe_cores)
        return model

    @announce_stage("Initializing the weights")
    def _init_model_weights(self) -> None:
        if not has_adapter(self.model):
            super()._init_model_weights()
            return
        # An adapter loads its backbone's weights when it is built, and a classifier's `init_cfg`
        # would reinitialize them.
        adapter = unwrap_model(self.model).backbone
        state_dict = copy.deepcopy(adapter.state_dict())
        super()._init_model_weights()
        adapter.load_state_dict(state_dict)

    def wrap_model(self, model_wrapper_cfg: Options | None, model: nn.Module) -> nn.Module:
        is_distributed_on_cpu = self.distributed and distributed.is_cpu_run()
        if model_wrapper_cfg or not is_distributed_on_cpu:
            return super().wrap_model(model_wrapper_cfg, model)
        self.logger.info("SyncBN needs a GPU, so each CPU rank uses BatchNorm on its own batch.")
        return MMDistributedDataParallel(
            module=revert_sync_batchnorm(model),
            broadcast_buffers=False,
            find_unused_parameters=self.cfg.get("find_unused_parameters", False),
        )

    def register_default_hooks(self, hooks: ConfigDict | None = None) -> None:
        """Add mmveca's hooks, which a runner that was built without a config would lack."""
        hook_configs = {}
        for name, hook in replacement.complete_default_hooks(hooks).items():
            # mmengine accepts None, which disables a hook, only for its own default hooks.
            if hook or name not in replacement.EXTRA_HOOK_TYPES:
                hook_configs[name] = hook
        super().register_default_hooks(hook_configs)

    def build_train_loop(self, loop: BaseLoop | ConfigDict) -> BaseLoop:
        """Replace a stock loop type, which a runner that was built without a config may have."""
        if isinstance(loop, dict):
            loop = super().build_train_loop(replacement.replace_loop_type(loop))
            loops.warn_if_not_resumable(loop)
        return loop

    def _build_param_scheduler(self, scheduler: Any, optim_wrapper: OptimWrapper) -> list[Any]:
        schedulers = scheduler if isinstance(scheduler, Sequence) else [scheduler]
        schedulers = [scale_one_cycle_by_group(item, optim_wrapper) for item in schedulers]
        return super()._build_param_scheduler(schedulers, optim_wrapper)

    @announce_stage("Loading the dataset")
    def build_dataloader(
        self, dataloader: ConfigDict, *args: object, **options: object
    ) -> DataLoader[Any]:
        loader = dataloader
        if isinstance(dataloader, dict):
            if dataloader is self._train_dataloader and self.cfg.get("auto_workers"):
                worker_count = loading.choose_worker_count(self.cfg, self.device)
                dataloader = dict(dataloader, num_workers=worker_count)
            dataloader = loading.adapt_loader_config(dataloader, self.device)
            loader = Runner.build_dataloader(dataloader, *args, **options)
            loading.pack_batches(loader, self.device)
        if self.cfg.get("check_data", True):
            run_quick_check(loader.dataset)
        if self.is_training:
            termination.shield_workers(loader)
        return loader

    def train(self) -> nn.Module:
        self.is_training = True
        if uses_bf16(self.cfg):
            check_bf16(self.device)
        for_mmcv.log_fallback_once()
        with (
            lock_directory(self.work_dir),
            allow_tf32(self._allows_tf32),
            use_deterministic_ops(),
            enable_experimental(self._is_compile_requested),
        ):
            self._prepare_resume()
            self.message_hub.update_info(ACCUMULATION_KEY, self.accumulation_steps)
            preflight.check_training(self)
            model = super().train()
            if self.cfg.get("probe_cores"):
                write_probes(self)
        return model

    def test(self) -> dict[str, float]:
        for_mmcv.log_fallback_once()
        preflight.check_testing(self)
        with allow_tf32(self._allows_tf32), use_deterministic_ops():
            return super().test()

    def _prepare_resume(self) -> None:
        """Read the checkpoint to resume from, if any. `load_or_resume` applies it later.

        This must run before the samplers are built, because they take the checkpoint's seed.
        """
        path = None
        checkpoint = None
        candidates = list_resume_candidates(self.cfg)
        if candidates:
            path, checkpoint = read_first_resumable(candidates)
            self._pending_resume = (path, checkpoint)
        resume.check_ranks_resume_together(checkpoint)
        if checkpoint is not None:
            self._restore_seed(checkpoint["meta"]["seed"])
        elif self._resume:
            self.logger.warning(f"{self.work_dir} has no checkpoint to resume: starting at step 0.")
        self._resume = self._pending_resume is not None  # `EMAHook` reads this attribute.
        if self._resume or self._load_from:
            self._skip_pretrained_weights()

        is_continuation = self._has_resumed
        if candidates and self._is_latest_checkpoint(candidates[0]):
            is_continuation = True
        for hook in self.hooks:
            if isinstance(hook, TakeOverWorkDir):
                hook.is_continuation = is_continuation
                hook.resumed_path = path

    def _restore_seed(self, seed: int) -> None:
        if self._randomness_cfg.get("seed") not in (None, seed):
            self.logger.warning(f"The run continues with its own seed, {seed}.")
        self._randomness_cfg = {**self._randomness_cfg, "seed": seed}
        self.set_randomness(**self._randomness_cfg)

    def _skip_pretrained_weights(self) -> None:
        """Mark the encoders as initialized, so that their pretrained files need not exist."""
        for encoder in (self.backbone, getattr(unwrap_model(self.model), "detail", None)):
            if encoder is not None:
                encoder._is_init = True

    def _is_latest_checkpoint(self, path: StrPath) -> bool:
        checkpoints = list_resumable_checkpoints(self.work_dir)
        return bool(checkpoints) and Path(path).resolve() == checkpoints[0].resolve()

    def load_or_resume(self) -> None:
        if self._pending_resume:
            path, checkpoint = self._pending_resume
            self._pending_resume = None
            self._resume_from(checkpoint, path)
        elif self._load_from and not self._has_loaded:
            self.load_checkpoint(self._load_from)

    def resume(self, filename: str, *_args: object, **_options: object) -> None:
        path, checkpoint = read_first_resumable([filename])
        self.optim_wrapper = self.build_optim_wrapper(self.optim_wrapper)
        if self.param_schedulers is not None:
            self.param_schedulers = self.build_param_scheduler(self.param_schedulers)
        self._resume_from(checkpoint, path)

    def load_checkpoint(self, filename: str, *_args: object, **_options: object) -> Checkpoint:
        """Load weights strictly. Only a training run may have heads that the file lacks."""
        checkpoint = self.checkpoint_cache.pop(filename, None) or read_checkpoint(filename)
        self._load_weights(checkpoint, str(filename), allow_new_heads=self.is_training)
        is_test_loop_built = not isinstance(self._test_loop, dict | None)
        if is_test_loop_built and not self.is_training:
            classes = get_class_names(self.test_dataloader.dataset)
            check_same_classes(checkpoint, str(filename), classes)
            # The F1, the report and the overlays use the checkpoint's score threshold, if any.
            dataset_meta = checkpoint.get("meta", {}).get("dataset_meta") or {}
            unwrap_model(self.model).dataset_meta = dataset_meta
            for metric in list_object_metrics(self.test_evaluator):
                metric.fixed_threshold = dataset_meta.get("score_threshold")
        return checkpoint

    def _resume_from(self, checkpoint: Checkpoint, path: str) -> None:
        self._load_weights(checkpoint, path, allow_new_heads=False)
        check_same_classes(checkpoint, path, get_class_names(self.train_dataloader.dataset))
        resume.restore_progress(self, checkpoint, path)
        self._has_resumed = True
        self.logger.info(f"Resumed from {path} at step {self.iter} of {self.max_iters}.")

    def _load_weights(self, checkpoint: Checkpoint, path: str, *, allow_new_heads: bool) -> None:
        model = unwrap_model(self.model)
        if allow_new_heads:
            match_classes(model, checkpoint, path, get_class_names(self.train_dataloader.dataset))
        checkpoint["state_dict"] = build_state_dict(
            model, checkpoint, path, allow_new_heads=allow_new_heads
        )
        self.call_hook("after_load_checkpoint", checkpoint=checkpoint)
        model.load_state_dict(checkpoint["state_dict"])
        self._has_loaded = True

    @master_only
    @announce_stage("Saving a checkpoint")
    def save_checkpoint(
        self,
        out_dir: str,
        filename: str,
        file_client_args: Options | None = None,
        save_optimizer: bool = True,
        save_param_scheduler: bool = True,
        meta: dict[str, int] | None = None,
        by_epoch: bool = True,
        backend_args: Options | None = None,
    ) -> None:
        """Write a checkpoint atomically, unless a loss or a weight is not finite."""
        if isinstance(self._train_loop, loops.ResumableEpochLoop):
            self._train_loop.check_losses(on_all_ranks=False)
        # Hooks save before the loop increments its counter.
        position = dict(epoch=self.epoch, iter=self.iter)
        position["epoch" if by_epoch else "iter"] += 1
        position.update(meta or {})
        checkpoint = resume.build_checkpoint(
            self,
            filename,
            position,
            save_optimizer=save_optimizer,
            save_schedulers=save_param_scheduler,
        )
        if "://" in str(out_dir):  # A write to an object store is atomic already.
            uri = mmengine.fileio.join_path(out_dir, filename, backend_args=backend_args)
            content = convert_to_builtin_types(checkpoint)
            mmengine.runner.save_checkpoint(content, uri, None, backend_args)
        else:
            write_checkpoint(checkpoint, Path(out_dir, filename))
