"""Holds the session that will serve a method to the plain graph, which has no fusion and meets no optimiser.

If they disagree, it finds the fewest fusions of ours and optimisers of onnxruntime's to turn off.
"""

import functools
from collections.abc import Callable, Collection, Sequence, Set
from dataclasses import dataclass

from msgspec.structs import replace

from torchless._compiler import repairs
from torchless._compiler.checking.reference import Reference
from torchless._compiler.checking.running import NoVerdictError, Subject
from torchless._compiler.checking.samples import Inputs
from torchless._compiler.repairs import Repaired
from torchless._core.errors import Error
from torchless._core.manifest import Graph
from torchless._engine import optimizers
from torchless._engine.runner import Runner


@dataclass(frozen=True)
class Fused:
    """A method's graph with all our fusions, and the means to compile it with fewer."""

    graph: Graph
    fusions: Set[str] = frozenset()
    without: Callable[[Set[str]], Graph] | None = None


@dataclass(frozen=True)
class Checked:
    runner: Runner
    """The session that was checked. Its graph says what is turned off."""
    warning: str | None = None
    timed_out: bool = False
    """There is no verdict yet, and another try may reach one."""


def checked(subject: Subject, fused: Fused, given: Sequence[Inputs], how_to_supply: str) -> Checked:
    """What to serve. With no verdict that is the plain graph. Raises LoadError if onnxruntime can load no variant."""
    variants = _Variants(subject, fused)
    outcome = _judged(variants, given, how_to_supply)
    variants.delete_all_but(outcome.runner.graph)
    return outcome


def _judged(variants: "_Variants", given: Sequence[Inputs], how_to_supply: str) -> Checked:
    subject = variants.subject
    try:
        try:
            reference = Reference(subject, variants.plain, given)
        except Error:
            # Optimisers can remove a node that has no kernel. If they do not, this raises the same error.
            runner = subject.runner(variants.graph(()))
            return Checked(runner, "its optimised graph is not checked, because onnxruntime cannot load the plain one")
        if not reference.calls:
            return _unchecked(variants, f"it takes none of the inputs that were tried; {how_to_supply}")
        return _fastest_that_agrees(variants, reference)
    except MemoryError:
        return _unchecked(variants, "comparing ran out of memory; the next load will try again", timed_out=True)
    except NoVerdictError as error:
        return _unchecked(variants, f"{error}; the next load will try again", timed_out=True)


def _unchecked(variants: "_Variants", reason: str, timed_out: bool = False) -> Checked:
    graph = replace(variants.graph([*variants.fusions, *optimizers.REWRITING]), is_checked=False)
    runner = Runner(graph, variants.subject.folder, variants.subject.target)
    return Checked(runner, f"it runs without fusions, because they could not be checked: {reason}", timed_out)


def _fastest_that_agrees(variants: "_Variants", reference: Reference) -> Checked:
    def agreeing(turned_off: Collection[str]) -> Runner | None:
        try:
            runner = variants.subject.runner(variants.graph(turned_off))
        except Error:
            return None
        return runner if reference.agrees(runner) else None

    runner = agreeing(())
    if runner:
        return Checked(runner)
    # Where turning off either of two would do, the earlier one is kept. Folding often only prepares another's fault.
    suspects = [optimizers.PREPACKING, *optimizers.FOLDING, *sorted(variants.fusions), *optimizers.REWRITING]
    if agreeing(suspects):
        culprits = _fewest(suspects, lambda turned_off: agreeing(turned_off) is not None)
    else:
        culprits = [*sorted(variants.fusions), optimizers.ALL_OPTIMIZERS, optimizers.PREPACKING]
    names = [f"the fusion of {name}" if name in variants.fusions else f"onnxruntime's {name}" for name in culprits]
    verb = "is" if len(names) == 1 else "are"
    warning = f"{' and '.join(names)} {verb} turned off: the optimised graph did not give the plain graph's answers"
    return Checked(variants.subject.runner(variants.graph(culprits)), warning)


def _fewest(suspects: Sequence[str], is_enough: Callable[[list[str]], bool]) -> list[str]:
    """Bisects for the suspects that must stay off. All of them are enough, and none is not."""
    culprits = list(suspects)

    def acquit(group: Sequence[str]) -> None:
        others = [name for name in culprits if name not in group]
        if others and is_enough(others):
            culprits[:] = others
        elif len(group) > 1:
            acquit(group[: len(group) // 2])
            acquit(group[len(group) // 2 :])

    acquit(suspects)
    return culprits


class _Variants:
    """The method's graphs with some fusions or optimisers turned off. Each is compiled once."""

    def __init__(self, subject: Subject, fused: Fused) -> None:
        self.subject = subject
        self._fused = fused
        self._made: dict[frozenset[str], Repaired] = {}
        self.fusions = frozenset(fused.fusions | self._without(frozenset()).fusions)

    @functools.cached_property
    def plain(self) -> Repaired:
        return self._without(self.fusions | repairs.FUSIONS if self.fusions else frozenset())

    def graph(self, turned_off: Collection[str]) -> Graph:
        left_out = self.fusions.intersection(turned_off)
        graph = (self.plain if left_out == self.fusions else self._without(left_out)).graph
        return replace(graph, turned_off=(*graph.turned_off, *(name for name in turned_off if name not in left_out)))

    def delete_all_but(self, kept: Graph) -> None:
        graphs = [variant.graph for variant in self._made.values()]
        names = {name for graph in graphs for name in (graph.file, graph.unrepaired_file) if name}
        for name in names - {kept.file, kept.unrepaired_file}:
            (self.subject.folder / name).unlink()

    def _without(self, fusions: frozenset[str]) -> Repaired:
        if fusions not in self._made:
            graph = self._fused.graph
            if self._fused.without and not fusions.isdisjoint(self._fused.fusions):
                graph = self._fused.without(fusions)
            suffix = f".cpu-{len(self._made)}.onnx"
            self._made[fusions] = repairs.for_cpu(
                graph, self.subject.folder, fusions, suffix, self.subject.signature.inputs
            )
        return self._made[fusions]
