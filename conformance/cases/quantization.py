"""The operators that PyTorch's quantisers put in an export. `test_quantized.py` has whole quantised programs."""

import executorch.exir.passes._quant_patterns_and_replacements  # noqa: F401  (defines the embeddings and mixed products)
import torch
import torch.ao.quantization.fx._decomposed

from conformance.case import Case, floats, ints, uniform

quantized = torch.ops.quantized_decomposed
INT8 = -128, 127, torch.int8


def levels(*shape):
    return ints(*shape, low=-128, high=128, dtype=torch.int8)


def steps(*shape):
    return uniform(*shape, low=0.01, high=0.05)


def per_tensor(x, q, scale, zero, low, high):
    return [
        (
            operator.default(values, 0.02, 3, *INT8),
            operator.tensor(values, scale, zero, *INT8),
            operator.tensor2(values, scale, zero, low, high, torch.int8),
        )
        for operator, values in ((quantized.quantize_per_tensor, x), (quantized.dequantize_per_tensor, q))
    ]


def per_channel(x, q, scales, zeros):
    settings = scales, zeros, 1, *INT8
    return quantized.quantize_per_channel(x, *settings), quantized.dequantize_per_channel(q, *settings)


def per_token(x, q, scales, zeros):
    settings = scales, zeros, *INT8
    return quantized.quantize_per_token(x, *settings), quantized.dequantize_per_token(q, *settings, torch.float32)


def per_group(x, q, scales, zeros):
    settings = scales, zeros, *INT8, 4
    return (
        quantized.quantize_per_channel_group(x, *settings),
        quantized.dequantize_per_channel_group(q, *settings, torch.float32),
    )


def parameters(x):
    settings = -128, 127, 1e-7, torch.int8
    return (
        quantized.choose_qparams.tensor(x, *settings),
        quantized.choose_qparams_symmetric.tensor(x, *settings),
        quantized.choose_qparams_per_token_asymmetric(x, torch.int8),
        quantized._choose_qparams_per_token_asymmetric_impl(x, torch.int8),
    )


def embedded(name, weight, low, high):
    scales = steps(5, 2)

    def run(indices):
        operator = getattr(quantized, name)
        settings = weight, scales, None, low, high, indices
        return operator.default(*settings), operator.dtype(*settings, dtype=torch.float32)

    return Case(name, run, ints(3, low=0, high=5))


CASES = [
    Case(
        "per-tensor",
        per_tensor,
        *(floats(3, 4, scale=2), levels(3, 4), steps(), torch.tensor(-2), torch.tensor(-100), torch.tensor(90)),
    ),
    Case("per-channel", per_channel, floats(2, 3, 4, scale=2), levels(2, 3, 4), steps(3), ints(3)),
    Case("per-token", per_token, floats(2, 3, 4, scale=2), levels(2, 3, 4), steps(2, 3, 1), ints(2, 3, 1)),
    Case("per-group", per_group, floats(3, 8, scale=2), levels(3, 8), steps(3, 2), ints(3, 2)),
    Case("parameters", parameters, floats(3, 8)),
    embedded("embedding_byte", levels(5, 8), -128, 127),
    embedded("embedding_4bit", levels(5, 4).view(torch.uint8), -8, 7),
    embedded("embedding_2bit", levels(5, 2).view(torch.uint8), -2, 1),
]
