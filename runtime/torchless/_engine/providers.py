"""What is particular to each execution provider: how it is found, and the options that keep it to a precision."""

import functools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnxruntime

from torchless._core.errors import UnsupportedError
from torchless._core.machine import CUDA, OPENVINO, TENSORRT, has_bfloat16, short_name

_PACKAGES = {"openvino": "onnxruntime-openvino", "cuda": "onnxruntime-gpu", "tensorrt": "onnxruntime-gpu"}


def resolve(name: str) -> str:
    """onnxruntime's name for a provider."""
    available = onnxruntime.get_available_providers()
    for known in available:
        if short_name(name) == short_name(known):
            return str(known)
    package = _PACKAGES.get(short_name(name))
    raise UnsupportedError(
        f"the provider {name!r} is not in this build of onnxruntime, which has {', '.join(available)}"
        + (f"; install {package} in place of onnxruntime" if package else "")
    )


def is_plug_in(name: str) -> bool:
    return name.endswith((".so", ".dylib"))


@functools.cache
def plug_in_devices(library: str) -> list[Any]:
    """Registers a plug-in provider with this process, and gives the first device that it offers."""
    before = {device.ep_name for device in onnxruntime.get_ep_devices()}
    try:
        onnxruntime.register_execution_provider_library(Path(library).stem, library)
    except Exception as error:  # onnxruntime's errors have no common base
        raise UnsupportedError(f"{library} is not a plug-in provider that can be loaded: {error}") from error
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name not in before]
    if not devices:
        onnxruntime.unregister_execution_provider_library(Path(library).stem)
        raise UnsupportedError(f"the plug-in provider {library} offers no device on this machine")
    return devices[:1]


def prepared(name: str, given: Mapping[str, str], threads: int, bf16: bool) -> dict[str, str]:
    """The provider's options: those given, over ours. Left alone, some providers would drop below float32."""
    if name == TENSORRT:
        # It has no option against TF32. NVIDIA's libraries read this variable, which holds for the whole process.
        os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
    if name in (CUDA, TENSORRT):
        _load_nvidia_libraries()
        return ({"use_tf32": "0"} if name == CUDA else {"trt_bf16_enable": str(bf16)}) | dict(given)
    if name == OPENVINO:
        device = given.get("device_type", "CPU")
        properties = {"INFERENCE_PRECISION_HINT": "bf16" if bf16 else "f32"}
        properties |= {"INFERENCE_NUM_THREADS": str(threads), "ENABLE_CPU_PINNING": "NO"} if device == "CPU" else {}
        return {"device_type": device, "load_config": json.dumps({device: properties})} | dict(given)
    return dict(given)


def require_bf16(name: str, given: Mapping[str, str]) -> None:
    if name not in (OPENVINO, TENSORRT):
        raise UnsupportedError(
            f"the provider {short_name(name)} has no bf16; "
            "choose openvino (the package onnxruntime-openvino) or tensorrt"
        )
    if name == OPENVINO and given.get("device_type", "CPU") == "CPU" and not has_bfloat16():
        raise UnsupportedError("this processor has no bf16 instructions (AVX-512 BF16 or AMX); use float32 or int8")


@functools.cache
def _load_nvidia_libraries() -> None:
    """Those that pip installed lie where the loader does not look."""
    onnxruntime.preload_dlls()
