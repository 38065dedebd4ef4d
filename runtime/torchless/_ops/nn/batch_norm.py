"""Batch and instance normalisation. Running statistics are updated by `running_statistics` and nothing else."""

import math

from torchless._core.dtypes import FLOAT32, UINT8
from torchless._ops.nn.normalization import (
    along_channels,
    channel_affine,
    inverse_deviation,
    moments,
    normalize_channels,
    parameter,
    widened,
)
from torchless._ops.support.registry import lowers
from torchless._trace import Tensor, as_tensor, op, where


@lowers("aten.native_batch_norm", "aten._native_batch_norm_legit")
def native_batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The second and third results are the batch's mean and inverse deviation, which are empty unless training."""
    values = widened(input)
    if not training and running_mean is not None and running_var is not None:
        empty = as_tensor([], input.dtype)
        return _normalize(values, weight, bias, running_mean, running_var, eps).to(input.dtype), empty, empty
    mean, variance = (statistic.flatten() for statistic in moments(values, [0, *range(2, input.ndim)]))
    result = _normalize(values, weight, bias, mean, variance, eps)
    return result.to(input.dtype), mean.to(input.dtype), inverse_deviation(variance, eps).to(input.dtype)


@lowers("aten.batch_norm")
def batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    return native_batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps)[0]


@lowers("aten._native_batch_norm_legit.no_stats")
def batch_norm_no_stats(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, training: bool, momentum: float, eps: float
) -> tuple[Tensor, ...]:
    return native_batch_norm(input, weight, bias, None, None, training, momentum, eps)


@lowers("aten._native_batch_norm_legit_no_training", "aten._batch_norm_no_update")
def batch_norm_no_update(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    return *native_batch_norm(input, weight, bias, running_mean, running_var, False, momentum, eps), _reserve()


@lowers("aten._batch_norm_with_update", "aten._batch_norm_with_update_functional")
def batch_norm_with_update(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    """The last two results are the new running statistics, which only the functional form returns."""
    results = native_batch_norm(input, weight, bias, None, None, True, momentum, eps)
    return *results, _reserve(), *running_statistics(input, running_mean, running_var, momentum, False)


@lowers("aten._native_batch_norm_legit_functional")
def batch_norm_functional(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    results = native_batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps)
    if not training:
        return *results, running_mean, running_var
    return *results, *running_statistics(input, running_mean, running_var, momentum, False)


@lowers("aten.instance_norm")
def instance_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    if use_input_stats:
        return normalize_channels(widened(input), weight, bias, eps).to(input.dtype)
    return native_batch_norm(input, weight, bias, running_mean, running_var, False, momentum, eps)[0]


@lowers("torchless.running_statistics")
def running_statistics(
    input: Tensor, running_mean: Tensor, running_var: Tensor, momentum: float, per_instance: bool
) -> tuple[Tensor, Tensor]:
    """The running mean and variance after a training step on `input`. An empty input leaves them as they are."""
    if input.numel == 0:
        return running_mean, running_var
    values = widened(input)
    axes = [*([] if per_instance else [0]), *range(2, input.ndim)]
    mean, variance = moments(values, axes)
    count = as_tensor(math.prod(input.shape[axis] for axis in axes), values.dtype)
    has_elements = input.numel > 0

    def blend(running: Tensor, observed: Tensor) -> Tensor:
        average = op.ReduceMean(observed, [0]).flatten()
        blended = (average * momentum + running.to(values.dtype) * (1 - momentum)).to(running.dtype)
        return blended if has_elements is True else where(has_elements, blended, running)

    return blend(running_mean, mean), blend(running_var, variance * (count / (count - 1)))


def _normalize(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, eps: float
) -> Tensor:
    if input.dtype == FLOAT32:
        scale = parameter(weight, mean.shape, 1)
        shift = parameter(bias, mean.shape, 0)
        return op.BatchNormalization(input, scale, shift, mean.to(FLOAT32), variance.to(FLOAT32), epsilon=float(eps))
    factor = inverse_deviation(along_channels(variance, input), eps)
    return channel_affine((input - along_channels(mean, input)) * factor, weight, bias)


def _reserve() -> Tensor:
    """cuDNN's workspace, which is empty on a CPU."""
    return as_tensor([], UINT8)
