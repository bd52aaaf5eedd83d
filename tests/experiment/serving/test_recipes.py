"""The manual's two serving recipes, as written."""

import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import distembed as de
from distembed.experiment import Predictor
from tests.experiment.runs import train
from tests.experiment.serving.shop import HEADER, purchases, train_shop
from tests.support.datafiles import write
from tests.test_manual import FENCE, RECIPES


def blocks(title):
    section = RECIPES.read_text("utf-8").partition(f"## {title}\n")[2].partition("\n## ")[0]
    return [block[2] for block in FENCE.finditer(section)]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_the_fastapi_server_answers_and_follows_its_file(tmp_path, monkeypatch, caplog):
    testclient = pytest.importorskip("fastapi.testclient")
    monkeypatch.chdir(tmp_path)
    train_shop(tmp_path / "monday", "retrieval")
    write(tmp_path / "new.csv", [HEADER, *purchases(1, range(25, 40))])
    train(None, "init_from=monday", "data.path=new.csv", "output=tuesday")
    Path("current.txt").write_text("monday\n")
    exec(compile(blocks("A Predictor behind FastAPI")[0], RECIPES, "exec"), server := {})
    server["SECONDS"], rows = 0.02, [{"user": "u27", "item": 3, "tags": ["new"], "price": None}]

    with testclient.TestClient(server["app"]) as client:
        assert client.post("/predict", json=rows).json() == Predictor("monday").predict(rows).to_pylist()
        refused = client.post("/predict", json=[rows[0] | {"price": "ten"}])
        assert refused.status_code == 422 and "column 'price'" in refused.json()["detail"]

        Path("current.txt").write_text("nowhere")
        wait_until(lambda: "still serving monday" in caplog.text)
        assert client.get("/recommend/u35").status_code == 422

        Path("current.txt").write_text("tuesday\n")
        wait_until(lambda: client.get("/recommend/u35").status_code == 200)
        assert client.get("/recommend/u35").json() == Predictor("tuesday").recommend(["u35"]).to_pylist()


@pytest.mark.slow
def test_cpp_gets_the_quantised_copys_answer_from_a_compiled_package(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    compiling, program, commands = blocks("Calling a model from C++")
    exec(compile(compiling, RECIPES, "exec"), made := {})
    Path("serve.cpp").write_text(program)
    done = subprocess.run(["sh", "-ec", commands], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    ids, lengths = torch.tensor([7, 8, 9, 1, 2, 999]), torch.tensor([1, 1, 1, 2, 0, 1])
    expected = made["small"](de.KeyedJaggedTensor(["user", "item"], ids, lengths=lengths)).values()
    found = torch.tensor([*map(float, done.stdout.split())]).view(3, 64)
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)
    assert "refused: " in done.stderr
