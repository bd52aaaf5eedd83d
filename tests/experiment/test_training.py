import copy
import re
from itertools import chain

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import log_loss, roc_auc_score

import distembed as de
from distembed.experiment.config import load_config
from distembed.experiment.data import open_data
from distembed.experiment.errors import ConfigError
from distembed.experiment.training.model_setup import model_for, open_run
from distembed.job import Job
from tests.experiment.runs import CPU, SMALL, assert_same_run, metrics, summary, train, weights

OWN_MODEL = """
import torch
import distembed as de

class Towers(torch.nn.Module):
    def __init__(self, tables, dense_features, hidden, outputs=1):
        super().__init__()
        self.left = de.EmbeddingBagCollection(tables[:1], device="meta")
        self.right = de.EmbeddingBagCollection(tables[1:], device="meta")
        width = sum(table.embedding_dim for table in tables) + 1
        self.head = torch.nn.Sequential(
            torch.nn.Linear(width, hidden), torch.nn.Dropout(0.5), torch.nn.Linear(hidden, outputs)
        )

    def forward(self, dense, sparse):
        count = sparse["C3"].lengths()[:, None]
        return self.head(torch.cat([self.left(sparse).values(), self.right(sparse).values(), count], dim=1))
"""


@pytest.mark.parametrize("decay", ["linear", "cosine"])
def test_training_equals_a_plain_torch_loop(tmp_path, decay):
    sgd = "{name: sgd, lr: 0.5}"
    optimizer = (
        f"optimizer={{tables: {sgd}, dense: {sgd}, warmup_steps: 4, decay: {decay}, max_grad_norm: 0.1}}"
    )
    arguments = [*SMALL, optimizer, "data.validation_fraction=0"]
    train(None, *arguments, f"output={tmp_path}")

    config = load_config(None, arguments)
    dataset = open_data(config.data, config.seed)
    plain = model_for(config, dataset.encoder)
    initial = de.full_state_dict(de.shard(copy.deepcopy(plain), device="cpu"))
    plain.sparse = de.EmbeddingBagCollection(list(plain.sparse.configs))
    plain.load_state_dict(initial)
    batches = list(chain(dataset.batches("train", 80), dataset.batches("train", 80, epoch=1)))
    sgd, rates = torch.optim.SGD(plain.parameters(), lr=0.5), torch.optim.lr_scheduler
    rest = len(batches) - 4
    falling = rates.LinearLR(sgd, 1, 0, rest) if decay == "linear" else rates.CosineAnnealingLR(sgd, rest)
    schedule = rates.SequentialLR(sgd, [rates.LinearLR(sgd, 0.25, 1, 3), falling], [4])
    for batch in batches:
        F.binary_cross_entropy_with_logits(plain(batch.dense, batch.sparse), batch.labels).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        sgd.step()
        sgd.zero_grad()
        schedule.step()
    torch.testing.assert_close(weights(tmp_path), dict(plain.state_dict()))


def test_the_summary_scores_the_best_checkpoint_on_every_test_row(tmp_path):
    result = train(
        None, *SMALL, "train.epochs=30", "train.patience=2", "optimizer.tables.lr=1", f"output={tmp_path}"
    )
    validations = [line for line in metrics(tmp_path) if line["split"] == "validation"]
    assert min(validations, key=lambda line: line["logloss"]) == validations[-3]
    assert (result["best_step"], result["steps"]) == (validations[-3]["step"], validations[-1]["step"])

    run = open_run(tmp_path, Job(CPU))
    (batch,) = open_data(run.config.data, run.config.seed, run.encoder).batches("test", 10_000)
    with torch.no_grad():
        probabilities = run.model(batch.dense, batch.sparse).double().sigmoid()
    assert result == summary(tmp_path)
    assert (result["rows_total"], result["rows_eval"]) == (1001, len(batch.labels))
    assert result["auc"] == pytest.approx(roc_auc_score(batch.labels, probabilities), abs=1e-4)
    assert result["logloss"] == pytest.approx(log_loss(batch.labels, probabilities), rel=1e-6)
    assert (result["world_size"], result["backend"]) == (1, "numba")
    assert result["samples_per_second"] > 0 and "generated" in result["data"]


@pytest.mark.parametrize(
    ("world", "settings"),
    [
        (2, []),
        (3, []),
        (
            3,
            [
                "sharding.kinds={'*': row_wise, C1: column_wise, C2: data_parallel}",
                "sharding.index_dtype=int32",
            ],
        ),
    ],
)
def test_ranks_agree_with_one_process(ranks, small_run, tmp_path, world, settings):
    assert summary(small_run)["rows_train"] % 80 == 1
    results = ranks(world, train, *SMALL, *settings, f"output={tmp_path}")
    assert {(result["world_size"], result["rows_eval"]) for result in results} == {(world, 200)}
    assert_same_run(tmp_path, small_run, tolerance=1e-5)
    if settings:
        shards = de.Plan.load(tmp_path / "plan.json").shards
        assert [len(shard.columns) < 16 for shard in shards("C1")] == [True] * 3
        assert [len(shard.rows) < 200 for shard in shards("C3")] == [True] * 3


