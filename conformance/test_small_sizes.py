"""No input may end the process: at sizes of 0, 1 and 2, each lowering gives PyTorch's answer or refuses the call.

Where PyTorch rejects a call, a result without elements passes too. A fault that this finds belongs in
`cases/small_sizes.py`, for `make test` to replay.
"""

import functools
import re

import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch import nn

from conformance.case import Case, floats, ints
from conformance.recording import cases_of
from conformance.runtime import Model
from conformance.sweep import samples_in, sweep, sweep_mobile
from tests.operators.replay import replay
from tests.operators.store import families

EXCUSES = {
    "PyTorch's answer is an accident: unwritten memory, another dtype or shape for nothing, or a placeholder": """
        aten.multilabel_margin_loss_forward aten.bincount aten._native_multi_head_attention llama.update_cache
        associative-scan-pointwise aten._grouped_mm aten._unsafe_masked_index aten.pixel_unshuffle""",
    "Their later results are workspace for gradients, which PyTorch fills from the transpose if the strides allow": """
        aten._linalg_det aten._linalg_slogdet aten._linalg_solve_ex""",
    "A vector's sign is LAPACK's own choice; cases/factorization.py compares what the vectors rebuild": """
        aten.linalg_svd aten._linalg_svd aten.svd aten.linalg_eigh aten._linalg_eigh""",
    "As in LAPACK, there may be fewer factors than reflectors": "aten.ormqr",
    "PyTorch's kernel does not check that its operands' sizes agree": """
        aten._cholesky_solve_helper aten._scaled_dot_product_flash_attention_for_cpu llama.custom_sdpa""",
    "An operand that the result does not depend on may have any size": """
        aten.addmm aten.addmv aten.rrelu_with_noise aten.rrelu_with_noise_functional aten.to""",
    "An operand of size 1 is broadcast where PyTorch wants it whole": """
        aten.select_scatter aten.slice_scatter aten._transformer_encoder_layer_fwd
        quantized_decomposed.quantize_per_channel quantized_decomposed.dequantize_per_channel
        quantized_decomposed.quantize_per_channel_group quantized_decomposed.embedding_2bit
        quantized_decomposed.embedding_4bit batched-sums addmm-scaled linear matmul-broadcast cdist
        transposed-times-vector cache""",
    "PyTorch rejects a sum or a set of nothing, which has a value": """
        aten.bilinear bilinear aten.multi_margin_loss aten.multilabel_margin_loss aten._chunk_cat aten.unique_dim
        aten.unique_consecutive aten._native_batch_norm_legit aten._native_batch_norm_legit_functional
        aten._batch_norm_with_update aten.native_group_norm aten.native_layer_norm""",
    "Python code rejects the call, and the export has no trace of that": """
        by-channel by-channel-dynamic sizes instance_norm-of-no-tokens batch_norm-tracks-nothing""",
}
"""The operators and cases that may differ from PyTorch, by the reason. They still must not end the process."""
WHOLE_IS_SLOW = ("recurrent", "resampling")
"""These take minutes to export, and are swept operator by operator or in `cases/small_sizes.py`."""
EXCUSED = tuple(f"{name}." for names in EXCUSES.values() for name in names.split())


@functools.cache
def samples():
    """For each family, a sample of each form that no earlier family has."""
    seen = set()
    found = {family: [] for family in families()}
    for family in sorted(found, key=lambda family: family in ("aliases", "internals")):
        for case in cases_of(family):
            for sample in () if case.refused else samples_in(case):
                if sample.form not in seen:
                    seen.add(sample.form)
                    found[family].append(sample)
    return found


def faults_in(recordings):
    """A program that does not load with every size dynamic takes no calls, and so has no fault here."""
    exported = [recording for recording in recordings if recording is not None]
    return [
        f"{recording.name}: {fault}"
        for recording, outcome in zip(exported, replay(exported), strict=True)
        for fault in outcome.faults
        if not fault.startswith("the load: refused")
        if not (recording.name.startswith(EXCUSED) and re.search(r": (wrong|answered)", fault))
    ]


def recordings_of_operators(family):
    return [sweep(sample.as_case(), "pt2") for sample in samples()[family]]


def recordings_for_mobile(family):
    one_of_each = {sample.form[0]: sample for sample in reversed(samples()[family])}
    return [sweep_mobile(sample.as_case()) for sample in one_of_each.values()]


def recordings_of_cases(family):
    """Whole cases have constant weights, sizes that are computed, and neighbours to fuse with."""
    found = []
    for case in cases_of(family):
        if not case.refused and family not in WHOLE_IS_SLOW:
            kinds = case.kinds if case.dynamic or family == "fusions" else case.kinds[1:]
            found += [sweep(case, kind) for kind in kinds]
    return found


@pytest.mark.parametrize("recordings", [recordings_of_operators, recordings_for_mobile, recordings_of_cases])
@pytest.mark.parametrize("family", families())
def test_the_table(family, recordings):
    faults = faults_in(recordings(family))
    assert not faults, "\n".join(faults)


def network():
    layers = nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2), nn.Conv2d(32, 32, 1), nn.AvgPool2d(2, 2)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 4)).eval()


def encoder():
    def run(self, tokens):
        x = self.table(tokens)
        return self.second(F.gelu(self.first(x)))

    return Model(run, table=nn.Embedding(10, 64), first=nn.Linear(64, 128), second=nn.Linear(128, 64))


def with_int8():
    return replace(sweep(Case("encoder", encoder(), ints(2, 3, low=0)), "pt2"), precision="int8")


def statically_quantised(model, kind, *inputs):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    dynamic = [dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) for x in inputs]
    program = torch.export.export(model, inputs, dynamic_shapes=dynamic)
    quantizer = xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config())
    observed = prepare_pt2e(program.module(check_guards=False), quantizer)
    observed(*inputs)
    converted = convert_pt2e(observed)
    return sweep(Case("quantised", lambda *given: converted(*given), *inputs), kind)


def quantised_product():
    import torch.ao.quantization.fx._decomposed

    def rounded(x):
        settings = 0.05, 0, -128, 127, torch.int8
        operators = torch.ops.quantized_decomposed
        return operators.dequantize_per_tensor(operators.quantize_per_tensor(x, *settings), *settings)

    return sweep(
        Case("product", lambda x, y: rounded(rounded(x) @ rounded(y)), floats(2, 3, 4), floats(2, 4, 5)), "pt2"
    )


def with_four_bits():
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, quantize_
    from torchao.quantization.granularity import PerGroup

    model = encoder()
    quantize_(model, Int8DynamicActivationIntxWeightConfig(weight_dtype=torch.int4, weight_granularity=PerGroup(32)))
    return sweep(Case("four-bits", model, ints(2, 3, low=0)), "xnnpack.pte")


ROUNDED = {
    "int8": with_int8,
    "static-int8": lambda: statically_quantised(network(), "pt2", floats(2, 3, 12, 12)),
    "static-int8-xnnpack": lambda: statically_quantised(network(), "xnnpack.pte", floats(2, 3, 12, 12)),
    "quantised-product": quantised_product,
    "four-bits": with_four_bits,
}


@pytest.mark.parametrize("name", ROUNDED)
def test_integer_kernels(name):
    recording = replace(ROUNDED[name](), rounded=True)
    (outcome,) = replay([recording])
    assert not outcome.faults, "\n".join(outcome.faults)
    assert len(outcome.refusals) < sum(call.outputs is not None for call in recording.calls)
