"""What every part needs: inputs, seeds, memory, files, ranks and progress."""
