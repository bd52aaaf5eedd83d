"""Runs a module or a script on the stand-in device, and fails if the device found a fault."""

import os
import runpy
import sys

from tests.support import stand_in

is_module = sys.argv[1:2] == ["-m"]
del sys.argv[: 1 + is_module]
if not sys.argv:
    sys.exit("usage: python -m tests.support.stand_in [-m module | script.py] [arguments]")
stand_in.install()
try:
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))
        runpy.run_path(sys.argv[0], run_name="__main__")
finally:
    stand_in.raise_faults()
