"""Exports pretrained models with plain `torch.export.save`, and prints how far torchless is from eager PyTorch.

    python -m conformance.pretrained [NAME ...]

It downloads from Hugging Face and takes minutes, so pytest does not collect it. DETR needs `timm`.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from torch.export import Dim

import torchless
from conformance.case import floats, ints
from conformance.exporting import eager, to_values

BOUND = 1e-3
"""Of a difference, as a share of the output's largest magnitude."""
VARIES = Dim.AUTO
BOTH = {0: VARIES, 1: VARIES}


class Outputs(torch.nn.Module):
    """Takes the named inputs in order and returns the named outputs, as plain tuples."""

    def __init__(self, model, inputs, outputs=("logits",), **options):
        super().__init__()
        self.model, self.inputs, self.outputs, self.options = model.float().eval(), inputs, outputs, options

    def forward(self, *tensors):
        result = self.model(**dict(zip(self.inputs, tensors, strict=True)), **self.options)
        return tuple(result[name] for name in self.outputs)


def tokens(batch, length):
    return ints(batch, length, low=3, high=30000)


def padded(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, -2:] = 0
    return tokens(batch, length), mask


def t5():
    model = transformers.T5ForConditionalGeneration.from_pretrained("google-t5/t5-small")
    calls = [(*padded(2, 9), tokens(2, 4)), (*padded(3, 21), tokens(3, 7))]
    return Outputs(model, ["input_ids", "attention_mask", "decoder_input_ids"], use_cache=False), calls, [BOTH] * 3


def whisper():
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    calls = [(floats(1, 80, 3000, scale=0.5), tokens(1, length)) for length in (4, 11)]
    return Outputs(model, ["input_features", "decoder_input_ids"], use_cache=False), calls, [None, {1: VARIES}]


def detr():
    model = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    calls = [(floats(1, 3, 224, 256),), (floats(1, 3, 288, 192),)]
    return Outputs(model, ["pixel_values"], ["logits", "pred_boxes"]), calls, [{2: VARIES, 3: VARIES}]


def wav2vec2():
    model = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    return Outputs(model, ["input_values"]), [(floats(1, 16000),), (floats(1, 23456),)], [{1: VARIES}]


def smollm2():
    model = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    return Outputs(model, ["input_ids", "attention_mask"], use_cache=False), [padded(2, 9), padded(3, 21)], [BOTH] * 2


MODELS = {build.__name__: build for build in (t5, whisper, detr, wav2vec2, smollm2)}


def matches(name, folder):
    model, calls, dynamic = MODELS[name]()
    path = folder / f"{name}.pt2"
    torch.export.save(torch.export.export(model, calls[0], dynamic_shapes=(tuple(dynamic),)), path)
    close = True
    with torchless.load(path) as module:
        for inputs in calls:
            for got, want in zip(module.forward(*to_values(inputs)), eager(model, inputs), strict=True):
                difference, largest = np.abs(got - want).max(), np.abs(want).max()
                print(f"{name} {list(got.shape)}: differs by {difference:.1e}, in values up to {largest:.3g}")
                close &= got.shape == want.shape and difference <= BOUND * largest
    return close


def main(names):
    with tempfile.TemporaryDirectory() as folder:
        if wrong := [name for name in names if not matches(name, Path(folder))]:
            sys.exit(f"too far from PyTorch: {', '.join(wrong)}")


if __name__ == "__main__":
    main(sys.argv[1:] or MODELS)
