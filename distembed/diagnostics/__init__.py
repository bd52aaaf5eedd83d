"""What `distembed doctor` checks, `distembed bench` times and `distembed plan --calibrate` measures."""

from distembed.diagnostics.bench import WORKLOADS, run_bench
from distembed.diagnostics.calibration import calibrate
from distembed.diagnostics.doctor import run_doctor
from distembed.diagnostics.environment import backend_on

__all__ = ["WORKLOADS", "backend_on", "calibrate", "run_bench", "run_doctor"]
