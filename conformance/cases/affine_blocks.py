import torch
import torchao.quantization.quant_primitives  # noqa: F401  (registers the operators)

from conformance.case import Case, floats

ops = torch.ops.torchao


def round_trip(mapping, block, keepdim=False, low=-128, high=127):
    def function(x):
        scale, zero_point = ops.choose_qparams_affine(
            x, mapping, block, torch.int8, low, high, None, None, torch.int8, keepdim
        )
        levels = ops.quantize_affine(x, block, scale, zero_point, torch.int8, low, high)
        return scale, zero_point, levels, ops.dequantize_affine(levels, block, scale, zero_point, torch.int8, low, high)

    return Case(f"{mapping}-{block}", function, floats(4, 6), also=[(torch.zeros(4, 6),)])


CASES = [
    round_trip("SYMMETRIC", [1, 6], keepdim=True),
    round_trip("SYMMETRIC_NO_CLIPPING_ERR", [2, 3], low=-8, high=7),
    round_trip("ASYMMETRIC", [4, 6]),
    round_trip("ASYMMETRIC", [1, 2], keepdim=True),
]
