"""A slice of `conformance/random_programs.py`: every type, strided inputs, updates through views, and dynamic sizes."""

import pytest
import torch
from program_generator import BATCH, FLAVOURS, random_program
from random_programs import Case, Checker
from support import fenced


def check(seeds, **options):
    outcomes = Checker(options, fenced).of_seeds(seeds)
    for seed, (verdict, reason) in zip(seeds, outcomes, strict=True):
        is_outside_export = verdict == "refused" and reason.startswith("at size")
        assert verdict == "right" or is_outside_export, f"{reason}\n{random_program(seed)}"


def first_seeds(flavour, count):
    first = FLAVOURS.index(flavour) * BATCH
    return range(first, first + count)


@pytest.mark.filterwarnings("ignore:var")  # Of an empty dimension.
@pytest.mark.parametrize("flavour", sorted(set(FLAVOURS)), ids=["static", "updates", "dynamic", "dynamic updates"])
@pytest.mark.sampled
def test_random_programs(flavour):
    check(first_seeds(flavour, 20))


def test_random_programs_on_a_gpu(two_gpus):
    check(first_seeds((False, False), 12), **two_gpus)


def test_one_wrong_element_is_noticed():
    for program in map(random_program, range(BATCH)):
        case = Case(program, None, program.values(program.tensors()))
        inputs = [case.expected["x0"], case.expected["x1"]]
        first, *others = (case.expected[name] for name in program.results)
        assert case.judge([first, *others], inputs)[0] == "right"
        if first.dtype is torch.float32 and first.numel() and first.isfinite().all():
            spoiled = first.flatten().clone()
            spoiled[-1] += 100
            assert case.judge([spoiled.view(first.shape), *others], inputs)[0] == "wrong"
