import dataclasses
import re
import typing
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from distembed.experiment.config import Config, ModelConfig, load_config, split_arguments, to_yaml
from distembed.experiment.config.loading import presets
from distembed.experiment.config.parsing import all_keys
from distembed.experiment.errors import ConfigError

SAMPLE = "# café\nseed: 3\ndata:\n  label: café\n  sparse: [a, b]\ntrain:\n  epochs: 2\n"


def write(folder, text, name="config.yaml"):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def test_the_promised_presets_load_and_default_is_the_schema():
    assert set(presets()) == {
        *("default", "regression", "retrieval", "next_item"),
        *("movietweetings", "movielens", "criteo", "mlperf-dcnv2"),
    }
    for name in presets():
        load_config(name)
    assert load_config() == Config()


@pytest.mark.parametrize(
    ("override", "read", "expected"),
    [
        ("data.multi_hot.genres=|", lambda c: c.data.multi_hot, {"genres": "|"}),
        ("data.multi_hot.a.b=,", lambda c: c.data.multi_hot, {"a.b": ","}),
        ("data.multi_hot.tags= ", lambda c: c.data.multi_hot, {"tags": " "}),
        ("data.multi_hot.genres='|'", lambda c: c.data.multi_hot, {"genres": "|"}),
        ("data.multi_hot={genres: '|'}", lambda c: c.data.multi_hot, {"genres": "|"}),
        ("data.sparse=[no,007,1.10,user id]", lambda c: c.data.sparse, ["no", "007", "1.10", "user id"]),
        ("data.sparse=a,b", lambda c: c.data.sparse, ["a", "b"]),
        ("data.dense=[]", lambda c: c.data.dense, []),
        ("data.path=a=b #1.csv", lambda c: c.data.path, "a=b #1.csv"),
        ("data.path=[ab]*.csv", lambda c: c.data.path, "[ab]*.csv"),
        ("output=2024_01", lambda c: c.output, "2024_01"),
        ("output=run-${seed}", lambda c: c.output, "run-0"),
        (r"output=a\${b}", lambda c: c.output, "a${b}"),
        ("train.tensorboard=${checkpoint.keep}", lambda c: c.train.tensorboard, True),
        ("train.max_steps=1e3", lambda c: c.train.max_steps, 1000),
        ("train.patience=null", lambda c: c.train.patience, None),
        ("resume=True", lambda c: c.resume, True),
        ("resume=007", lambda c: c.resume, "007"),
        ("flags.int32_indices=false", lambda c: c.flags.int32_indices, False),
        ("optimizer.dense.options.eps=1e-6", lambda c: c.optimizer.dense.options, {"eps": 1e-6}),
        (
            "optimizer.dense.options={a: [1, '2', x]}",
            lambda c: c.optimizer.dense.options,
            {"a": [1, "2", "x"]},
        ),
        ("sharding.storage.C*.cache_rows=5", lambda c: c.sharding.storage["C*"].cache_rows, 5),
    ],
)
def test_an_override_is_read_by_its_keys_type_and_survives_saving(tmp_path, override, read, expected):
    config = load_config(None, [override])
    assert read(config) == expected
    assert load_config(write(tmp_path, to_yaml(config))) == config


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epocs=1", "unknown key train.epocs; did you mean train.epochs?"),
        ("trian.epochs=1", "did you mean train.epochs?"),
        ("batch_size=1", "did you mean train.batch_size?"),
        ("train.batch-size=1", "did you mean train.batch_size?"),
        ("train.lr=1", "did you mean optimizer.tables.lr or optimizer.dense.lr?"),
        ("flags.int32_indice=true", "did you mean flags.int32_indices?"),
        ("checkpoint.zzz=1", "expected one of checkpoint.every, checkpoint.every_minutes"),
        ("seed.x=1", "unknown key seed.x"),
        ("train.epochs=1.5", "train.epochs is '1.5', expected a whole number"),
        ("train.epochs=1e999999999", "expected a whole number"),
        ("train.epochs=", "train.epochs is '', expected a whole number"),
        ("train.epochs=0", "train.epochs is 0, expected at least 1"),
        ("model.top=[8,0]", "model.top is [8, 0], expected at least 1"),
        ("optimizer.dense.lr=nan", "optimizer.dense.lr is nan"),
        ("optimizer.dense.lr=0,1", "expected a number"),
        ("model.linear=maybe", "expected true or false"),
        ("train=3", "train is '3', expected `key: value` pairs"),
        ("sharding.index_dtype=int16", "expected one of int64, int32"),
        ("sharding.comm_dtype=[fp16]", "expected one type or [forward, backward]"),
        ("sharding.comm_dtype=[fp16, int8]", "expected one of null, fp32, fp16, bf16"),
        ("flags.backend=cuda", "flag backend is 'cuda'"),
        ("data.sparse=[a", "cannot read '[a'"),
        ("data.multi_hot={genres: |}", "`|` needs quotes"),
        ("data.multi_hot={genres:;}", "needs a space after its colon"),
        ("output=${nowhere}", "output: Interpolation key 'nowhere' not found"),
        ("output=${output}", "output: "),
        ("seed=${model.name}", "seed is 'dlrm', expected a whole number"),
        ("train.epochs=${seed}", "train.epochs is 0, expected at least 1"),
        ("model.options.a=???", "model.options.a is ???"),
        ("model.cross_layers=1e9", "expected at most 1,000"),
        ("data.format=netflix", "data.format is 'netflix', expected one of null, criteo"),
        ("data.test_fraction=1", "data.test_fraction is 1.0, expected 0 or more and below 1"),
        ("data.multi_hot.user=''", "data.multi_hot.user is '', expected a separator"),
        ("data.encoding=rot13", "expected a text encoding"),
        ("data.generated.samples=0", "data.generated.samples is 0"),
        ("topology.host_bandwidth=5Gb/s", "expected bytes, as in 50GB/s"),
        ("epochs", "expected key=value"),
    ],
)
def test_a_bad_override_says_what_was_expected(override, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        load_config(None, [override])


def test_a_config_extends_a_file_beside_it_which_extends_a_preset(tmp_path):
    base = "extends: movielens\nseed: 1\nmodel: {top: [9, 9], embedding_dim: 4}\n"
    write(tmp_path, base, "sub/base.yaml")
    child = write(tmp_path, "extends: base.yaml\nseed: 2\nmodel.top: [7]\n", "sub/child.yaml")
    config = load_config(child, ["seed=3"])
    assert (config.seed, config.model.top, config.model.embedding_dim) == (3, [7], 4)
    assert config.data.format == "movielens"


def test_naming_another_model_drops_a_presets_layers(tmp_path):
    assert load_config("criteo", ["model.name=own:Model"]).model == ModelConfig("own:Model")
    model = load_config(write(tmp_path, "extends: mlperf-dcnv2\nmodel.name: dlrm\n")).model
    assert (model.cross_rank, model.bottom) == (ModelConfig.cross_rank, [512, 256])


def test_anchors_and_merge_keys(tmp_path):
    text = "optimizer:\n  tables: &both {name: SGD, lr: 0.5}\n  dense: {lr: 0.25, <<: *both}\n"
    dense = load_config(write(tmp_path, text)).optimizer.dense
    assert (dense.name, dense.lr) == ("SGD", 0.25)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_config_saved_on_windows_reads_the_same(tmp_path, encoding):
    saved = write(tmp_path, SAMPLE.replace("\n", "\r\n").encode(encoding), "windows.yaml")
    assert load_config(saved) == load_config(write(tmp_path, SAMPLE))
    assert load_config(saved).data.label == "café"


def nested(first, each):
    """Ten values, each made of the one before."""
    lines = [each.replace("REF", "${KEY}").replace("KEY", f"model.options.k{n}") for n in range(10)]
    return "model:\n options:\n" + "".join(f"  k{n}: {line}\n" for n, line in enumerate([first, *lines]))


def test_interpolation_is_omegaconfs(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPS", "30")
    options = {
        "name": "b",
        "part": {"a": [1, 2.5, None, "007"], "b": "${.a.1}", "c": "${..name}-${.b}"},
        "copy": "${.part}",
        "inside": "${.copy.${.name}}",
        "items": ["${..part.a}", "${oc.select:nowhere,7}", "${oc.env:STEPS}", "\\${kept}"],
    }
    text = yaml.safe_dump({"model": {"name": "own:Model", "options": options}}).replace(" 007", " '007'")
    config = load_config(write(tmp_path, text), ["train.max_steps=${oc.env:STEPS}", "output=${train.epochs}"])
    assert config.model.options == OmegaConf.to_container(OmegaConf.create(options), resolve=True)
    assert (config.train.max_steps, config.output) == (30, "20")


def test_a_copied_section_takes_overrides_and_empty_references_stay_cheap(tmp_path):
    optimizer = load_config(None, ["optimizer.dense=${optimizer.tables}", "optimizer.dense.lr=2"]).optimizer
    assert (optimizer.dense.name, optimizer.dense.lr, optimizer.tables.lr) == ("RowWiseAdagrad", 2, 0.15)
    config = load_config(write(tmp_path, nested("''", "REF" * 10)), ["model.name=own:Model"])
    assert config.model.options["k10"] == ""


ALIASES = "".join(f"    k{n}: &k{n} [{', '.join([f'*k{n - 1}'] * 9)}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\ntrain:\n  epoch: 3\n", "line 3: unknown key train.epoch; did you mean train.epochs?"),
        ("seed: 1\nseed: 2\n", "line 2: seed is given twice"),
        ("train:\n\tepochs: 1\n", "line 2: not valid YAML: found a tab"),
        ("seed:\xa01\noutput: x\n", "line 1 has a non-breaking space"),
        ("- seed\n", "the config is a list"),
        ("# nothing\n", "is empty"),
        ("\0\1\2", "not a YAML text"),
        ("extends: config.yaml\n", "in a circle"),
        ("extends: gone.yaml\n", "gone.yaml does not exist"),
        ("extends: critoe\n", "did you mean criteo?"),
        ("&a {<<: *a}", "nested more than 32 deep"),
        pytest.param(nested("xxxxxxxxxx", "REF" * 10), "1,048,576 characters", id="nested text"),
        pytest.param(nested("[x]", "[" + "'REF', " * 9 + "]"), "more than 50,000 values", id="nested lists"),
        pytest.param(nested("x", "${oc.select:KEY}" * 10), "1,048,576 characters", id="nested resolvers"),
        pytest.param(nested("x", "REF" * 101), "at most 1,000 uses of ${...}, and one value 100", id="uses"),
        pytest.param(
            f"model.options: {{a: &a {'x' * 2000}, b: [{'*a, ' * 600}]}}",
            "1,048,576 characters",
            id="long aliases",
        ),
        (b"# \xc3\xa9\noutput: caf\xe9\n", "line 2: output holds a byte that is not in the file's encoding"),
        pytest.param("[" * 1000, "nested more than 32 deep", id="deep"),
        pytest.param("#" * 2**21, "larger than 1,048,576 bytes", id="large"),
        pytest.param(
            "model:\n  options:\n    k0: &k0 1\n" + ALIASES, "more than 50,000 values", id="aliases"
        ),
    ],
)
def test_a_bad_file_names_its_line_and_cause(tmp_path, text, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        load_config(write(tmp_path, text))


@settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, len(SAMPLE)), st.integers(0, 6), st.text("ab1 \n\t:-[]{},&*!|>'\"%$?~<.", max_size=5))
def test_a_mangled_file_loads_or_gives_our_error(tmp_path, start, cut, junk):
    try:
        assert isinstance(load_config(write(tmp_path, SAMPLE[:start] + junk + SAMPLE[start + cut :])), Config)
    except ConfigError as error:
        assert "\n" not in str(error)


