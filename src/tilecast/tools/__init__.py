"""What the commands do beside compiling and running: comparing, tuning, reporting, pruning and translating NVVM."""
