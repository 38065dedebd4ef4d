"""Takes a program from its saved graphs to those that will serve: measured for size, checked, and tuned."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from torchless._compiler import tuning
from torchless._compiler.checking import Fused, checked
from torchless._compiler.checking.running import NoVerdictError, Subject
from torchless._compiler.checking.samples import Inputs, in_order
from torchless._compiler.traits import traits_of
from torchless._compiler.tuning.trials import Trial
from torchless._core.errors import InvalidArgumentError, LoadError, NotFoundError, UnsupportedError
from torchless._core.manifest import TIMED_OUT, CompiledMethod, Decoding, Manifest
from torchless._engine.inputs import check_inputs
from torchless._engine.jobs import Build
from torchless._engine.runner import Runner
from torchless._engine.samples import HOW_TO_SUPPLY, Sample, Samples, must_be_usable
from torchless._engine.target import CPU

_MAX_SUPPLIED = 16
_MAX_BUNDLED = 4


def finish(
    job: Build,
    manifest: Manifest,
    fused: Callable[[str], Fused],
    decoding: Callable[[Subject, Runner], Decoding | None],
) -> tuple[Manifest, dict[str, Runner]]:
    """The final manifest, and the sessions of the check that are fit to serve. `fused` takes a method's name."""
    folder = job.folder
    target = job.target
    program = Path(job.files[0][1].name)
    _require_tunable(manifest, job.samples)
    methods = {name: replace(method, traits=traits_of(folder, method)) for name, method in manifest.methods.items()}
    replace(manifest, methods=methods).require_within(job.max_bytes)  # before any graph is run

    runners = {}
    for name, method in methods.items():
        if method.graph.file is None:
            continue
        subject = Subject(method.signature, folder, manifest.state, target.on_cpu())
        supplied = job.samples.get(name, ())
        advice = HOW_TO_SUPPLY.format(folder=f"{program.stem}.samples", method=name)
        method, runner = _checked(method, subject, fused(name), supplied, advice)
        method = replace(method, decoding=decoding(subject, runner))
        trial = functools.cache(functools.partial(Trial, subject, runner, method.bundled, supplied))
        try:
            if method.decoding and method.decoding.shared:
                methods[name] = tuning.tuned_on_text(method, subject, supplied, manifest.request, advice)
            else:
                methods[name] = tuning.tuned(method, folder, trial, manifest.request, target, advice)
        except NoVerdictError as error:
            raise LoadError(f"{name} could not be measured on its samples: {error}", "OutOfResources") from error
        if target.names == (CPU,) and methods[name].graph == runner.graph:
            runners[name] = runner

    finished = replace(manifest, methods=methods)
    tuning.require_provider_in_use(folder, finished, target)
    return finished, runners


def _require_tunable(manifest: Manifest, samples: Samples) -> None:
    request = manifest.request
    methods = manifest.methods.values()
    if request.precision != "float32" and manifest.is_interpreted and not any(method.graph.file for method in methods):
        reason = next((method.why_interpreted for method in methods if method.why_interpreted), None)
        raise UnsupportedError(
            f"it is compiled as it runs, so its {request.precision} cannot be measured at load: "
            + (reason or "the types of its inputs are not known; give it samples")
        )
    unknown = samples.keys() - manifest.methods.keys()
    if unknown and must_be_usable(request) and request.methods is None:
        raise NotFoundError(f"there are samples for {sorted(unknown)}, but the methods are {list(manifest.methods)}")


def _checked(
    method: CompiledMethod, subject: Subject, fused: Fused, supplied: Sequence[Sample], advice: str
) -> tuple[CompiledMethod, Runner]:
    given, warnings = _usable(supplied[:_MAX_SUPPLIED], method)
    given = given or [list(bundle.read(subject.folder).inputs) for bundle in method.bundled[:_MAX_BUNDLED]]
    outcome = checked(subject, fused, given, advice)
    if outcome.timed_out:
        (subject.folder / TIMED_OUT).touch()
    if outcome.warning:
        warnings.append(outcome.warning)

    graph = outcome.runner.graph
    unrepaired = replace(graph, file=graph.unrepaired_file or graph.file)
    if unrepaired.file != method.graph.file:  # it was compiled again, with fewer fusions
        method = replace(method, traits=traits_of(subject.folder, replace(method, graph=unrepaired)))
    signature = replace(method.signature, warnings=(*method.signature.warnings, *warnings))
    return replace(method, graph=graph, signature=signature), outcome.runner


def _usable(supplied: Sequence[Sample], method: CompiledMethod) -> tuple[list[Inputs], list[str]]:
    """The samples that fit the method, and a warning if there are others."""
    usable = []
    warnings = []
    for sample in supplied:
        try:
            inputs = in_order(sample, method.signature)
            check_inputs(method.signature, inputs)
        except InvalidArgumentError as error:
            warnings.append(f"a sample was left out of its check: {error}")
        else:
            usable.append(inputs)
    return usable, warnings[:1]
