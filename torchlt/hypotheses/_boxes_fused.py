# mypy: allow-untyped-decorators
"""Where the next face of a tight box may go, for point sets that fit one word."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit
def _allowed_faces(
    owners_at: tl.tensor,
    members_at: tl.tensor,
    faces_at: tl.tensor,
    on_face_at: tl.tensor,
    inside_at: tl.tensor,
    allowed_at: tl.tensor,
    total: tl.tensor,
    N: tl.constexpr,
    FACES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = index < total
    node = index // N
    place = tl.load(owners_at + node, live, other=0) * N + index % N
    allowed = (tl.load(on_face_at + place) & tl.load(members_at + node, live, other=0)) != 0
    inside = tl.load(inside_at + place)
    for face in tl.static_range(FACES):
        allowed = allowed & ((tl.load(faces_at + node * FACES + face, live, other=0) & inside) != 0)
    tl.store(allowed_at + index, allowed.to(tl.uint8), live)


def allowed_faces(owners: Tensor, members: Tensor, faces: Tensor, on_face: Tensor, inside: Tensor) -> Tensor:
    allowed = owners.new_empty(len(owners), inside.shape[1], dtype=torch.uint8)
    inputs = [tensor.contiguous() for tensor in (owners, members, faces if faces.numel() else members, on_face, inside)]
    with torch.cuda.device_of(owners):
        grid = (triton.cdiv(allowed.numel(), _BLOCK),)
        _allowed_faces[grid](*inputs, allowed, allowed.numel(), N=inside.shape[1], FACES=faces.shape[1], BLOCK=_BLOCK)
    return allowed.view(torch.bool)
