"""distembed as users install it: outside the checkout, with no compiler, Triton or FBGEMM."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from click.testing import CliRunner

import distembed
from distembed.experiment.cli import main
from tests.experiment.runs import SMALL

ROOT = Path(__file__).parents[1]
OFFLINE = "--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"
# Python runs this first in every process, ranks included.
SITE = f"""
import sys

sys.modules.update(fbgemm_gpu=None, torchrec=None, triton=None)
sys.path[:] = [path for path in sys.path if path not in {(str(ROOT), str(ROOT / "kernels"))}]
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(*arguments):
    run(sys.executable, "-m", "pip", "--disable-pip-version-check", *arguments, *OFFLINE)


def install(source, folder):
    site = folder / "site"
    pip("install", "--no-compile", "--target", site, source)
    (site / "sitecustomize.py").write_text(SITE)
    return site


def train(site, *arguments, **environment):
    """Runs the installed command with nothing else on PATH, and returns the run's summary."""
    inherited = {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "TMPDIR") if name in os.environ}
    paths = {"PATH": str(site / "bin"), "PYTHONPATH": str(site), "HOME": str(site.parent)}
    environment = inherited | paths | {"OMP_NUM_THREADS": "1"} | environment
    command = "distembed", "train", "default", *SMALL, "output=run", *arguments
    assert "test AUC" in run(*command, cwd=site.parent, env=environment)
    summary = json.loads((site.parent / "run/summary.json").read_text())
    assert summary["backend"] == "numba"
    return summary


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", "--wheel-dir", folder, ROOT)
    (path,) = folder.iterdir()
    return path


def test_the_wheel_holds_the_source_the_presets_and_the_licence(wheel):
    assert wheel.name == f"distembed-{distembed.__version__}-py3-none-any.whl"
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    about = {name for name in names if ".dist-info/" in name}
    assert any(name.endswith("/licenses/LICENSE") for name in about)
    expected = {"distembed/py.typed", "distembed_kernels/py.typed"}
    expected |= {f"distembed/configs/{path.name}" for path in ROOT.glob("configs/*.yaml")}
    for package in (ROOT / "distembed", ROOT / "kernels/distembed_kernels"):
        expected |= {str(path.relative_to(package.parent)) for path in package.rglob("*.py")}
    assert names - about == expected


def test_the_command_and_the_changelog_give_the_packages_version():
    assert CliRunner().invoke(main, ["--version"]).output == f"distembed, version {distembed.__version__}\n"
    assert f"\n## {distembed.__version__}\n" in (ROOT / "CHANGELOG.md").read_text("utf-8")


def test_an_installed_wheel_trains(wheel, tmp_path):
    site = install(wheel, tmp_path)
    assert train(site)["steps"] == 20
    assert list(site.rglob("*.nbi"))  # the kernels that ran were the installed ones


@pytest.mark.slow
def test_an_install_from_a_git_url_trains(tmp_path):
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("needs git and a clone")
    assert train(install(f"git+{ROOT.as_uri()}", tmp_path))["steps"] == 20


@pytest.mark.slow
def test_two_ranks_fill_a_cold_cache_at_once_and_the_next_run_compiles_nothing(wheel, tmp_path):
    site, arguments = install(wheel, tmp_path), ("sharding.kinds.*=row_wise", "--nproc=2")
    cold = train(site, *arguments)
    cache = {path: path.stat().st_mtime_ns for path in site.rglob("*.nb[ic]")}
    shutil.rmtree(tmp_path / "run")
    assert train(site, *arguments)["logloss"] == cold["logloss"] and cold["world_size"] == 2
    assert cache and cache == {path: path.stat().st_mtime_ns for path in site.rglob("*.nb[ic]")}


@pytest.mark.slow
def test_training_needs_no_writable_cache_folder(wheel, tmp_path):
    site, home = install(wheel, tmp_path), tmp_path / "home"
    # A file in a folder's place stops root too, which permissions would not.
    for path in (home, *(source.with_name("__pycache__") for source in list(site.rglob("*.py")))):
        path.touch()
    assert train(site, HOME=str(home))["steps"] == 20
    assert not list(tmp_path.rglob("*.nbi"))
