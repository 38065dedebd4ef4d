import torch
import torch.nn.functional as F
from torch.export import Dim

from conformance.case import Case, floats, ints

BOTH = [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}]

CASES = [
    Case(
        "repeat",
        lambda x: (x.repeat(2, 1, 3), x.repeat(x.shape[0], 1), x.tile(2), x.repeat(0, 2), x[None].repeat(3, 1, 1)),
        floats(2, 3).bfloat16(),
        dynamic=BOTH,
        also=[(floats(4, 1).bfloat16(),), (floats(0, 2).bfloat16(),)],
    ),
    Case(
        "repeat-interleave-int",
        lambda x: (x.repeat_interleave(2), x.repeat_interleave(3, -1), x.repeat_interleave(x.shape[1], 0)),
        floats(2, 3),
        dynamic=BOTH,
        also=[(floats(4, 2),)],
    ),
    Case(
        "repeat-interleave-tensor",
        lambda x, n: (x.repeat_interleave(n, 0), torch.repeat_interleave(n.int()), x.repeat_interleave(n[1])),
        floats(4, 2),
        torch.tensor([0, 2, 3, 0]),
        also=[(floats(4, 2), torch.tensor([0, 0, 0, 0]))],
        invalid=[(floats(4, 2), torch.tensor([3, 1, -1, 0]))],
    ),
    Case(
        "repeat-interleave-output-size",
        lambda n: torch.repeat_interleave(n, output_size=4),
        torch.tensor([1, 0, 3]),
        invalid=[(torch.tensor([1, 0, 1]),), (torch.tensor([5, 0, 1]),)],
    ),
    Case(
        "flip",
        lambda x: (x.flip(0, -1), x.flip(()), x.fliplr(), x.flipud(), *(x.rot90(k, (1, 0)) for k in (-1, 1, 2, 4))),
        floats(2, 3),
        dynamic=BOTH,
        also=[(floats(1, 4),), (floats(0, 4),)],
    ),
    Case(
        "roll",
        lambda x: (x.roll(7), x.roll((-1, 9), (0, -1)), x.roll((1, 1), (1, 1)), x.roll(x.shape[0], 1)),
        ints(3, 4),
        dynamic=BOTH,
        also=[(ints(5, 9),), (ints(0, 2),)],
    ),
    Case("fftshift", lambda x: (torch.fft.fftshift(x), torch.fft.ifftshift(x), torch.fft.fftshift(x, 1)), floats(3, 5)),
    Case(
        "shuffles",
        lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 3), F.channel_shuffle(x, 2)),
        floats(2, 8, 6, 6),
        dynamic=[{0: Dim.AUTO, 2: Dim.AUTO, 3: Dim.AUTO}],
        also=[(floats(3, 8, 9, 12),)],
    ),
]
