"""The shapes of requests and answers. Those with tensors in them only document: `_wire` reads and writes them."""

from typing import Any, Literal

import msgspec
from pydantic import BaseModel, ConfigDict, Field

from torchless_service._host.settings import LoadOptions
from torchless_service._wire.requests import NPY, SAFETENSORS
from torchless_service._wire.responses import BINARY, JSON


class Problem(BaseModel):
    error: str
    code: str = Field(examples=["InvalidArgument"])


class LoadFields(BaseModel):
    # Validates and documents the fields of LoadOptions.
    model_config = ConfigDict(extra="forbid", protected_namespaces=())

    model_name: str | None = Field(None, description="Which model of an archive that holds several.")
    methods: list[str] | None = Field(None, description="Load only these.")
    verify: bool = Field(False, description="Refuse the program if it fails on its bundled inputs.")
    max_batch: int | None = Field(None, ge=1, le=2**16, description="In place of `--max-batch`.")
    precision: Literal["float32", "int8", "int4", "bf16", "auto"] | None = Field(
        None, description="In place of `--precision`."
    )
    task: Literal["embed", "rerank", "classify-text", "classify-image", "generate"] | None = Field(
        None, description="In place of the one that follows from the assets and the signature."
    )

    def options(self) -> LoadOptions:
        return msgspec.convert(self.model_dump(), LoadOptions)


class LoadRequest(LoadFields):
    path: str = Field(min_length=1, description="Under a `--model-root`, or relative to one.")
    data: list[str] | None = Field(None, description="Files of external weights.")


class Tolerances(BaseModel):
    model_config = ConfigDict(extra="forbid")

    rtol: float | None = None
    atol: float | None = None


class Verification(BaseModel):
    ok: bool
    results: list[dict[str, Any]]
    advice: str | None = None


class ModuleMemory(BaseModel):
    bytes: int = Field(description="What it takes now. The `program_bytes` among them are shared with its clones.")
    program_bytes: int = Field(description="Its weights and sessions while it is awake.")
    state_bytes: int
    reserved_bytes: int = Field(description="For the KV caches of its generations.")
    awake: bool


class ModuleInfo(BaseModel):
    handle: str
    version: int = Field(description="The one that is described. Unless one is pinned, it has the most traffic.")
    versions: list[int]
    traffic: dict[str, int | float] = Field(description="Percentages by version. If empty, the highest has every call.")
    digest: str = Field(description="The program's SHA-256. With data files, the SHA-256 of all the files' digests.")
    format: str
    methods: list[str]
    tasks: list[str]
    warnings: list[str] = Field(description="Why it lacks a task that its assets suggest.")
    stateful: bool
    max_batch: int
    label: str = Field(description="Its `module` label in the metrics.")
    memory: ModuleMemory
    warm_up: dict[str, Any] | None = Field(description="What `verify` reported when the program was loaded.")


class ModuleList(BaseModel):
    modules: list[ModuleInfo]


class OutputCount(BaseModel):
    num_outputs: int | None = Field(description="Null for a method of a .ptl that returns a list or a dict.")


class TaggedValue(BaseModel):
    tag: Literal["None", "Tensor", "Double", "Int", "Bool", "String"]
    value: bool | int | float | str | None = None
    dtype: str | None = None
    shape: list[int] | None = None
    data: list[bool | int | float | Literal["NaN", "Infinity", "-Infinity"]] | None = Field(
        None, description="Row-major."
    )
    nbytes: int | None = Field(None, description="In place of `data`, when the bytes follow the JSON.")


class Inputs(BaseModel):
    inputs: list[TaggedValue]


class Outputs(BaseModel):
    outputs: list[TaggedValue]


class BundledSet(Inputs):
    expected: list[TaggedValue] | None = None


class StepReport(BaseModel):
    index: int
    operator: str
    seconds: float
    inputs: list[dict[str, Any]]
    outputs: list[dict[str, Any]]


class RunInfo(BaseModel):
    run: str
    steps_taken: int
    finished: bool
    steps: list[StepReport] | None = None
    outputs: list[TaggedValue] | None = None


