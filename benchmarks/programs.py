"""The one-core C++ peers of the shattering targets, built from a folder that the user names.

``threshold_count.cpp`` takes a number of variables as its argument, and prints "count seconds".
``vc_search.cpp`` reads a matrix, with a line such as 01101 for each row, and prints "dimension seconds".
"""

import os
import subprocess
from pathlib import Path

THRESHOLD_SOURCE = "threshold_count.cpp"
VC_SOURCE = "vc_search.cpp"


def threshold_variables(small: bool) -> int:
    return 4 if small else 7


def build(source: Path, folder: Path) -> Path | None:
    """Compile a program into ``folder``. If that fails, say why and give ``None``: our own figure is still wanted."""
    program = folder / source.stem
    command = [os.environ.get("CXX", "c++"), "-O3", "-march=native", "-std=c++20", source, "-o", program]
    try:
        subprocess.run(command, check=True, timeout=30)
    except (OSError, subprocess.SubprocessError) as error:
        print(f"{source} did not compile, so its stage has no peer: {error}", flush=True)
        return None
    return program
