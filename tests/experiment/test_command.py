import os
import re
import runpy
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner
from torch.distributed.run import parse_args

from distembed.experiment.cli import main
from distembed.experiment.config import load_config, split_arguments
from tests.experiment.runs import SMALL, assert_same_run, finish, free_port, python, summary, train

LAUNCH = Path(__file__).parents[2] / "launch"
TORCHRUN = "-m", "torch.distributed.run", "--local-addr=127.0.0.1"
DIES_ONCE = """
import os, signal
from distembed.experiment.config import ModelConfig
from distembed.experiment.models import build_model

def build(tables, dense_features):
    model = build_model(ModelConfig(), {table.name: table.num_embeddings for table in tables}, dense_features)
    calls = iter(range(100))

    def count(*_):
        if next(calls) == 18:
            os.kill(os.getpid(), signal.SIGKILL)

    if (os.environ.get("RANK"), os.environ.get("TORCHELASTIC_RESTART_COUNT")) == ("1", "0"):
        model.register_forward_pre_hook(count)
    return model
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_each_run_without_an_output_gets_a_fresh_folder():
    for _ in range(2):
        result = CliRunner().invoke(main, ["train", *SMALL, "train.max_steps=1"])
        assert (
            result.exit_code == 0 and "generated click log" in result.output and "test AUC" in result.output
        )
    first, second = Path("runs").iterdir()
    promised = {"config.yaml", "plan.json", "metrics.jsonl", "summary.json", "checkpoints"}
    assert promised <= set(os.listdir(first)) and promised <= set(os.listdir(second))
    assert summary(first)["samples_per_second"] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train.epoch=1", "did you mean train.epochs?"),
        ("gone.yaml", "gone.yaml does not exist"),
        ("clicks.csv", "write data.path=clicks.csv"),
        ("data.sparse=[a, b]", "put the whole key=value in quotes"),
        ("movielense", "did you mean movielens?"),
        ("movielens", "data.path"),
        ("data.path=gone.csv data.label=y", "gone.csv"),
        ("resume=true", "needs output"),
        ("resume=gone", "expected true, false or a run folder"),
        ("model.name=dlmr", "expected dlrm, dcn"),
        ("model.name=gone:Model", "cannot import gone"),
        ("model.options.depth=3", "model.options would be ignored"),
        ("model.cross_rank=8", "model.cross_rank would be ignored, since model.name is dlrm"),
        ("model.name=own.py:Model model.top=[8]", "model.top would be ignored"),
        ("data.generated.dense=0 model.bottom=[8]", "model.bottom would be ignored"),
        ("model.top=[1e15]", "does not fit in memory"),
        ("model.name=dcn model.cross_rank=1e18", "model.cross_rank=1000000000000000000"),
        ("optimizer.tables.name=adagard", "did you mean Adagrad?"),
        ("optimizer.dense.options.nesterov=true", "optimizer.dense.options"),
        ("optimizer.tables.options.nesterov=true", "optimizer.tables.options"),
        ("optimizer.dense.name=LBFGS", "expected one of"),
        ("optimizer.tables.name=Combined", "optimizer.tables.name is 'Combined'"),
        ("optimizer.tables.options.in_backward=true optimizer.max_grad_norm=1", "cannot clip"),
        ("sharding.kinds.c1=row_wise", "did you mean C1?"),
        ("sharding.kinds.C1=rowwise", "row_wise"),
        ("sharding.plan=gone.json", "gone.json"),
        ("sharding.plan=plan.json sharding.kinds.C1=row_wise", "sharding.kinds would be ignored"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(arguments, message):
    result = CliRunner().invoke(main, ["train", *arguments.split()])
    (line,) = (line for line in result.stderr.splitlines() if not line.startswith("data: "))
    assert result.exit_code == 1 and line.startswith("Error: ") and message in line
    assert os.listdir() == []


def test_a_setting_written_as_an_option_is_explained():
    result = CliRunner().invoke(main, ["train", "--data.path=clicks.csv"])
    assert result.exit_code == 2 and "key=value, without dashes" in result.stderr


def test_nproc_trains_as_one_process_does(small_run):
    with python("-m", "distembed", "train", *SMALL, "output=run", "--nproc", 2) as process:
        assert finish(process).count("test AUC") == 1
    assert summary(Path("run"))["world_size"] == 2
    assert_same_run(Path("run"), small_run, tolerance=1e-5)


def test_too_many_ranks_are_refused_before_any_starts(monkeypatch):
    monkeypatch.setattr("distembed.experiment.commands.training.launch", lambda *_: pytest.fail("launched"))
    result = CliRunner().invoke(main, ["train", "--nproc", "100000000"])
    assert result.exit_code == 1 and "over the limit of 1,024 ranks" in result.output


@pytest.mark.slow
def test_a_mistake_that_the_ranks_find_gets_one_line_under_nproc():
    with python(
        "-m", "distembed", "train", "data.path=gone.csv", "data.label=y", "train.device=cpu", "--nproc=2"
    ) as process:
        (line,) = finish(process, status=1).splitlines()
    assert line.startswith("Error: ") and "gone.csv" in line


@pytest.mark.slow
def test_torchrun_restarts_go_on_from_the_last_checkpoint(small_run):
    Path("dies.py").write_text(DIES_ONCE)
    agent = (
        *TORCHRUN,
        "--nproc-per-node=2",
        "--max-restarts=1",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    )
    with python(*agent, "-m", "distembed", "train", *SMALL, "model.name=dies.py:build") as process:
        assert "resuming from step 10" in finish(process)
    (run,) = Path("runs").iterdir()
    assert_same_run(run, small_run, tolerance=1e-5)


def train_on_two_nodes(*arguments):
    meeting = "--nnodes=2", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    with ExitStack() as stack:
        agents = [
            stack.enter_context(
                python(*TORCHRUN, *meeting, f"--node-rank={node}", "-m", "distembed", "train", *arguments)
            )
            for node in range(2)
        ]
        for agent in agents:
            finish(agent)


@pytest.mark.slow
def test_two_agents_match_one_process_and_node_reduce_halves_cross_node_bytes():
    settings = [*SMALL, "data.generated.rows=[50, 30, 200]", "sharding.kinds.*=row_wise"]
    train(None, *settings, "output=alone")
    crossing = {}
    for strategy in ("direct", "node_reduce"):
        train_on_two_nodes(*settings, f"sharding.strategy.*={strategy}", f"output={strategy}")
        assert_same_run(Path(strategy), Path("alone"), tolerance=1e-5)
        assert summary(Path(strategy))["world_size"] == 4
        crossing[strategy] = summary(Path(strategy))["counters"]["cross_node_output_bytes_sent"]
    print(crossing)
    assert crossing["direct"] == 2 * crossing["node_reduce"] > 0


def losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+)", output)}


def test_the_plain_script_learns_and_goes_on_from_its_checkpoint(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["train.py", "--steps=30", "--checkpoint=saved"])
    for _ in range(2):
        runpy.run_path(str(LAUNCH / "train.py"), run_name="__main__")
    seen = losses(capsys.readouterr().out)
    assert list(seen) == [0, 10, 20, 30, 40, 50] and seen[30] < seen[0] / 2


@pytest.mark.slow
def test_the_plain_script_under_torchrun():
    agent = *TORCHRUN, "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    with python(
        *agent, LAUNCH / "train.py", "--steps=40", "--checkpoint=saved", CUDA_VISIBLE_DEVICES=""
    ) as process:
        seen = losses(finish(process))
    assert seen[30] < seen[0] / 2 and Path("saved").is_dir()


def test_the_kubernetes_job_is_consistent():
    service, job = yaml.safe_load_all((LAUNCH / "kubernetes.yaml").read_text())
    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert pod["subdomain"] == service["metadata"]["name"]
    assert {
        f"--nnodes={job['spec']['completions']}",
        f"--nproc-per-node={container['resources']['limits']['nvidia.com/gpu']}",
        f"--master-addr={job['metadata']['name']}-0.{pod['subdomain']}",
    } <= set(container["command"])
    assert load_config(*split_arguments(container["args"][1:])).resume is True


def test_the_slurm_script_lets_the_job_save_and_requeues_it_before_its_time_limit(tmp_path):
    saves = "trap 'sleep 0.1; echo saved >> log; exit 1' TERM; echo $$ > step; kill -USR1 $PPID"
    for name, body in (
        ("scontrol", 'echo "$1" >> log; echo node1'),
        ("scancel", 'kill -"$2" "$(cat step)"'),
        ("srun", f"{saves}; for _ in $(seq 600); do sleep 0.05; done"),
    ):
        Path(name).write_text(f"#!/bin/sh\n{body}\n")
        Path(name).chmod(0o755)
    names = "GPUS_PER_NODE", "JOB_NODELIST", "CPUS_PER_TASK", "JOB_NUM_NODES", "JOB_ID"
    environment = {f"SLURM_{name}": "1" for name in names} | {"PATH": f"{tmp_path}:{os.defpath}"}
    subprocess.run(["bash", LAUNCH / "slurm.sbatch"], env=environment, check=False)
    assert Path("log").read_text().split() == ["show", "saved", "requeue"]


def test_the_slurm_script_gives_torchrun_arguments_that_it_accepts(tmp_path):
    for name, body in (
        ("scontrol", "printf 'node1\\nnode2\\n'"),
        ("srun", "printf '%s\\n' $TRITON_CACHE_DIR \"$@\""),
    ):
        Path(name).write_text(f"#!/bin/sh\n{body}\n")
        Path(name).chmod(0o755)
    slurm = {
        "GPUS_PER_NODE": "h100:8",
        "JOB_NODELIST": "node[1-2]",
        "CPUS_PER_TASK": "64",
        "JOB_NUM_NODES": "2",
        "JOB_ID": "7",
    }
    environment = {f"SLURM_{name}": value for name, value in slurm.items()} | {
        "PATH": f"{tmp_path}:{os.defpath}"
    }
    command = ["bash", LAUNCH / "slurm.sbatch", "criteo", "data.path=a b"]
    words = subprocess.check_output(command, env=environment, text=True).splitlines()
    assert words[0].startswith("/tmp/triton-")  # on each node's own disk
    parsed = parse_args(words[words.index("torchrun") + 1 :])
    assert (parsed.nnodes, parsed.nproc_per_node, parsed.rdzv_endpoint) == ("2", "8", "node1:20007")
    config = load_config(*split_arguments(parsed.training_script_args[1:]))
    assert (config.data.path, config.output, config.resume) == ("a b", "runs/slurm-7", True)