class InferTensor(BaseModel):
    name: str
    datatype: str
    shape: list[int]
    data: list[bool | int | float | str] | None = None
    parameters: dict[str, Any] | None = None


class Inference(BaseModel):
    model_config = ConfigDict(protected_namespaces=())

    model_name: str
    model_version: str
    id: str | None = None
    outputs: list[InferTensor]


_FILE = {"type": "string", "format": "binary"}
_FILES: dict[str, Any] = {media_type: {"schema": _FILE} for media_type in (BINARY, NPY, SAFETENSORS)}
_SEVEN = ["..#####.", ".....##.", ".....#..", "..#####.", "....#...", "...##...", "...#....", "...#...."]
_PIXELS = [[16 * (pixel == "#") for pixel in row] for row in _SEVEN]
_CALL = {
    "schema": {
        "type": "object",
        "additionalProperties": False,
        "properties": {
            "inputs": {"type": ["array", "object"], "description": "Tagged or bare values, in order or keyed by name."},
            "num_outputs": {
                "type": "integer",
                "description": "The call is refused if the method gives another number.",
            },
            "outputs": {"type": "array", "items": {"type": "string"}, "description": "Send back only these."},
        },
    },
    "examples": {
        "tagged": {
            "summary": "A seven, as a tagged value",
            "value": {
                "inputs": [
                    {
                        "tag": "Tensor",
                        "dtype": "float32",
                        "shape": [1, 8, 8],
                        "data": [pixel for row in _PIXELS for pixel in row],
                    }
                ]
            },
        },
        "bare": {"summary": "The same, by name", "value": {"inputs": {"pixels": [_PIXELS]}, "outputs": ["digit"]}},
    },
}
_UPLOAD = {
    "type": "object",
    "required": ["program"],
    "properties": {
        "program": _FILE,
        "data": {"type": "array", "items": _FILE},
        "assets": {"type": "array", "items": _FILE},
        "samples": {"type": "array", "items": _FILE},
        "task": {"type": "string"},
        "model_name": {"type": "string"},
        "verify": {"type": "boolean"},
        "max_batch": {"type": "integer"},
        "precision": {"type": "string"},
        "methods": {"type": "array", "items": {"type": "string"}},
    },
}

_INFER = {
    "schema": {
        "type": "object",
        "required": ["inputs"],
        "properties": {
            "id": {"type": "string"},
            "parameters": {"type": "object"},
            "inputs": {"type": "array", "items": {"$ref": "#/components/schemas/InferTensor"}},
            "outputs": {"type": "array", "items": {"type": "object", "properties": {"name": {"type": "string"}}}},
        },
    },
    "example": {"inputs": [{"name": "pixels", "datatype": "FP32", "shape": [1, 8, 8], "data": [_PIXELS]}]},
}

INFER_BODY = {"requestBody": {"required": True, "content": {JSON: _INFER, BINARY: _FILES[BINARY]}}}
INFER_ANSWER: dict[int | str, dict[str, Any]] = {200: {"model": Inference, "content": {BINARY: _FILES[BINARY]}}}
CALL_BODY = {"requestBody": {"content": {JSON: _CALL, **_FILES}}}
CALL_ANSWER: dict[int | str, dict[str, Any]] = {200: {"model": Outputs, "content": _FILES}}
VERIFY_BODY = {
    "requestBody": {
        "content": {
            JSON: {"schema": Tolerances.model_json_schema(), "example": {"atol": 0.001}},
            SAFETENSORS: {"schema": _FILE},
        }
    }
}
_SHARES = {"type": "object", "additionalProperties": {"type": "number", "minimum": 0, "maximum": 100}}
TRAFFIC_BODY = {"requestBody": {"required": True, "content": {JSON: {"schema": _SHARES, "example": {"1": 100}}}}}
LOAD_BODY = {
    "requestBody": {
        "required": True,
        "content": {
            JSON: {"schema": LoadRequest.model_json_schema(), "example": {"path": "digits.pte"}},
            "multipart/form-data": {"schema": _UPLOAD},
        },
    }
}
