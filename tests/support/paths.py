"""Where the tests lie. The files of earlier formats lie directly there, and are never moved or made again."""

from pathlib import Path

TESTS = Path(__file__).parents[1]
