"""The marker `sampled`: a few of a test's cases have every value of each parameter, and the others are sweeps."""

import collections

import pytest


def mark_sweeps(items):
    """The cases on a GPU take no time to speak of, so they all stay."""
    tests = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled") and not item.get_closest_marker("gpu"):
            tests[item.function].append(item)
    for cases in tests.values():
        sample = covering([_choices(case) for case in cases])
        for index, case in enumerate(cases):
            if index not in sample:
                case.add_marker(pytest.mark.sweep)


def covering(cases):
    """The indices of some cases that between them make every choice. Each case is a set of choices."""
    uses = dict.fromkeys(set().union(*cases), 0)

    def novelty(index):
        """Where a choice must be repeated, the least used is best."""
        counts = [uses[choice] for choice in cases[index]]
        return counts.count(0), -sum(counts)

    sample = set()
    while not all(uses.values()):
        best = max(range(len(cases)), key=novelty)
        sample.add(best)
        for choice in cases[best]:
            uses[choice] += 1
    return sample


def _choices(case):
    """One for each `parametrize`, however many names it has, and one for each parametrised fixture."""
    values = dict(case.callspec.params)
    choices = set()
    for mark in case.iter_markers("parametrize"):
        names = (mark.args[0],) if isinstance(mark.args[0], str) else mark.args[0]
        choices.add((names, *(id(values.pop(name)) for name in names)))
    return choices | set(values.items())
