"""Stand-ins for NVIDIA's libraries, with which onnxruntime's GPU build starts on a machine that has no GPU.

Every call succeeds, and none computes anything. That is enough for the real CUDA provider to list its kernels and to
choose its part of a graph. Usage: python -m deploy.checks.idle_cuda FOLDER, and then LD_LIBRARY_PATH=FOLDER.
"""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

# Each library, with how the names of its functions start.
CUDA = {
    "libcuda.so.1": r"cu[A-Z]",
    "libcudart.so.13": r"(__)?cuda[A-Z]",
    "libcublas.so.13": r"cublas(?!Lt)[A-Z]",
    "libcublasLt.so.13": r"cublasLt",
    "libcudnn.so.9": r"cudnn[A-Z]",
    "libcurand.so.10": r"curand[A-Z]",
}
TENSORRT = {"libnvinfer.so.10": r"createInfer|getInferLib|getPluginRegistry", "libnvonnxparser.so.10": r"createNvOnnx"}

_ALLOCATES = "(void **memory, size_t size) { *memory = aligned_alloc(256, size + 256); return 0; }"
_COPIES = "(void *to, void *from, size_t size) { memcpy(to, from, size); return 0; }"
_BODIES = {
    "cudaGetDevice": "(int *device) { *device = 0; return 0; }",
    "cudaGetDeviceCount": "(int *count) { *count = 1; return 0; }",
    "cudaMalloc": _ALLOCATES,
    "cudaMallocHost": _ALLOCATES,
    "cudaHostAlloc": _ALLOCATES,
    "cudaMemcpy": _COPIES,
    "cudaMemcpyAsync": _COPIES,
    "cudnnCreate": "(void **handle) { *handle = handle; return 0; }",
    "cudnnGetVersion": "() { return 92900; }",
}


def build(folder: Path, libraries: dict[str, str]) -> Path:
    """Needs a C compiler and `nm`."""
    package = Path(find_spec("onnxruntime").origin).parent
    providers = [package / f"capi/libonnxruntime_providers_{name}.so" for name in ("cuda", "tensorrt")]
    names = set(re.findall(r" U (\w+)", subprocess.check_output(["nm", "--dynamic", *providers], text=True)))
    # The CUDA provider looks up cuDNN's functions by name, as it needs them.
    names.update(name.decode() for name in re.findall(rb"cudnn[A-Z]\w+", providers[0].read_bytes()))
    folder.mkdir(parents=True, exist_ok=True)
    for library, start in libraries.items():
        functions = filter(re.compile(rf"({start})\w*").fullmatch, names)
        source = "#include <stdlib.h>\n#include <string.h>\n"
        source += "\n".join(f"long {name}{_BODIES.get(name, '() { return 0; }')}" for name in functions)
        link = f"-Wl,-soname,{library},--default-symver"
        command = ["cc", "-shared", "-fPIC", link, "-o", folder / library, "-x", "c", "-"]
        subprocess.run(command, input=source, text=True, check=True)
    return folder


if __name__ == "__main__":
    build(Path(sys.argv[1]), CUDA | TENSORRT)
