"""Pictures, texts and speech that installed packages ship. Those for calibration share no source with the others."""

import io
import re
import subprocess
from importlib.resources import files
from pydoc_data.topics import topics

import numpy as np
from PIL import Image
from scipy.io import wavfile
from scipy.signal import resample_poly

_FOR_CALIBRATION = {
    "sklearn.datasets.images": ["china.jpg", "flower.jpg"],
    "skimage.data": ["hubble_deep_field.jpg", "grass.png"],
}
_FOR_JUDGING = {
    "skimage.data": "astronaut.png chelsea.png coffee.png rocket.jpg motorcycle_left.png camera.png coins.png".split()
}
SAMPLE_RATE = 16_000


def pictures(for_calibration: bool, crops: int) -> list[Image.Image]:
    """Each photograph, and random crops of it that keep at least 70% of its sides. Every other one is mirrored."""
    random = np.random.default_rng(0)
    found = []
    for package, names in (_FOR_CALIBRATION if for_calibration else _FOR_JUDGING).items():
        for name in names:
            photograph = Image.open(io.BytesIO((files(package) / name).read_bytes())).convert("RGB")
            size = np.array(photograph.size)
            for index in range(crops):
                kept = size * (random.uniform(0.7, 1) if index else 1)
                corner = (size - kept) * random.random(2)
                crop = photograph.crop((*corner, *(corner + kept)))
                found.append(crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if index % 2 else crop)
    return found


def passages(for_calibration: bool, count: int) -> list[str]:
    """Paragraphs of Python's manual, from alternate halves of its topics."""
    names = sorted(topics)
    half = len(names) // 2
    chosen = names[:half] if for_calibration else names[half:]
    paragraphs = (" ".join(text.split()) for name in chosen for text in topics[name].split("\n\n"))
    prose = list(dict.fromkeys(text for text in paragraphs if len(re.findall(r"\b[a-z]+ ", text)) >= 12))
    return prose[:: len(prose) // count][:count]


def speech(text: str, seconds: int) -> np.ndarray:
    """The text as espeak-ng reads it, repeated or cut to that length."""
    wave = subprocess.run(["espeak-ng", "--stdout", "--stdin"], input=text.encode(), capture_output=True, check=True)
    rate, samples = wavfile.read(io.BytesIO(wave.stdout))
    return np.resize(resample_poly(samples / 2**15, SAMPLE_RATE, rate), seconds * SAMPLE_RATE).astype(np.float32)
