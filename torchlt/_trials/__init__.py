"""The trial runner: blocks, seeds, progress, ranks and checkpoints for every experiment."""

from torchlt._trials.blocks import Block, Columns, as_sizes, block_length
from torchlt._trials.pages import Pages
from torchlt._trials.runner import Runner

__all__ = ["Block", "Columns", "Pages", "Runner", "as_sizes", "block_length"]
