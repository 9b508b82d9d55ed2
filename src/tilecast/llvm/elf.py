"""The reader of ELF files, which the linkers share with the runtime."""

from tilecast.runtime.elf import *  # noqa: F403
