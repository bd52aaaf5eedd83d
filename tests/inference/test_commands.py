"""`distembed export` and `distembed predict`, on runs that were really trained."""

import json
import random
import re
import shutil
import zipfile

import pytest
import torch
from sklearn.metrics import roc_auc_score

from distembed.experiment.errors import ConfigError
from distembed.experiment.serving.served_model import ServedModel
from distembed.experiment.training.model_setup import open_run
from distembed.job import Job
from tests.experiment.runs import distembed, printed_rows, train
from tests.support.datafiles import write


def predictions(model, file, *overrides):
    return torch.tensor(
        [float(row["probability"]) for row in printed_rows("predict", model, file, *overrides)]
    )


def scores_of_the_run(folder, file):
    run = open_run(folder, Job(torch.device("cpu")))
    with torch.no_grad():
        return torch.cat([run.model(each.dense, each.sparse).sigmoid() for each in run.encoder.read(file)])


def aucs(output):
    return [float(auc) for auc in re.findall(r"AUC ([\d.]+)", output)]


@pytest.fixture(scope="module")
def clicks(tmp_path_factory):
    """A run on a CSV file with a text, a list and a number column, exported without loss."""
    folder = tmp_path_factory.mktemp("clicks")
    lines = [f"u{n % 37},{'a|b' if n % 3 else 'c'},{n % 11}.5,{int(n % 37 < 15)}" for n in range(600)]
    (folder / "clicks.csv").write_text("\n".join(["user,tags,price,clicked", *lines]))
    data = "data={label: clicked, sparse: [user], dense: [price], multi_hot: {tags: '|'}}"
    train(
        None,
        data,
        f"data.path={folder / 'clicks.csv'}",
        "train={epochs: 2, device: cpu}",
        f"output={folder / 'run'}",
    )
    distembed("export", folder / "run", "dtype=fp32", "evaluate=false")
    return folder


def test_the_file_alone_scores_raw_values_as_the_run_does(clicks, tmp_path):
    shutil.copy(clicks / "run" / "model.pt2", tmp_path)
    (new := tmp_path / "new.csv").write_text("price,tags,user\n3.5,a|c,u3\n,,\n1,never|seen,nobody\n")
    for file, rows in (new, 3), (clicks / "clicks.csv", 600):
        found = predictions(tmp_path / "model.pt2", file)
        assert len(found) == rows
        torch.testing.assert_close(found, scores_of_the_run(clicks / "run", file))


def test_a_file_without_a_header_is_scored_by_following_the_advice(clicks, tmp_path):
    run, labelled = clicks / "run", clicks / "clicks.csv"
    (bare := tmp_path / "bare.csv").write_text(labelled.read_text().partition("\n")[2])
    assert "set data.columns" in distembed("predict", run, bare, status=1).stderr
    found = predictions(run, bare, "data.columns=[user,tags,price,clicked]")
    torch.testing.assert_close(found, scores_of_the_run(run, labelled))


def test_a_pruned_fast_export_reports_its_tables_even_with_the_data_gone(clicks, tmp_path):
    run = shutil.copytree(clicks / "run", tmp_path / "run")
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("clicks.csv", "gone.csv"))
    options = "dtype=int4", "tables.tags=fp8", "keep=0", "prune_by=optimizer", "remap=hash", "portable=false"
    output = distembed("export", run, *options).stdout
    for expected in "user: 2 of 39 rows × 16, int4", "× 16, fp8", "× 1, fp16", "AUC not measured", "gone.csv":
        assert expected in output
    assert len(predictions(run, clicks / "clicks.csv")) == 600


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("dtype=int3", "expected one of int8"),
        ("dtpye=int4", "dtype"),
        ("tables.usr=int4", "matches no table"),
        ("keep=50", "expected 0 to 1"),
        ("remap=hash", "would be ignored"),
    ],
)
def test_a_bad_option_gets_one_line_and_keeps_the_old_file(clicks, option, message):
    before = (clicks / "run" / "model.pt2").read_bytes()
    error = distembed("export", clicks / "run", option, status=1).stderr
    assert message in error and error.count("\n") == 1
    assert (clicks / "run" / "model.pt2").read_bytes() == before


def test_predict_names_what_is_wrong_and_prints_no_scores(clicks, tmp_path):
    (tmp_path / "short.csv").write_text("user,price\nu1,2\n")
    whole = (clicks / "run" / "model.pt2").read_bytes()
    (tmp_path / "cut.pt2").write_bytes(whole[:-100])
    (tmp_path / "flipped.pt2").write_bytes(whole[:2000] + bytes([whole[2000] ^ 1]) + whole[2001:])
    for model, file, message in [
        (tmp_path, clicks / "clicks.csv", "write it with: distembed export"),
        (tmp_path / "nowhere", clicks / "clicks.csv", "nowhere"),
        (tmp_path / "cut.pt2", clicks / "clicks.csv", "damaged"),
        (tmp_path / "flipped.pt2", clicks / "clicks.csv", "damaged"),
        (clicks / "run", tmp_path / "short.csv", "tags"),
    ]:
        result = distembed("predict", model, file, status=1)
        assert message in result.stderr and not result.stdout


