"""Lets a Lightning `Trainer` save and resume sharded tables. It needs the package `lightning`."""

import fnmatch
import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Trainer, strategies
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.optim import Optimizer

from distembed import files
from distembed.checkpoint import load, manifest, save
from distembed.checkpoint.data_files import locate_checkpoint
from distembed.checkpoint.reader import CheckpointReader
from distembed.errors import CheckpointError
from distembed.files import PathOrUrl

__all__ = ["DDPStrategy"]

_FOLDER = "distembed_folder"  # in a loaded checkpoint: where its model and optimizers are
_LOADERS = "combined_loader"  # in the state of Lightning's fit loop


class _TrainerState:
    """Lightning's loops, callbacks, schedulers and hyperparameters, as the bytes that it would have written.

    They are saved as one more object in our checkpoint, so that they and the model are of the same step.
    """

    def __init__(self, pickled: bytes = b"") -> None:
        self.pickled = pickled

    def state_dict(self) -> dict[str, np.ndarray]:
        return {"pickled": np.frombuffer(self.pickled, np.uint8)}

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        self.pickled = state["pickled"].tobytes()


class _LoaderState(_TrainerState):
    """This rank's positions of stateful data loaders. Lightning alone would give every rank rank 0's."""


def _pickle(value: object) -> bytes:
    """Returns the bytes that `torch.save` writes for a value."""
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def _fit_loop_state(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fit loop's state inside a Lightning checkpoint, or an empty dict."""
    return checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})


def _will_resume_loaders(trainer: Trainer, checkpoint: Mapping[str, Any]) -> bool:
    """Returns whether Lightning will restore the loaders' positions: mid-epoch, or with `max_steps`."""
    epoch = checkpoint["loops"]["fit_loop"]["epoch_progress"]["current"]
    unfinished = not epoch["ready"] == epoch["started"] == epoch["processed"]
    return trainer.state.fn == TrainerFn.FITTING and (unfinished or trainer.max_steps != -1)


class _StaysOnDevice(strategies.Strategy):
    """Overrides `Strategy.teardown`, which Lightning's `DDPStrategy.teardown` calls last."""

    def teardown(self) -> None:
        """Tears down as Lightning does, but without the move to the CPU, which sharded tables refuse."""
        self.precision_plugin.teardown()
        self.accelerator.teardown()
        self.checkpoint_io.teardown()


