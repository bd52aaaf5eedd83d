"""Lets a Lightning `Trainer` save and resume sharded tables. It needs the package `lightning`."""

import io
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from lightning.pytorch import strategies
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.optim import Optimizer

from distembed.checkpoint import load, save
from distembed.checkpoint.reader import CheckpointReader
from distembed.errors import CheckpointError

__all__ = ["DDPStrategy"]

_Path = str | os.PathLike[str]
_FOLDER = "distembed_folder"  # in a loaded checkpoint: where its model and optimizers are


class _TrainerState:
    """The rest of Lightning's checkpoint, as the bytes that it would have written: loops, callbacks,
    schedulers and hyperparameters. It rides in the same checkpoint, so that both are of one step."""

    def __init__(self, pickled: bytes = b"") -> None:
        self.pickled = pickled

    def state_dict(self) -> dict[str, np.ndarray]:
        return {"pickled": np.frombuffer(self.pickled, np.uint8)}

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        self.pickled = state["pickled"].tobytes()


class _StaysOnDevice(strategies.Strategy):
    def teardown(self) -> None:
        """As Lightning's, less the move to the CPU, which a sharded table refuses."""
        self.precision_plugin.teardown()
        self.accelerator.teardown()
        self.checkpoint_io.teardown()


class DDPStrategy(strategies.DDPStrategy, _StaysOnDevice):
    """Lightning's `DDPStrategy`, with checkpoints that are `distembed.save` folders.

    Lightning has rank 0 alone write `state_dict()`, which holds only that rank's rows.
    """

    def lightning_module_state_dict(self) -> dict[str, Tensor]:
        return {}

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Tensor]:
        return {}

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: _Path, storage_options: object = None
    ) -> None:
        if storage_options is not None:
            raise TypeError("distembed.save writes folders on a disk, and takes no storage_options")
        if type(self.checkpoint_io) is not TorchCheckpointIO:
            plugin = type(self.checkpoint_io).__name__
            raise TypeError(f"distembed.save writes the checkpoints, so remove the plugin {plugin}")
        if checkpoint["state_dict"]:
            raise CheckpointError(
                "a hook or callback put weights into the checkpoint's 'state_dict', which would never be "
                "loaded; the module's own are saved, so keep others under another key"
            )
        torch.save(checkpoint, pickled := io.BytesIO())
        optimizers = self.optimizers if "optimizer_states" in checkpoint else []  # not with `weights_only`
        save(filepath, self.lightning_module, *optimizers, _TrainerState(pickled.getvalue()))

    def load_checkpoint(self, checkpoint_path: _Path, weights_only: bool | None = None) -> dict[str, Any]:
        if os.path.isfile(checkpoint_path):  # written by another strategy, with whole tables
            return super().load_checkpoint(checkpoint_path, weights_only)
        reader, rest = CheckpointReader(checkpoint_path), _TrainerState()
        saved = [each for each in reader.manifest.optimizers if each["class"] == _TrainerState.__name__]
        if not saved:
            raise CheckpointError(
                f"{checkpoint_path} holds no state of a Trainer; read its weights with distembed.load"
            )
        rest.load_state_dict(reader.decode(saved[0]["state"]))
        checkpoint = torch.load(io.BytesIO(rest.pickled), "cpu", weights_only=weights_only)
        return checkpoint | {_FOLDER: checkpoint_path}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if _FOLDER not in checkpoint:
            super().load_model_state_dict(checkpoint, strict)
        elif self.lightning_module.trainer.state.fn != TrainerFn.FITTING:
            load(checkpoint[_FOLDER], self.lightning_module)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """To train on, the model waits for its optimizers, so that rows and their state are read once."""
        if _FOLDER not in checkpoint:
            super().load_optimizer_state_dict(checkpoint)
        else:
            load(checkpoint[_FOLDER], self.lightning_module, *self.optimizers)