def test_replicas_agree_with_one_process(ranks, small_run, tmp_path):
    ranks(2, train, *SMALL, "sharding.replicas=2", "sharding.kinds.*=row_wise", f"output={tmp_path}")
    assert de.Plan.load(tmp_path / "plan.json").replicas == 2
    assert_same_run(tmp_path, small_run, tolerance=1e-5)
    with pytest.raises(ConfigError, match=r"sharding\.replicas would be ignored"):
        saved = f"sharding.plan={tmp_path / 'plan.json'}"
        train(None, *SMALL, "sharding.replicas=2", saved, f"output={tmp_path / 'again'}")


def test_prefetching_changes_nothing(small_run, tmp_path, monkeypatch):
    monkeypatch.delattr(de, "pipeline")
    train(None, *SMALL, "train.prefetch=false", f"output={tmp_path}")
    assert_same_run(tmp_path, small_run)


def test_every_batch_of_training_and_evaluation_goes_through_the_pipeline(tmp_path, monkeypatch):
    rows = {True: 0, False: 0}  # by training mode

    def counting(model, batches, pipeline=de.pipeline):
        for batch in pipeline(model, batches):
            rows[model.training] += len(batch.labels)
            yield batch

    monkeypatch.setattr(de, "pipeline", counting)
    result = train(None, *SMALL, "train.epochs=1", f"output={tmp_path}")
    assert rows == {True: result["rows_train"], False: result["rows_validation"] + result["rows_eval"]}


def test_updating_in_backward_follows_the_same_schedule(tmp_path):
    for early in (False, True):
        option = f"optimizer.tables.options.in_backward={early}"
        train(None, *SMALL, "optimizer.warmup_steps=9", option, f"output={tmp_path / str(early)}")
    assert_same_run(tmp_path / "True", tmp_path / "False")


def test_tables_on_ssd_and_in_host_memory_change_nothing(small_run, tmp_path):
    storage = f"{{C3: {{directory: {tmp_path / 'ssd'}, cache_rows: 200}}, C1: {{cache_rows: 50}}}}"
    train(None, *SMALL, f"sharding.storage={storage}", f"output={tmp_path / 'run'}")
    assert_same_run(tmp_path / "run", small_run)


def test_a_runs_config_and_plan_reproduce_it(small_run, tmp_path):
    train(
        None, str(small_run / "config.yaml"), f"sharding.plan={small_run / 'plan.json'}", f"output={tmp_path}"
    )
    assert_same_run(tmp_path, small_run)


def test_the_backend_flag_is_used_and_reported(small_run, tmp_path):
    assert train(None, *SMALL, "flags.backend=reference", f"output={tmp_path}")["backend"] == "reference"
    assert_same_run(tmp_path, small_run, tolerance=1e-5)


def test_a_users_model_may_read_the_batch_hold_two_collections_and_resume_with_dropout(tmp_path, monkeypatch):
    (tmp_path / "towers.py").write_text(OWN_MODEL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    own = [*SMALL, "model.options.hidden=8"]
    train(None, *own, "model.name=towers:Towers", "output=whole")
    train(None, *own, "model.name=towers.py:Towers", "output=parts", "train.max_steps=7")
    monkeypatch.chdir(tmp_path / "whole")
    train(None, "resume=../parts", "train.max_steps=null", "--trust-code")
    assert_same_run(tmp_path / "parts", tmp_path / "whole")
    assert weights(tmp_path / "parts")["head.0.weight"].shape == (8, 49)
    with pytest.raises(ConfigError, match=re.escape("shape [80, 2] for 80 samples")):
        train(None, *own, "model.name=towers:Towers", "model.options.outputs=2")
    with pytest.raises(ConfigError, match="missing a required argument: 'hidden'"):
        train(None, *SMALL, "model.name=towers:Towers")


def test_tensorboard_gets_what_metrics_jsonl_does(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(None, *SMALL, "train.tensorboard=true", f"output={tmp_path}")
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for split, name in ("train", "loss"), ("validation", "auc"), ("test", "logloss"):
        logged = {line["step"]: line[name] for line in metrics(tmp_path) if line["split"] == split}
        assert logged and {e.step: e.value for e in events.Scalars(f"{split}/{name}")} == pytest.approx(
            logged
        )


def test_a_diverged_run_stops_before_it_saves(tmp_path):
    with pytest.raises(ConfigError, match=r"the loss is (nan|inf) by step"):
        train(None, *SMALL, "optimizer.dense={name: SGD, lr: 1e30}", f"output={tmp_path}")
    assert not list(tmp_path.glob("checkpoints/step-*"))


def test_mlperf_trains_with_capped_rows(tmp_path):
    capped = ["data.generated.max_rows=100", "data.generated.samples=200", "train.batch_size=64"]
    narrow = ["model.cross_rank=8", "model.top=[16]", "model.embedding_dim=16", "train.eval_every=100"]
    result = train(
        None, "mlperf-dcnv2", *capped, *narrow, "train.epochs=3", "train.log_every=4", f"output={tmp_path}"
    )
    first, *_, last = (line["loss"] for line in metrics(tmp_path) if line["split"] == "train")
    assert last < first and result["counters"]["ids_looked_up"] > 3 * 190 * 26


@pytest.mark.slow
def test_a_comm_dtype_for_each_direction(ranks, tmp_path):
    ranks(2, train, *SMALL, "sharding.comm_dtype=[fp32, fp16]", "train.max_steps=2", f"output={tmp_path}")
    workload = de.Plan.load(tmp_path / "plan.json").workload
    assert (workload.value_size, workload.gradient_size) == (4, 2)