class DDPStrategy(strategies.DDPStrategy, _StaysOnDevice):
    """Lightning's `DDPStrategy`, with checkpoints that are `distembed.save` folders, on a disk or at a URL.

    Lightning's own has rank 0 alone write `state_dict()`, which holds only that rank's rows. This one takes
    the same arguments, and a job resumes at any world size. Shard the model in `configure_model`.

    Example:
        ```py
        trainer = lightning.Trainer(strategy=DDPStrategy(), callbacks=[ModelCheckpoint("s3://bucket/run")])
        trainer.fit(module, loader, ckpt_path="last")
        ```
    """

    def lightning_module_state_dict(self) -> dict[str, Tensor]:
        """Returns no weights, since `save_checkpoint` saves the module itself."""
        return {}

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Tensor]:
        """Returns no state, since `save_checkpoint` saves the optimizers themselves."""
        return {}

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: PathOrUrl, storage_options: object = None
    ) -> None:
        """Saves the module, the optimizers and the trainer's state with `distembed.save`, on every rank."""
        if storage_options is not None:
            raise TypeError("distembed.save takes no storage_options; set them in fsspec's configuration")
        if type(self.checkpoint_io) is not TorchCheckpointIO:
            plugin = type(self.checkpoint_io).__name__
            raise TypeError(f"distembed.save writes the checkpoints, so remove the plugin {plugin}")
        if checkpoint["state_dict"]:
            raise CheckpointError(
                "a hook or callback put weights into the checkpoint's 'state_dict', which would never be "
                "loaded; the module's own are saved, so keep others under another key"
            )
        optimizers = self.optimizers if "optimizer_states" in checkpoint else []  # not with `weights_only`
        states = [_TrainerState(_pickle(checkpoint))] if self.is_global_zero else []
        if _LOADERS in (loop := _fit_loop_state(checkpoint)):
            states.append(_LoaderState(_pickle(loop[_LOADERS])))
        save(filepath, self.lightning_module, *optimizers, *states)
        get_filesystem(filepath).invalidate_cache()  # Lightning's own client has not seen the save

    def remove_checkpoint(self, filepath: PathOrUrl) -> None:
        """Deletes a checkpoint's folder, on a disk or at a URL."""
        if self.is_global_zero and files.is_url(path := locate_checkpoint(filepath)):
            files.remove(path / manifest.NAME)  # first, so that what a crash leaves is no checkpoint
            files.remove(path)
            get_filesystem(filepath).invalidate_cache()
        else:
            super().remove_checkpoint(filepath)

    def load_checkpoint(self, checkpoint_path: PathOrUrl, weights_only: bool | None = None) -> dict[str, Any]:
        """Reads the trainer's state from a checkpoint. `load_model_state_dict` or `load_optimizer_state_dict`
        then loads the weights.
        """
        path = locate_checkpoint(checkpoint_path)
        if path.name == manifest.NAME:  # as `_find_last_checkpoints` gives it
            path = path.parent
        elif path.is_file():  # written by another strategy, with whole tables
            return super().load_checkpoint(checkpoint_path, weights_only)
        reader = CheckpointReader(path)
        saved = {each["class"]: each["state"] for each in reader.manifest.optimizers}
        if _TrainerState.__name__ not in saved:
            raise CheckpointError(f"{path} holds no state of a Trainer; read its weights with distembed.load")

        def read_trainer_state(node: object) -> Any:
            """Reads a saved `_TrainerState`, and unpickles it."""
            (state := _TrainerState()).load_state_dict(reader.decode(node))
            return torch.load(io.BytesIO(state.pickled), "cpu", weights_only=weights_only)

        checkpoint = read_trainer_state(saved[_TrainerState.__name__])
        loaders = [each.get(f"{_LoaderState.__name__}-0") for each in reader.manifest.by_rank]
        if any(loaders) and _will_resume_loaders(self.lightning_module.trainer, checkpoint):
            if len(loaders) != self.world_size:
                raise CheckpointError(
                    f"each of the {len(loaders)} ranks that saved {path} had its own position in the data, "
                    f"so it cannot be resumed on {self.world_size}; resume on {len(loaders)} ranks, or read "
                    "its weights with distembed.load"
                )
            if own := loaders[self.global_rank]:
                _fit_loop_state(checkpoint)[_LOADERS] = read_trainer_state(own)
        return checkpoint | {_FOLDER: path}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """Loads the module for evaluation. For training, `load_optimizer_state_dict` loads it instead."""
        if _FOLDER not in checkpoint:
            super().load_model_state_dict(checkpoint, strict)
        elif self.lightning_module.trainer.state.fn != TrainerFn.FITTING:
            load(checkpoint[_FOLDER], self.lightning_module, strict=strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """Loads the module and its optimizers together, so that rows and their state are read only once."""
        if _FOLDER not in checkpoint:
            super().load_optimizer_state_dict(checkpoint)
        else:
            module = self.lightning_module
            load(checkpoint[_FOLDER], module, *self.optimizers, strict=module.strict_loading)


_lightnings_search = ModelCheckpoint._find_last_checkpoints


def _find_last_checkpoints(callback: ModelCheckpoint, trainer: Trainer) -> set[str]:
    """Returns the paths that `ckpt_path="last"` chooses among. It replaces `ModelCheckpoint`'s method of this
    name, which drops a URL's scheme, finds nothing and so restarts training.

    At a URL it returns the paths of manifests, since a store's folders have no modification time, and an
    unfinished checkpoint has no manifest.
    """
    if not isinstance(trainer.strategy, DDPStrategy):
        return _lightnings_search(callback, trainer)
    folder = locate_checkpoint(callback.dirpath or callback._ModelCheckpoint__resolve_ckpt_dir(trainer))
    if not files.is_url(folder):
        return _lightnings_search(callback, trainer)
    pattern = f"{callback.CHECKPOINT_NAME_LAST}*{callback.FILE_EXTENSION}"
    last = [folder / name for name in fnmatch.filter(files.names_in(folder), pattern)]
    paths = [each if each.is_file() else each / manifest.NAME for each in last]
    return {str(path) for path in paths if files.exists(path)}


ModelCheckpoint._find_last_checkpoints = _find_last_checkpoints