def test_a_bad_file_is_refused_before_the_program_is_loaded(clicks, tmp_path, monkeypatch):
    monkeypatch.delattr(torch.export, "load")
    (tmp_path / "new.csv").write_text("price,tags,user\n" + "1,a,u1\n" * 5000 + "ten,a,u1\n")
    assert (
        "line 5002, column 'price'"
        in distembed("predict", clicks / "run", tmp_path / "new.csv", status=1).stderr
    )


def test_kept_columns_pass_through_and_never_become_formulas(clicks, tmp_path):
    notes = ["007", "-1.5", 'é, "so"', "", "=1+1", "@home", "-a"]
    rows = [("note", "Tags", "user", "price"), *((note, "a|c", "u3", 1) for note in notes)]
    arguments = "predict", clicks / "run", write(tmp_path / "new.csv", rows)
    found = printed_rows(*arguments, "--keep", "note", "--keep", "TAGS")
    assert list(found[0]) == ["note", "TAGS", "probability"] and found[0]["TAGS"] == "a|c"
    assert [row["note"] for row in found] == [*notes[:4], "'=1+1", "'@home", "-a"]
    assert "did you mean 'note'" in distembed(*arguments, "--keep", "nota", status=1).stderr
    assert "two columns" in distembed(*arguments, "--keep", "probability", status=1).stderr


def test_an_onnx_export_scores_as_the_run_does(clicks, tmp_path):
    pytest.importorskip("onnxruntime")
    run = shutil.copytree(clicks / "run", tmp_path / "run", ignore=shutil.ignore_patterns("model.pt2"))
    assert "drop portable=false" in distembed("export", run, "format=onnx", "portable=false", status=1).stderr
    before, after = aucs(distembed("export", run, "format=onnx", "dtype=fp32").stdout)
    assert before == after and not (run / "model.pt2").exists()
    torch.testing.assert_close(
        predictions(run, clicks / "clicks.csv"), scores_of_the_run(run, clicks / "clicks.csv")
    )
    (tmp_path / "cut.onnx").write_bytes((run / "model.onnx").read_bytes()[:-100])
    assert "damaged" in distembed("predict", tmp_path / "cut.onnx", clicks / "clicks.csv", status=1).stderr


@pytest.mark.parametrize("flips", [4, pytest.param(400, marks=pytest.mark.slow)])
def test_a_flipped_bit_in_the_archives_headers_is_damage_or_harmless(flips, clicks, tmp_path):
    """Checksums cover the contents, so the headers are where a flip can surprise a reader."""
    whole, data = clicks / "run" / "model.pt2", tmp_path / "new.csv"
    data.write_text("price,tags,user\n3.5,a|c,u3\n")
    content, expected = whole.read_bytes(), list(ServedModel(whole).score_file(data, [], []))
    with zipfile.ZipFile(whole) as archive:
        places = [*range(archive.start_dir, len(content))]
        places += [each.header_offset + at for each in archive.infolist() for at in range(30)]
        # An entry's version, encryption flag and compression each raise an error of their own.
        chosen = [(archive.start_dir + at, bit) for at, bit in [(6, 7), (8, 0), (8, 6), (10, 2), (10, 6)]]
    chance, refused = random.Random(0), 0
    for at, bit in chosen + [(chance.choice(places), chance.randrange(8)) for _ in range(flips)]:
        flipped = tmp_path / "flipped.pt2"
        flipped.write_bytes(content[:at] + bytes([content[at] ^ 1 << bit]) + content[at + 1 :])
        try:
            assert list(ServedModel(flipped).score_file(data, [], [])) == expected
        except ConfigError as error:
            assert "flipped.pt2 is damaged" in str(error) and "\n" not in str(error)
            refused += 1
    assert refused > flips / 4


@pytest.mark.slow
def test_movietweetings_loses_little_and_predict_reproduces_its_scores(data_dir, tmp_path):
    folder, run = data_dir / "movietweetings-100k", tmp_path / "run"
    train(None, "movietweetings", f"data.path={folder}", "train.device=cpu", f"output={run}")
    trained = json.loads((run / "summary.json").read_text())["auc"]
    for dtype, cost in ("int4", 0.005), ("int8", 0.001):
        before, after = aucs(distembed("export", run, f"dtype={dtype}").stdout)
        assert before == pytest.approx(trained, abs=1e-4)
        assert before - after < cost
    found, expected = predictions(run, folder / "ratings.dat"), scores_of_the_run(run, folder / "ratings.dat")
    torch.testing.assert_close(found, expected, atol=5e-3, rtol=0)
    liked = [int(line.split("::")[2]) >= 8 for line in (folder / "ratings.dat").read_text().splitlines()]
    assert roc_auc_score(liked, found) > trained  # four fifths of these rows were trained on
