"""Running one model's code for many trials at once, with no compiler.

`record` turns a function of tensors into a `Tape` of ATen calls. `run_batched` plays a tape on tensors with a leading
dimension of trials. A `Program` records what that does in turn, and repeats it in buffers that are made once.
"""

from torchlt._batching.calls import Unstackable, is_recording
from torchlt._batching.checks import check_batching, check_replay
from torchlt._batching.draws import Draws
from torchlt._batching.interpreter import run_batched
from torchlt._batching.mapped import Mapped
from torchlt._batching.program import Program
from torchlt._batching.python_state import PythonState
from torchlt._batching.tape import Tape, record, watching

__all__ = [
    "Draws",
    "Mapped",
    "Program",
    "PythonState",
    "Tape",
    "Unstackable",
    "check_batching",
    "check_replay",
    "is_recording",
    "record",
    "run_batched",
    "watching",
]
