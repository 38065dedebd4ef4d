"""Runs the table in `cases/`, which has a file for each family of operators."""

import importlib
import pkgutil
import re

import pytest

import torchless
from conformance import cases
from conformance.case import reseed
from conformance.exporting import assert_same, eager, export, save_pt2, save_pte, to_values


def table():
    for family in pkgutil.iter_modules(cases.__path__):
        reseed()
        for case in importlib.import_module(f"{cases.__name__}.{family.name}").CASES:
            for kind in ("pt2", "pte") if case.pte else ("pt2",):
                yield pytest.param(case, kind, id=f"{family.name}/{case.name}.{kind}")


@pytest.mark.parametrize(("case", "kind"), list(table()))
def test_matches_torch(case, kind, tmp_path):
    save = save_pt2 if kind == "pt2" else save_pte
    path = save(export(case.function, case.inputs, case.dynamic), tmp_path / f"model.{kind}")
    if case.refused:
        with pytest.raises(torchless.LoadError, match=re.escape(case.refused)):
            torchless.load(path)
        return
    module = torchless.load(path, threads=1)
    for inputs in case.invalid:
        with pytest.raises((RuntimeError, IndexError, ValueError, ZeroDivisionError)):
            eager(case.function, inputs)
        with pytest.raises(torchless.InvalidArgumentError):
            module.forward(*to_values(inputs))
    for inputs in (case.inputs, *case.also):
        assert_same(module.forward(*to_values(inputs)), eager(case.function, inputs))
