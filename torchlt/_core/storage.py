"""Files of tensors and plain values. They are NumPy archives with a JSON index, so loading one runs no code."""

import dataclasses
import json
import os
import uuid
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

Location: TypeAlias = str | os.PathLike[str]
_VERSION = 1
_KINDS: dict[str, type] = {}


class Damaged(ValueError):
    """The file is cut short or corrupt, or was never one of ours."""


class Storable:
    """A result that `risk.load` can read back."""

    def __init_subclass__(cls) -> None:
        _KINDS.setdefault(cls.__name__, cls)

    def save(self, path: Location) -> None:
        """Write to ``path``, whole or not at all."""
        write(path, self)


def write(path: Location, value: object, *, replace: bool = True) -> None:
    """Write atomically. With ``replace=False``, a file that is there first raises ``FileExistsError``."""
    arrays: dict[str, Any] = {}
    index = json.dumps({"torchlt": _VERSION, "value": _encode(value, arrays)})
    draft = Path(path).with_name(f".{Path(path).name}.{uuid.uuid4().hex[:12]}.part")
    try:
        with open(draft, "xb") as file:
            np.savez(file, index=np.frombuffer(index.encode(), np.uint8), **arrays)
            file.flush()
            os.fsync(file.fileno())
        (os.replace if replace else os.link)(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def load(path: Location) -> Any:
    """Read a result that its ``save`` method wrote, with its tensors on the CPU. No code in the file is run."""
    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                arrays = dict(archive)
            index = json.loads(arrays["index"].tobytes())
            if (version := index["torchlt"]) == _VERSION:
                return _decode(index["value"], arrays)
        except Exception as error:  # one wrong bit can make zipfile or NumPy raise nearly anything
            raise Damaged(f"{path} is damaged, or was not saved by torchlt: {error!r}") from error
    raise ValueError(f"{path} has format version {version}, which needs a later torchlt than this")


def _encode(value: Any, arrays: dict[str, Any]) -> Any:
    if isinstance(value, Tensor):
        arrays[name := f"array{len(arrays)}"] = value.numpy(force=True)
        return {"tensor": name}
    if isinstance(value, Storable) and dataclasses.is_dataclass(value):
        fields = {field.name: _encode(getattr(value, field.name), arrays) for field in dataclasses.fields(value)}
        return {"kind": type(value).__name__, "fields": fields}
    if isinstance(value, dict):
        return {"dict": {key: _encode(item, arrays) for key, item in value.items()}}
    if isinstance(value, tuple):
        return [_encode(item, arrays) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, int | float | str | None) else str(value)  # a key of the caller's, such as a path


def _decode(value: Any, arrays: dict[str, Any]) -> Any:
    match value:
        case {"tensor": name}:
            return torch.from_numpy(arrays[name])
        case {"kind": kind, "fields": fields}:
            return _KINDS[kind](**_decode({"dict": fields}, arrays))
        case {"dict": items}:
            return {key: _decode(item, arrays) for key, item in items.items()}
        case list():
            return tuple(_decode(item, arrays) for item in value)
    return value
