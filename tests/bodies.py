"""A call's body in each of its forms, to be damaged and then answered as the server would."""

import io
import json
from dataclasses import dataclass

import numpy as np
import safetensors.numpy

import torchless
from tests.mutations import mutated_json, mutated_word
from tests.programs import FIXTURES, calls, load
from torchless_service._wire import bundles, oip, requests, responses, values


@dataclass(frozen=True)
class Body:
    """In the binary forms, the JSON ends at the first newline."""

    program: str
    module: torchless.Module
    form: str
    data: bytes

    def replaced(self, data):
        return {"body": data, "call.txt": f"{self.program} {self.form}".encode()}

    def mutated(self, data, random):
        head, newline, tail = data.partition(b"\n")
        try:
            return mutated_json(head, random) + newline + tail
        except (ValueError, IndexError, RecursionError):
            return mutated_word(data.ljust(8), random)

    def answer(self, data):
        """Raises AssertionError if the parser for large bodies, which spaces bring in, answers differently."""
        outcomes = []
        for body in [data, b" " * 5000 + data] if data.startswith(b"{") and b"\0" not in data[:9] else [data]:
            try:
                outcomes.append(self._answer(body))
            except torchless.Error as error:
                responses.dump_json(str(error))
                outcomes.append(None)
        assert outcomes[0] == outcomes[-1]

    def _answer(self, body):
        meta = self.module.method_meta()
        length = str(len(body.partition(b"\n")[0]) + 1) if "binary" in self.form else None
        if self.form == "bundle":
            return self.module.verify({"forward": [bundles.decode_bundle(body, meta)]})
        if "oip" in self.form:
            payload = oip.OipPayload(body, True, length, "model", None)
            return payload.encode(self.module.forward(*payload.decode(meta)), meta)
        call = requests.decode_request(body, meta, "", length)
        return responses.encode_outputs(call.select(self.module.forward(*call.inputs), meta), responses.JSON)


def bodies():
    programs = {name: (load(name, threads=1), calls(name)[0][1]) for name in ("mlp-pt2", "dtypes-pt2", "scalars-pte")}
    programs["methods.ptl"] = torchless.load(FIXTURES / "mobile/methods.ptl", threads=1), [np.ones((2, 2), np.float32)]
    return [
        Body(name, module, form, data)
        for name, (module, inputs) in programs.items()
        for form, data in _forms(dict(zip((s["name"] for s in module.method_meta()["inputs"]), inputs, strict=False)))
    ]


def _forms(inputs):
    arrays = {name: np.asarray(v) for name, v in inputs.items() if v is not None and not isinstance(v, str)}
    for is_binary in (False, True):
        chunks = [] if is_binary else None
        tagged = [values.encode(value, chunks) for value in inputs.values()]
        yield (
            "native" + " binary" * is_binary,
            _framed({"inputs": tagged, "num_outputs": None, "outputs": None}, chunks),
        )
        chunks = [] if is_binary else None
        items = [oip._output(name, value, chunks) for name, value in inputs.items() if value is not None]
        outputs = [{"name": "output_0", "parameters": {"binary_data": True}}] * is_binary
        request = {"id": "1", "inputs": items, "outputs": outputs, "parameters": {"binary_data_output": is_binary}}
        yield "oip" + " binary" * is_binary, _framed(request, chunks)
    bare = {name: arrays[name].tolist() if name in arrays else value for name, value in inputs.items()}
    yield "native", json.dumps({"inputs": bare}).encode()
    yield from ((form, safetensors.numpy.save(arrays)) for form in ("native", "bundle"))
    np.save(stream := io.BytesIO(), next(iter(arrays.values())))
    yield "native", stream.getvalue()


def _framed(request, chunks):
    return b"".join([responses.dump_json(request), b"\n", *(chunks or ())])
