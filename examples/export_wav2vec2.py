"""Exports wav2vec2, a speech recogniser for English, for the handler in transcribe.py. It needs the extra `export`.

python examples/export_wav2vec2.py models/wav2vec2
"""

import argparse
from pathlib import Path

import torch
from torch.export import Dim
from transformers import Wav2Vec2ForCTC


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where to write model.pt2")
    folder = parser.parse_args().folder

    model = Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h", dtype=torch.float32).eval()
    one_second = torch.randn(1, 16_000)
    program = torch.export.export(model, (one_second,), dynamic_shapes=({1: Dim.DYNAMIC},))
    folder.mkdir(parents=True, exist_ok=True)
    torch.export.save(program, folder / "model.pt2")


if __name__ == "__main__":
    main()
