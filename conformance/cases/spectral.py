import torch
from torch import fft
from torch.export import Dim

from conformance.case import Case, floats
from conformance.cases.complex import numbers

ANY = Dim.DYNAMIC
aten = torch.ops.aten
WINDOW = torch.hann_window(12)


def transform(name, input, **options):
    return Case(f"{name}-{list(input.shape)}-{options}", lambda x: getattr(fft, name)(x, **options), input)


def there_and_back(wave):
    spectrum = torch.stft(wave, 16, 4, 12, WINDOW, return_complex=True)
    return spectrum, torch.istft(spectrum, 16, 4, 12, WINDOW)


CASES = [
    *(transform(name, numbers(2, 6)) for name in ("fft", "ifft", "irfft", "hfft")),
    *(transform(name, floats(2, 7), n=9, norm="ortho") for name in ("fft", "rfft", "ihfft")),
    *(transform(f"{name}2", numbers(2, 3, 4), s=[4, 5]) for name in ("fft", "ifft", "irfft", "hfft")),
    *(transform(f"{name}2", floats(2, 3, 4), norm="forward") for name in ("rfft", "ihfft")),
    *(transform(f"{name}n", numbers(2, 3, 4), dim=[2, 0]) for name in ("fft", "ifft", "irfft", "hfft")),
    *(transform(f"{name}n", floats(2, 3, 4)) for name in ("rfft", "ihfft")),
    *(transform(name, floats(3, 4)) for name in ("fftshift", "ifftshift")),
    *(transform("rfft", floats(length), norm="ortho") for length in (1, 400, 1031, 2048)),  # 1031 is prime
    transform("fft", numbers(5, dtype=torch.float64)),
    Case("frequencies", lambda x: (x + fft.fftfreq(5, 0.1), x + fft.rfftfreq(9)), floats(5)),
    Case(
        "decomposed",
        lambda x, z: (aten._fft_r2c(x, [1], 1, True), aten._fft_c2c(z, [0, 1], 2, False), aten._fft_c2r(z, [1], 0, 5)),
        floats(2, 5),
        numbers(2, 3),
    ),
    Case(
        "any-length",
        lambda x: (fft.rfft(x), fft.ifft(fft.fft(x) * 2)),
        floats(2, 6),
        dynamic=[{0: ANY, 1: ANY}],
        also=[(floats(3, length),) for length in (2, 7, 16, 100)],
    ),
    Case("stft", there_and_back, floats(2, 40), dynamic=[{0: ANY, 1: ANY}], also=[(floats(3, 67),)]),
    Case(
        "stft-centred", lambda x: aten.stft.center(x, 8, 3, None, None, True, "constant", True, False, True), floats(20)
    ),
    Case("stft-complex", lambda z: torch.stft(z, 6, 2, center=False, return_complex=True), numbers(15)),
]
