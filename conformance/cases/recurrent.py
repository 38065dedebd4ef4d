import torch
from torch import nn
from torch.export import Dim

from conformance.case import Case, floats

ANY = Dim.DYNAMIC


def made(kind, dtype=torch.float32, **options):
    """A function, so that the module's weights are constants of the program."""
    module = kind(5, 20, dtype=dtype, **options).eval().requires_grad_(False)
    for weight in module.parameters():
        weight.copy_(floats(*weight.shape, dtype=dtype, scale=0.3))
    return lambda *inputs: module(*inputs)


def any_batch(name, kind, dtype=torch.float32, **options):
    inputs = [floats(batch, 4, 5, dtype=dtype) for batch in (3, 1, 0)]
    function = made(kind, dtype, num_layers=2, bidirectional=True, batch_first=True, **options)
    return Case(name, function, inputs[0], dynamic=[{0: ANY}], also=[(x,) for x in inputs[1:]])


def poisoned():
    x = floats(4, 3, 5)
    x[1, 0, 2], x[2, 1, 0] = torch.nan, 1e4
    return x


CASES = [
    Case("lstm", made(nn.LSTM), floats(4, 3, 5), (floats(1, 3, 20), floats(1, 3, 20))),
    Case("lstm-unbatched-no-bias", made(nn.LSTM, bias=False, num_layers=2, dropout=0.5), floats(4, 5)),
    Case("lstm-bfloat16", made(nn.LSTM, torch.bfloat16), floats(4, 3, 5).bfloat16()),
    Case("lstm-nan", made(nn.LSTM, bidirectional=True), poisoned()),
    Case("lstm-nan-state", made(nn.LSTM), floats(4, 3, 5), (floats(1, 3, 20) / floats(3, 1).sqrt(), floats(1, 3, 20))),
    Case("lstm-large-cell", made(nn.LSTM), floats(4, 3, 5), (floats(1, 3, 20), floats(1, 3, 20, scale=100))),
    any_batch("lstm-stacked", nn.LSTM),
    any_batch("lstm-projected", nn.LSTM, proj_size=3),
    any_batch("lstm-projected-no-bias", nn.LSTM, proj_size=3, bias=False),
    any_batch("lstm-float64", nn.LSTM, torch.float64),
    Case("gru", made(nn.GRU), floats(4, 3, 5), floats(1, 3, 20), pte=True),
    Case("gru-nan", made(nn.GRU, bias=False), poisoned()),
    any_batch("gru-stacked", nn.GRU),
    any_batch("gru-float64", nn.GRU, torch.float64),
    any_batch("rnn-tanh", nn.RNN),
    any_batch("rnn-relu", nn.RNN, nonlinearity="relu", bias=False),
    Case("rnn-relu-nan", made(nn.RNN, nonlinearity="relu"), poisoned()),
    Case("lstm-cell", made(nn.LSTMCell), floats(3, 5), (floats(3, 20), floats(3, 20))),
    Case("gru-cell", made(nn.GRUCell, bias=False), floats(3, 5), floats(3, 20)),
    Case("rnn-cell", made(nn.RNNCell), floats(3, 5), floats(3, 20)),
]
