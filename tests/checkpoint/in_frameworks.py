"""Jobs that train under a framework, each resuming the last one's checkpoint in a model of other values.

As a script, it imports the frameworks once, which takes most of the time, and forks each job's ranks.
"""

import os
import sys
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO
from torch.multiprocessing import ProcessRaisedException, start_processes
from torch.utils.data import DataLoader

import distembed as de
from distembed import files
from distembed.lightning import DDPStrategy
from tests.checkpoint.test_frameworks import WORLDS, Net, batches
from tests.experiment.runs import free_port
from tests.support import object_store  # noqa: F401 (registers store://)


def own_batches():
    world, rank = int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["LOCAL_RANK"])
    return DataLoader([ids.chunk(world)[rank] for ids in batches()], batch_size=None)


def sharded(net, device):
    return de.shard(net, de.plan(net, sharding={"item": "row_wise"}), device=device)


def optimizer_for(net):
    tables = de.optim.Adagrad(net, lr=0.1, eps=1e-3)
    optimizer = de.optim.Combined(tables, torch.optim.Adam(net.top.parameters(), lr=0.01))
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)


class Module(lightning.LightningModule):
    def __init__(self, seed):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.steps = None, 0

    def configure_model(self):
        if self.net is None:
            self.net = sharded(Net(self.hparams.seed), self.trainer.strategy.root_device)

    def configure_optimizers(self):
        optimizer, schedule = optimizer_for(self.net)
        return [optimizer], [schedule]

    def training_step(self, ids):
        self.steps += 1
        return self.net(ids)

    def predict_step(self, ids):
        return self.net(ids)


def trainer(folder, epochs, strategy, steps=-1):
    return lightning.Trainer(
        accelerator="cpu",
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        strategy=strategy,
        max_epochs=epochs,
        max_steps=steps,
        gradient_clip_val=0.5,
        callbacks=[ModelCheckpoint(folder, "{epoch}", save_last=True)],
        use_distributed_sampler=False,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def lightning_epoch(folder, epoch):
    fitting, module = trainer(folder, epoch + 1, DDPStrategy()), Module(epoch)
    module.cpu = None  # a table that is sharded on a GPU would refuse the call
    fitting.fit(module, own_batches(), ckpt_path="last")
    assert fitting.global_step == (epoch + 1) * len(batches())
    dist.barrier()  # rank 0 removes the older checkpoint
    location = files.locate(folder)
    names = {name.removeprefix(location.path).split("/")[1] for name in location.fs.find(location.path)}
    assert names == {f"epoch={epoch}.ckpt", "last.ckpt"}, names
    assert module.steps == len(batches())
    de.load(f"{folder}/last.ckpt", module, module.optimizers())  # which Lightning has wrapped


class Positioned(list):
    position = None

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def lightning_loaders(folder):
    """Also resumes a module that has gained a layer."""
    rank, resumed, module = int(os.environ["LOCAL_RANK"]), Positioned(own_batches()), Module(1)
    if os.environ["LOCAL_WORLD_SIZE"] == "1":
        with pytest.raises(de.CheckpointError, match="own position in the data"):
            trainer(folder, 3, DDPStrategy(), steps=9).fit(module, resumed, ckpt_path="last")
        trainer(folder, 2, DDPStrategy()).fit(module, resumed, ckpt_path="last")  # a new epoch needs none
        return
    (loader := Positioned(own_batches())).position = 10 + rank
    trainer(folder, 1, DDPStrategy()).fit(Module(0), loader)
    module.register_buffer("added", torch.ones(1))
    module.strict_loading = False
    with pytest.warns(UserWarning, match="'added' is new"):
        trainer(folder / "on", 2, DDPStrategy(), steps=6).fit(module, resumed, ckpt_path=folder / "last.ckpt")
    assert resumed.position == 10 + rank


def lightning_default(folder):
    trainer(folder, 1, "ddp").fit(Module(0), own_batches())


def lightning_details(folder):
    def predicts_the_same(path):
        losses = trainer(folder, 0, DDPStrategy()).predict(Module(1), own_batches(), ckpt_path=path)
        torch.testing.assert_close(losses, [module.net(ids).detach() for ids in own_batches()])

    (fitting := trainer(folder, 1, DDPStrategy())).fit(module := Module(0), own_batches())
    fitting.save_checkpoint(folder / "weights.ckpt", weights_only=True)
    predicts_the_same(folder / "weights.ckpt")

    whole = {"state_dict": de.full_state_dict(module), "pytorch-lightning_version": lightning.__version__}
    torch.save(whole, file := folder / f"file-{dist.get_rank()}.ckpt")
    predicts_the_same(file)

    de.save(folder / "plain", module)
    with pytest.raises(de.CheckpointError, match="no state of a Trainer"):
        predicts_the_same(folder / "plain")
    with pytest.raises(TypeError, match="storage_options"):
        fitting.save_checkpoint(folder / "refused", storage_options={})
    module.on_save_checkpoint = lambda checkpoint: checkpoint.update(whole)
    with pytest.raises(de.CheckpointError, match="would never be loaded"):
        fitting.save_checkpoint(folder / "refused")
    fitting.strategy.checkpoint_io = AsyncCheckpointIO()
    with pytest.raises(TypeError, match="remove the plugin AsyncCheckpointIO"):
        fitting.save_checkpoint(folder / "refused")
    assert not (folder / "refused").exists()


def prepared(seed):
    accelerator = Accelerator(cpu=True, step_scheduler_with_optimizer=False)
    net = sharded(Net(seed), accelerator.device)
    return accelerator, *accelerator.prepare(net, *optimizer_for(net))


def accelerate_epoch(folder, epoch):
    accelerator, model, optimizer, schedule = prepared(epoch)
    if epoch:
        assert de.load(folder / "last.ckpt", model, optimizer, schedule) == {"epochs": epoch}
    for ids in own_batches():
        accelerator.backward(model(ids))
        accelerator.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    schedule.step()
    de.save(folder / "last.ckpt", model, optimizer, schedule, extra={"epochs": epoch + 1})


def accelerate_default(folder):
    accelerator, model, *_ = prepared(0)
    advice = r"With Accelerate, call distembed\.save"
    for safe in (True, False) if accelerator.is_main_process else ():  # the only rank that it writes from
        with pytest.raises(RuntimeError, match=advice):
            accelerator.save_state(folder, safe_serialization=safe)
        with pytest.raises(RuntimeError, match=advice):
            accelerator.save_model(model, folder, safe_serialization=safe)


def launch(world, job, *arguments):
    def run(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
        job(*arguments)
        if dist.is_initialized():
            dist.barrier()
            dist.destroy_process_group()

    os.environ.update(WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    start_processes(run, nprocs=world, start_method="fork")


def main(folder, url):
    warm = de.shard(Net(0), device="cpu")  # so that no rank has to load the kernels
    optimizer, _ = optimizer_for(warm)
    with torch.autograd.set_multithreading_enabled(False):  # whose threads would not survive a fork
        warm(batches()[0]).backward()
    optimizer.step()

    for epoch, world in enumerate(WORLDS):
        launch(world, lightning_epoch, url, epoch)
        launch(world, accelerate_epoch, folder / "accelerate", epoch)
    for world in 2, 1:
        launch(world, lightning_loaders, folder / "loaders")
    launch(2, lightning_details, folder / "details")
    launch(2, accelerate_default, folder / "save_state")
    with pytest.raises(ProcessRaisedException, match=r"import DDPStrategy from distembed\.lightning"):
        launch(2, lightning_default, folder / "default")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
