"""A whole training step of MLPerf's DCN-v2 on one device, through `de.pipeline`, with the GPU's busy share.

python benchmarks/dcn.py [--max-rows 1000000] [--batch 8192] [--steps 50] [--device cpu]
"""

import argparse
import time
from collections.abc import Iterable, Sequence
from itertools import cycle, islice

import torch
import torch.nn.functional as F
from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent
from torch.profiler import ProfilerActivity, profile, supported_activities

import distembed as de
from distembed.diagnostics.bench import Target
from distembed.experiment.config import load_config
from distembed.experiment.data import Batch, open_data
from distembed.experiment.tasks.metrics import logits_of
from distembed.experiment.tasks.task import pinned
from distembed.experiment.training.model_setup import model_for, plan_for, shard_for
from distembed.experiment.training.optimizers import Optimizers
from distembed.job import Job, pick_device

BATCHES, WARM_UPS = 8, 10
# Rows a table, samples and steps. MLPerf's batch of 65,536 is shared by eight GPUs.
GPU_SIZES, CPU_SIZES = (1_000_000, 8192, 50), (10_000, 128, 10)


def busy_seconds(events: Iterable[FunctionEvent]) -> float:
    """For how long at least one kernel ran. Copies to and from the host do not count as work."""
    spans = sorted(
        (event.time_range.start, event.time_range.end)
        for event in events
        if event.device_type != DeviceType.CPU
        and not event.is_user_annotation
        and not event.name.startswith(("Memcpy HtoD", "Memcpy DtoH"))
    )
    busy = covered_to = 0.0
    for start, end in spans:
        busy += max(end - max(start, covered_to), 0)
        covered_to = max(covered_to, end)
    return busy / 1e6


def train(
    model: torch.nn.Module, optimizers: Optimizers, batches: Sequence[Batch], steps: int, job: Job
) -> float:
    """The seconds that these steps take, from an idle device to an idle device."""
    synchronize = torch.get_device_module(job.device).synchronize
    synchronize(job.device)
    started = time.perf_counter()
    for batch in de.pipeline(model, islice(cycle(batches), steps)):
        F.binary_cross_entropy_with_logits(logits_of(model, batch), batch.labels).backward()
        optimizers.step()
    synchronize(job.device)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    for name, gpu, cpu in zip(("--max-rows", "--batch", "--steps"), GPU_SIZES, CPU_SIZES, strict=True):
        parser.add_argument(name, type=int, help=f"default: {gpu} on a GPU, else {cpu}")
    arguments = parser.parse_args()
    job = Job(pick_device(arguments.device, "--device "))
    on_gpu = job.device.type != "cpu"
    given = arguments.max_rows, arguments.batch, arguments.steps
    if any(size is not None and size < 1 for size in given):
        parser.error("sizes must be at least 1")
    rows, batch_size, steps = (
        size or usual for size, usual in zip(given, GPU_SIZES if on_gpu else CPU_SIZES, strict=True)
    )
    # TF32 shortens the dense part, which leaves less for the tables' work to hide behind.
    torch.set_float32_matmul_precision("high" if on_gpu else "highest")

    samples = max(2 * BATCHES * batch_size, 1000)
    settings = f"data.generated.max_rows={rows}", f"data.generated.samples={samples}"
    config = load_config("mlperf-dcnv2", [*settings, f"train.batch_size={batch_size}"])
    dataset = open_data(config.data, config.seed)
    batches = list(islice(dataset.batches("train", batch_size), BATCHES))
    if on_gpu:  # as a DataLoader with pin_memory=True yields them
        batches = [pinned(batch) for batch in batches]
    model = model_for(config, dataset.encoder)
    model = shard_for(
        config, model, plan_for(config, dataset, model, de.Topology.detect(device=job.device)), job
    )
    optimizers = Optimizers(config.optimizer, model, steps)

    train(model, optimizers, batches, WARM_UPS if on_gpu else 1, job)
    step = train(model, optimizers, batches, steps, job) / steps
    print(f"MLPerf DCN-v2 on {job.device}: at most {rows:,} rows a table, batch {batch_size:,}")
    print(f"step {step * 1e3:.2f} ms, {batch_size / step:,.0f} samples a second")
    busy = None
    # Only the device is traced: tracing the host's ops would slow the host, and so idle the GPU.
    activities = supported_activities() - {ProfilerActivity.CPU}
    if on_gpu and activities:
        with profile(activities=activities) as trace:
            seconds = train(model, optimizers, batches, steps, job)
        kernels = busy_seconds(trace.events())
        print(f"profiled: step {seconds / steps * 1e3:.2f} ms, kernels {kernels / steps * 1e3:.2f} ms")
        busy = kernels / seconds if kernels else None  # an empty trace means that the profiler has no access
    print(Target("DCN-v2, share of the step with the GPU busy", busy, 0.9, "%").line(job.device))


if __name__ == "__main__":
    main()