def test_the_first_argument_is_a_config_unless_it_is_an_override(tmp_path):
    odd = str(write(tmp_path, SAMPLE, "lr=1.yaml"))
    assert split_arguments(["criteo", "seed=1"]) == ("criteo", ["seed=1"])
    assert split_arguments(["seed=1"]) == (None, ["seed=1"])
    assert split_arguments([odd]) == (odd, [])


def test_the_manual_lists_every_key():
    manual = (Path(__file__).parents[2] / "docs/configs.md").read_text()
    keys = list(all_keys(Config))
    leaves = [key for key in keys if not any(other.startswith(f"{key}.") for other in keys)]
    assert [
        key for key in leaves if not key.startswith(("data.", "topology.")) and f"`{key}`" not in manual
    ] == []


def test_no_annotation_needs_more_than_omegaconf_2_3():
    """Hydra pins that version, which refuses a union of a list with anything but None."""

    def annotations(section):
        for hint in typing.get_type_hints(section).values():
            yield from annotations(hint) if dataclasses.is_dataclass(hint) else [str(hint)]

    unions = [hint.removesuffix(" | None") for hint in annotations(Config)]
    assert "list[str]" in unions and [hint for hint in unions if "|" in hint and "[" in hint] == []


def test_references_may_point_forward_and_are_resolved_once(tmp_path):
    lines = nested("''", "REF" * 10).splitlines()
    backwards = write(tmp_path, "\n".join([*lines[:2], *reversed(lines[2:])]))
    assert set(load_config(backwards, ["model.name=own:Model"]).model.options.values()) == {""}
    config = load_config(None, ["output=${oc.select:data.path,none}", "data.path=${model.name}.csv"])
    assert config.output == "dlrm.csv"
    with pytest.raises(ConfigError, match="refers to itself"):
        load_config(None, ["output=${data.path}", "data.path=${output}"])
