"""Ctrl-C, or any other exception, at a chosen line of distembed's code."""

import linecache
import sys
from contextlib import contextmanager
from pathlib import Path

import distembed

_ROOTS = str(Path(distembed.__file__).parent), str(Path(distembed.__file__).parents[1] / "kernels")


class Interrupt:
    fired = False


@contextmanager
def interrupt_at(line, kind=KeyboardInterrupt):
    """Raises `kind` before the `line`th line that distembed runs in the block, and catches it at the end."""
    outcome, count = Interrupt(), 0

    def on_line(frame, event, _):
        nonlocal count
        # Python takes no signal as it leaves a `with` block, which shows here as a visit to its first line.
        source = linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip()
        if event == "line" and not source.startswith(("with ", "try:", "finally:", "_signal.")):
            count += 1
            if count == line:
                outcome.fired = True
                raise kind("injected")
        return on_line

    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename.startswith(_ROOTS) else None)
    try:
        yield outcome
    except BaseException as error:
        if not (outcome.fired and "injected" in str(error)):
            raise
    finally:
        sys.settrace(None)
