"""How close a result must be to PyTorch's."""

import numpy as np

TOLERANCES = {
    "float64": (1e-9, 1e-10),
    "float32": (1e-4, 1e-5),
    "complex128": (1e-9, 1e-10),
    "complex64": (1e-4, 1e-5),
    "float16": (5e-3, 5e-3),
    "bfloat16": (3e-2, 3e-2),
}


def assert_same(got, want):
    np.testing.assert_equal([type(value) for value in got], [type(value) for value in want], "the types differ")
    for index, (found, wanted) in enumerate(zip(got, want, strict=True)):
        place = f"in output {index}"
        if not isinstance(wanted, np.ndarray | float):
            np.testing.assert_equal(found, wanted, place)
            continue
        found = np.asarray(found)
        wanted = np.asarray(wanted)
        if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
            raise AssertionError(f"{found.dtype}{found.shape} is not {wanted.dtype}{wanted.shape} {place}")
        if wanted.dtype.name in TOLERANCES:
            relative, absolute = TOLERANCES[wanted.dtype.name]
            wide = complex if wanted.dtype.kind == "c" else float
            np.testing.assert_allclose(found.astype(wide), wanted.astype(wide), relative, absolute, err_msg=place)
        else:
            np.testing.assert_array_equal(found, wanted, place)


def assert_near(got, want):
    """For quantised results, which must be within a tenth of the largest value. Unwritten memory is not."""
    for found, wanted in zip(got, want, strict=True):
        np.testing.assert_allclose(found, wanted, 0, 0.1 * np.abs(wanted).max(initial=0.1), strict=True)
