"""`im2col` and `col2im` (`F.unfold` and `F.fold`): cutting images into patches, and adding patches up into images."""

import math

from torchless._ops.support.arguments import per_axis
from torchless._ops.support.promotion import common
from torchless._ops.support.registry import lowers
from torchless._ops.support.sliding_windows import batched, fold, sliding, unfold
from torchless._trace import Size, Tensor


@lowers("aten.im2col")
def im2col(self: Tensor, kernel_size: list[int], dilation: list[int], padding: list[int], stride: list[int]) -> Tensor:
    windows = sliding(2, kernel_size, stride, padding, padding, dilation)
    patches = batched(self, 2, lambda input: unfold(input, windows))
    return patches.reshape([*self.shape[:-3], math.prod(patches.shape[-5:-2]), math.prod(patches.shape[-2:])])


@lowers("aten.col2im", promote=common("self"))
def col2im(
    self: Tensor,
    output_size: list[Size],
    kernel_size: list[int],
    dilation: list[int],
    padding: list[int],
    stride: list[int],
) -> Tensor:
    sizes = per_axis(output_size, 2)
    windows = sliding(2, kernel_size, stride, padding, padding, dilation)
    tables = [window.positions(window.count(size)) for window, size in zip(windows, sizes, strict=True)]
    kernel, counts = zip(*(table.shape for table in tables), strict=True)
    patches = self.reshape([*self.shape[:-2], self.shape[-2] // math.prod(kernel), *kernel, *counts])
    return batched(patches, 4, lambda input: fold(input, tables, sizes))
