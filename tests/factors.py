"""Test cases from several factors, without their whole product, and their split between the two tiers."""

from itertools import combinations, product

import pytest


def pairwise(*factors, allowed=lambda *_: True):
    """Cases in which each value of a factor meets each value of every other factor. The choice is greedy."""
    cases = {case: set(combinations(enumerate(case), 2)) for case in product(*factors) if allowed(*case)}
    unmet, chosen = set().union(*cases.values()), []
    while unmet:
        best = max(cases, key=lambda case: len(cases[case] & unmet))
        chosen.append(best)
        unmet -= cases[best]
    return chosen


def in_turn(*factors):
    """Cases in which each value occurs at least once. Shorter factors start again."""
    factors = [list(values) for values in factors]
    return [tuple(values[n % len(values)] for values in factors) for n in range(max(map(len, factors)))]


def tiers(quick, full):
    """Parameters for pytest: `quick` runs in `make test`, and `make test-full` adds the rest of `full`."""
    quick = list(quick)

    def parameter(case, marks=()):
        return pytest.param(*(case if isinstance(case, tuple) else [case]), marks=marks)

    return [*map(parameter, quick), *(parameter(case, pytest.mark.full) for case in full if case not in quick)]
