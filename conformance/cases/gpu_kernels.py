"""What `run_decompositions()` leaves in a program on a GPU. Export's fake tensors can move there without one."""

import math
from functools import partial

import torch
from torch.export import Dim
from torch.nn import functional as F
from torch.utils import _pytree as pytree

from conformance.case import Case, bools, floats, uniform

aten = torch.ops.aten


def on_gpu(kernel, reference, device="cuda:0"):
    """Exports as `kernel` on the device, and runs eagerly as `reference` on the CPU."""

    def function(*inputs):
        if not torch.compiler.is_exporting():
            return reference(*inputs)
        return kernel(*pytree.tree_map(lambda x: aten.to.dtype_layout(x, device=device), inputs))

    return function


def sdpa(**options):
    return partial(F.scaled_dot_product_attention, enable_gqa=True, **options)


def band(q, k, before=math.inf, after=0):
    """The last query is level with the last key."""
    distance = torch.arange(k.shape[2]) - torch.arange(q.shape[2])[:, None] - (k.shape[2] - q.shape[2])
    return (distance >= -before) & (distance <= after)


def banded(**limits):
    return lambda q, k, v: sdpa()(q, k, v, band(q, k, **limits))


def scores(q, k):
    return q.float() @ k.float().mT / q.shape[-1] ** 0.5


def with_log(finish):
    return lambda q, k, v: (sdpa()(q, k, v), finish(scores(q, k).logsumexp(-1)))


def in_blocks(log):
    return F.pad(log, (0, -log.shape[-1] % 32), value=math.inf)


def efficient(q, k, v, bias=None, **options):
    return aten._scaled_dot_product_efficient_attention(q, k, v, bias, False, **options)[0]


def efficient_with_padded_bias(q, k, v, mask):
    """As `scaled_dot_product_attention` calls it."""
    bias = F.pad(torch.where(mask, 0.0, -math.inf), (0, 8 - k.shape[2] % 8)).narrow(-1, 0, k.shape[2])
    return efficient(q, k, v, bias.expand(*q.shape[:3], k.shape[2]))


def efficient_forward(q, k, v, bias=None, *, mask_type):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return aten._efficient_attention_forward(q, k, v, bias, None, None, None, None, 0.0, mask_type)[0].transpose(1, 2)


def flash(q, k, v, **options):
    return aten._scaled_dot_product_flash_attention(q, k, v, **options)[0]


def flash_with_padded_heads(q, k, v):
    """As `scaled_dot_product_attention` calls it."""
    width = q.shape[-1]
    return flash(*(F.pad(x, (0, 8 - width)) for x in (q, k, v)), is_causal=True, scale=width**-0.5).narrow(-1, 0, width)


def flash_forward(q, k, v, is_causal=False, starts=None, **options):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    lengths = q.shape[1], k.shape[1]
    results = aten._flash_attention_forward(q, k, v, starts, starts, *lengths, 0.0, is_causal, False, **options)
    return results[0].transpose(1, 2)


def cudnn(q, k, v, bias=None, **options):
    return aten._scaled_dot_product_cudnn_attention(q, k, v, bias, False, **options)[0]


def overrideable(*inputs, **options):
    return aten._scaled_dot_product_fused_attention_overrideable(*inputs, **options)[0]


def mps(*inputs, **options):
    return aten._scaled_dot_product_attention_math_for_mps(*inputs, **options)[0]


def qkv(queries=3, keys=5, shared_heads=4, width=8, dtype=torch.float32):
    shapes = (4, queries), (shared_heads, keys), (shared_heads, keys)
    return [floats(2, *shape, width, dtype=dtype) for shape in shapes]


def lstm_cell(x, h, c, w_ih, w_hh, *biases):
    return aten._thnn_fused_lstm_cell(x @ w_ih.t(), h @ w_hh.t(), c, *biases)[:2]


def eager_lstm_cell(x, h, c, *weights):
    return torch.lstm_cell(x, (h, c), *weights)


def gru_cell(x, h, w_ih, w_hh, *biases):
    return aten._thnn_fused_gru_cell(x @ w_ih.t(), h @ w_hh.t(), h, *biases)[0]


# torch 2.13 finds these operators' result types by running them on the GPU, and only that.
@torch.library.register_fake("aten::_thnn_fused_gru_cell")
def _(input_gates, hidden_gates, hx, input_bias=None, hidden_bias=None):
    return torch.empty_like(hx), hx.new_empty(hx.shape[0], 5 * hx.shape[1])


