"""A handler that takes a WAV file of English speech to text.

python examples/export_wav2vec2.py models/wav2vec2
torchless serve --model-repository models --plugin examples/transcribe.py
curl 127.0.0.1:8000/predictions/transcribe --data-binary @speech.wav
"""

import io
import itertools
import wave

import numpy as np

from torchless import InvalidArgumentError
from torchless_service import Request, handler

RATE = 16_000
SHORTEST_S = 0.1
LONGEST_S = 60
# The model's vocabulary. The first four tokens spell nothing, and the very first separates a letter from its double.
LETTERS = ["", "", "", "", *" ETAONIHSRDLUMWCFGYPBVK'XJQZ"]


@handler
def transcribe(request: Request) -> dict[str, str]:
    audio = read_wav(request.body)
    audio = (audio - audio.mean()) / np.sqrt(audio.var() + 1e-7)
    [logits] = request.run("wav2vec2", audio[None].astype(np.float32))
    tokens = [token for token, _ in itertools.groupby(logits[0].argmax(-1))]  # a token lasts for several frames
    return {"text": "".join(LETTERS[token] for token in tokens).strip()}


def read_wav(content: bytes) -> np.ndarray:
    """One channel at the model's rate, from -1 to 1."""
    try:
        with wave.open(io.BytesIO(content)) as file:
            channels = file.getnchannels()
            rate = file.getframerate()
            bits = 8 * file.getsampwidth()
            frames = file.readframes(file.getnframes())
    except (wave.Error, EOFError, RuntimeError) as error:
        raise InvalidArgumentError("the body must be a WAV file of 16-bit PCM") from error
    if bits != 16 or rate == 0:
        raise InvalidArgumentError(f"the WAV file must have 16-bit samples, but has {bits}-bit ones at {rate} Hz")

    num_frames = len(frames) // (2 * channels)
    seconds = num_frames / rate
    if not SHORTEST_S <= seconds <= LONGEST_S:
        raise InvalidArgumentError(f"the audio must last from {SHORTEST_S} to {LONGEST_S} s, but lasts {seconds:.2f} s")
    audio = np.frombuffer(frames, "<i2", num_frames * channels).reshape(-1, channels).mean(axis=1) / 2**15
    if rate == RATE:
        return audio
    return np.fft.irfft(np.fft.rfft(audio, norm="forward"), round(seconds * RATE), norm="forward")
