"""Classification losses: NLL, cross entropy and the margin losses. Classes lie along dim 1, or 0 without a batch."""

from torchless._core.dtypes import INT64
from torchless._ops.nn.losses import MEAN, NONE, reduced
from torchless._ops.nn.softmax import log_softmax
from torchless._ops.reduction.reductions import sum as total
from torchless._ops.support.arguments import checked_indices
from torchless._ops.support.promotion import common, compute_dtype, result_type
from torchless._ops.support.registry import lowers
from torchless._trace import Scalar, Size, Tensor, arange, as_tensor, check, op, same_size, where


@lowers("aten.nll_loss_forward", "aten.nll_loss2d_forward", promote=common("self", "weight"))
def nll_loss_forward(
    self: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: Size
) -> tuple[Tensor, Tensor]:
    """The loss, and the total weight of the targets."""
    axis = _class_axis(self)
    target = target.to(INT64).reshape(target.shape if axis else [])
    for found, wanted in zip(target.shape, (*self.shape[:axis], *self.shape[axis + 1 :]), strict=False):
        check(same_size(found, wanted), "the targets must have the shape of the scores without their classes")
    ignored = target.eq(ignore_index)
    classes = checked_indices(where(ignored, 0, target), self.shape[axis])
    weights = where(ignored, 0, as_tensor(1, self.dtype) if weight is None else weight.take(0, classes))
    losses = where(ignored, 0, -_picked(self, axis, classes.unsqueeze(axis)).squeeze(axis) * weights)
    count = as_tensor(0, self.dtype) if reduction == NONE and axis else total(weights)
    return reduced(losses, reduction, count), count


@lowers("aten.nll_loss", "aten.nll_loss2d", "aten.nll_loss_nd")
def nll_loss(
    self: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = MEAN, ignore_index: Size = -100
) -> Tensor:
    return nll_loss_forward(self, target, weight, reduction, ignore_index)[0]


@lowers("aten.cross_entropy_loss")
def cross_entropy_loss(
    self: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = MEAN,
    ignore_index: Size = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    dtype = result_type(self, *(tensor for tensor in (target, weight) if tensor is not None))
    wide = compute_dtype(dtype)
    scores = self.to(wide)
    weight = None if weight is None else weight.to(wide)
    if target.is_float:
        return _against_probabilities(scores, target.to(wide), weight, reduction, label_smoothing).to(dtype)
    return _against_classes(scores, target, weight, reduction, ignore_index, label_smoothing).to(dtype)


def _against_probabilities(
    scores: Tensor, target: Tensor, weight: Tensor | None, reduction: int, smoothing: float
) -> Tensor:
    axis = _class_axis(scores)
    if smoothing:
        target = target * (1 - smoothing) + as_tensor(smoothing, scores.dtype) / scores.shape[axis]
    return reduced(-_over_classes(log_softmax(scores, axis) * target, weight), reduction)


def _against_classes(
    scores: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: Size, smoothing: float
) -> Tensor:
    axis = _class_axis(scores)
    log_probabilities = log_softmax(scores, axis)
    loss, count = nll_loss_forward(log_probabilities, target, weight, reduction, ignore_index)
    if not smoothing:
        return loss
    uniform_loss = -_over_classes(log_probabilities, weight) / scores.shape[axis]
    uniform_loss = where(target.to(INT64).eq(ignore_index), 0, uniform_loss)
    return loss * (1 - smoothing) + reduced(uniform_loss, reduction, count) * smoothing


@lowers("aten.multi_margin_loss", promote=common("self", "weight"))
def multi_margin_loss(
    self: Tensor, target: Tensor, p: Scalar = 1, margin: Scalar = 1, weight: Tensor | None = None, reduction: int = MEAN
) -> Tensor:
    scores = _rows(self)
    rows, count = scores.shape
    classes = checked_indices(target.reshape([rows, 1]), count)
    excess = as_tensor(margin, self.dtype) - _picked(scores, 1, classes) + scores
    excess = where((excess > 0) & classes.ne(arange(count)), excess if p == 1 else excess * excess, 0)
    losses = total(excess if weight is None else excess * weight.take(0, classes), [1]) / count
    return reduced(losses.reshape(target.shape), reduction)


@lowers("aten.multilabel_margin_loss_forward", promote=common("self"))
def multilabel_margin_loss_forward(self: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    """The loss, and which classes are targets. Each row of `target` lists classes until its first -1."""
    scores = _rows(self)
    labels = _rows(target)
    count = scores.shape[1]
    check(labels >= -1, "a target is below -1")
    classes = checked_indices(op.Max(labels, 0), count)
    listed = op.CumSum((labels < 0).to(INT64), 1).eq(0).unsqueeze(2)
    is_target = total((listed & classes.unsqueeze(2).eq(arange(count))).to(self.dtype), [1]) > 0
    excess = 1 - _picked(scores, 1, classes).unsqueeze(2) + scores.unsqueeze(1)
    losses = total(where((excess > 0) & listed & ~is_target.unsqueeze(1), excess, 0), [1, 2]) / count
    return reduced(losses.reshape(self.shape[:-1]), reduction), is_target.to(self.dtype).reshape(target.shape)


@lowers("aten.multilabel_margin_loss")
def multilabel_margin_loss(self: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    return multilabel_margin_loss_forward(self, target, reduction)[0]


def _class_axis(scores: Tensor) -> int:
    return 1 if scores.ndim > 1 else 0


def _rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 2 else tensor.reshape([1, tensor.numel])


def _picked(scores: Tensor, axis: int, classes: Tensor) -> Tensor:
    return op.GatherElements(scores, classes, axis=axis)


def _over_classes(values: Tensor, weight: Tensor | None) -> Tensor:
    """The sum over the classes, each times its weight."""
    weighted = values if weight is None else values * weight.reshape([-1, *[1] * (values.ndim - 2)])
    return total(weighted, [_class_axis(values)])