@torch.library.register_fake("aten::cudnn_grid_sampler")
def _(self, grid):
    return self.new_empty(*self.shape[:2], *grid.shape[1:3])


def to_float32(function, **options):
    return on_gpu(
        partial(function, out_dtype=torch.float32, **options), lambda *xs: function(*map(wide, xs), **options)
    )


def wide(x):
    return x.float()


def batch_norm(operator, training, device="cuda:0"):
    def kernel(x, weight, bias, mean, variance):
        return operator(x, weight, bias, mean, variance, training, 0.25, 1e-3)[0], mean, variance

    def reference(x, weight, bias, mean, variance):
        return F.batch_norm(x, mean, variance, weight, bias, training, 0.25, 1e-3), mean, variance

    return on_gpu(kernel, reference, device)


def first_result(operator, *arguments):
    """An operator that the CPU has too, but whose other results have other types there."""

    def function(*inputs):
        return operator(*inputs, *arguments)[0]

    return on_gpu(function, function)


HALF = torch.float16
BIAS = floats(2, 4, 3, 5)
LENGTHS = [{2: Dim("queries", max=99)}, {2: Dim("keys", max=99)}, {2: Dim("keys", max=99)}]
OTHER_LENGTHS = {"dynamic": LENGTHS, "also": [qkv(1, 6), qkv(4, 4), qkv(33, 40)]}
NORM = floats(2, 3, 4, 4), floats(3), floats(3), floats(3), uniform(3, low=0.5)
LSTM = floats(2, 3), floats(2, 4), floats(2, 4), floats(16, 3), floats(16, 4)
GRU = floats(2, 3), floats(2, 4), floats(12, 3), floats(12, 4)
CAUSAL = {"is_causal": True}
CASES = [
    Case("efficient", on_gpu(efficient, sdpa()), *qkv(), **OTHER_LENGTHS),
    Case("efficient-causal", on_gpu(partial(efficient, **CAUSAL), sdpa(**CAUSAL)), *qkv(), **OTHER_LENGTHS),
    Case("efficient-bias-scale", on_gpu(partial(efficient, scale=0.7), sdpa(scale=0.7)), *qkv(), BIAS),
    Case(
        "efficient-bias-causal",
        on_gpu(
            partial(efficient, **CAUSAL), lambda q, k, v, b: sdpa()(q, k, v, b + b.new_full((3, 5), -math.inf).triu(1))
        ),
        *qkv(),
        BIAS,
    ),
    Case("efficient-padded-bias", on_gpu(efficient_with_padded_bias, sdpa()), *qkv(), bools(2, 1, 3, 5).tril(-1)),
    Case("efficient-narrow-values", on_gpu(efficient, sdpa()), *qkv()[:2], floats(2, 4, 5, 4)),
    Case(
        "efficient-log",
        on_gpu(lambda *x: aten._scaled_dot_product_efficient_attention(*x, None, True)[:2], with_log(in_blocks)),
        *qkv(),
    ),
    Case("efficient-dropout", on_gpu(partial(efficient, dropout_p=0.5), None), *qkv(), refused="dropout_p"),
    Case("efficient-forward-top-left", on_gpu(partial(efficient_forward, mask_type=1), sdpa(**CAUSAL)), *qkv()),
    Case("efficient-forward-bottom-right", on_gpu(partial(efficient_forward, mask_type=2), banded()), *qkv()),
    Case("efficient-forward-bias", on_gpu(partial(efficient_forward, mask_type=0), sdpa()), *qkv(), BIAS),
    Case("flash-half", on_gpu(flash, sdpa()), *qkv(dtype=HALF)),
    Case("flash-grouped", on_gpu(flash, sdpa()), *qkv(shared_heads=2, dtype=torch.bfloat16)),
    Case("flash-causal", on_gpu(partial(flash, **CAUSAL), banded()), *qkv()),
    Case("flash-causal-few-keys", on_gpu(partial(flash, **CAUSAL), banded()), *qkv(5, 3)),
    Case("flash-padded-heads", on_gpu(flash_with_padded_heads, sdpa(**CAUSAL)), *qkv(4, 4, width=5, dtype=HALF)),
    Case("flash-log", on_gpu(lambda *x: aten._scaled_dot_product_flash_attention(*x)[:2], with_log(wide)), *qkv()),
    Case("flash-forward", on_gpu(flash_forward, sdpa()), *qkv(shared_heads=1)),
    Case(
        "flash-forward-window",
        on_gpu(partial(flash_forward, window_size_left=2, window_size_right=1), banded(before=2, after=1)),
        *qkv(4, 7),
    ),
    Case(
        "flash-forward-causal-window",
        on_gpu(partial(flash_forward, window_size_left=1, window_size_right=-1, **CAUSAL), banded(before=1)),
        *qkv(),
    ),
    Case(
        "flash-forward-packed",
        on_gpu(lambda q, k, v, starts: flash_forward(q, k, v, starts=starts), None),
        *qkv(),
        torch.tensor([0, 2, 3], dtype=torch.int32),
        refused="cum_seq_q",
    ),
    Case("cudnn-bias", on_gpu(cudnn, sdpa()), *qkv(dtype=HALF), floats(2, 1, 3, 5, dtype=HALF)),
    Case("cudnn-grouped-causal", on_gpu(partial(cudnn, **CAUSAL), sdpa(**CAUSAL)), *qkv(shared_heads=2)),
    Case(
        "cudnn-log",
        on_gpu(
            lambda *x: aten._scaled_dot_product_cudnn_attention(*x, None, True)[:2], with_log(lambda x: x[..., None])
        ),
        *qkv(),
    ),
    Case("overrideable-bias", on_gpu(overrideable, sdpa(), "xpu:0"), *qkv(shared_heads=2), BIAS),
    Case("overrideable-3d", on_gpu(partial(overrideable, **CAUSAL), sdpa(**CAUSAL), "xpu:0"), *(x[0] for x in qkv())),
    Case("mps-mask", on_gpu(mps, sdpa(), "mps:0"), *qkv(), bools(3, 5) | torch.eye(3, 5, dtype=torch.bool)),
    Case("mps-causal-3d", on_gpu(partial(mps, **CAUSAL), sdpa(**CAUSAL), "mps:0"), *(x[0] for x in qkv())),
    Case("mps-grouped", on_gpu(partial(mps, enable_gqa=True), sdpa(), "mps:0"), *qkv(shared_heads=2)),
    Case(
        "mps-weights",
        on_gpu(
            aten._scaled_dot_product_attention_math_for_mps,
            lambda q, k, v: (sdpa()(q, k, v), scores(q, k).softmax(-1)),
            "mps:0",
        ),
        *qkv(),
    ),
    Case("lstm-cell", on_gpu(lstm_cell, eager_lstm_cell), *LSTM, floats(16), floats(16)),
    Case("gru-cell", on_gpu(gru_cell, torch.gru_cell), *GRU, floats(12), floats(12)),
    Case("gru-cell-unbiased", on_gpu(gru_cell, torch.gru_cell), *GRU),
    Case(
        "mm-to-float32", to_float32(torch.mm), floats(2, 9, dtype=HALF, scale=300), floats(9, 3, dtype=HALF, scale=300)
    ),
    Case("bmm-to-float32", to_float32(torch.bmm), *(floats(2, 3, 3, dtype=torch.bfloat16) for _ in range(2))),
    Case("addmm-to-float32", to_float32(torch.addmm, beta=2), *(floats(3, 3, dtype=HALF) for _ in range(3))),
    Case("cudnn-batch-norm", batch_norm(aten.cudnn_batch_norm, training=False), *NORM),
    Case("miopen-batch-norm", batch_norm(aten.miopen_batch_norm, training=False), *NORM),
    Case("miopen-batch-norm-training", batch_norm(aten.miopen_batch_norm, training=True, device="cpu"), *NORM),
    Case("batch-norm", first_result(aten._native_batch_norm_legit_no_training, 0.1, 1e-5), *NORM),
    Case("layer-norm-half", first_result(aten.native_layer_norm, [4], None, None, 1e-5), floats(3, 4, dtype=HALF)),
    Case("log-sigmoid", first_result(aten.log_sigmoid_forward), floats(5)),
    Case("unique-rows", first_result(aten.unique_dim, 0), bools(6, 2)),
    Case(
        "embedding-bag", first_result(aten._embedding_bag), floats(5, 2), torch.tensor([1, 4, 0]), torch.tensor([0, 2])
    ),
    Case(
        "softmax-half-to-float",
        on_gpu(lambda x: aten._softmax(x, -1, True), lambda x: x.float().softmax(-1)),
        floats(2, 5, dtype=HALF),
    ),
    Case(
        "cudnn-grid-sampler",
        on_gpu(aten.cudnn_grid_sampler, partial(F.grid_sample, align_corners=True)),
        floats(1, 2, 4, 5),
        floats(1, 3, 3, 2),
    ),
]
