"""A job for torchrun, in which the ranks share the blocks of a fit and the points of a prediction."""

import sys
from pathlib import Path

import pytest
import torch
from torch import distributed

from torchlt import gp


def results(group):
    generator = torch.Generator().manual_seed(0)
    x, noise = torch.rand(2, 300, 2, dtype=torch.float64, generator=generator)
    y = (6 * x[:, 0]).sin() + noise[:, 0]
    found = []
    for model in (gp.GPRegression(x, y, neighbours=16), gp.GPClassification(x, y > 0.5, neighbours=16)):
        prediction = model.fit(group=group).predict(x[:7] + 0.01, group=group)
        found += [model.report.log_evidence, prediction.mean, prediction.variance]
    return found


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    rank, world = distributed.get_rank(), distributed.group.WORLD
    torch.save(results(world), Path(sys.argv[1]) / f"{rank}.pt")
    with pytest.raises(ValueError, match="checksum of the data"):
        gp.GPRegression(range(9), torch.arange(9) * rank, neighbours=2).fit(group=world)
    distributed.destroy_process_group()
