"""What every layer may use: element types, files, the disk cache, and what a GPU kernel is launched with."""
