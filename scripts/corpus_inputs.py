"""Real inputs for the accuracy corpus: photographs, scanned text, English prose and speech."""

import re
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import skimage.data
from PIL import Image
from scipy.io import wavfile

# LibriVox recordings at 16 kHz, from Debian's package pocketsphinx-testdata.
SPEECH_DIRECTORY = Path("/usr/share/pocketsphinx/test/data/librivox")
SAMPLE_RATE = 16_000


def sample_sentences(count: int, seed: int) -> list[str]:
    """Returns sentences of the Python language reference, which ships with the interpreter."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z][A-Za-z ,-]{25,200}\.", text)))
    return np.random.default_rng(seed).choice(sentences, count, replace=False).tolist()


def sample_speech(count: int, seed: int, duration_s: float) -> np.ndarray:
    """Returns `count` random excerpts of the recordings, as samples in [-1, 1]."""
    paths = sorted(SPEECH_DIRECTORY.glob("*.wav"))
    samples = np.concatenate([wavfile.read(path)[1] for path in paths]) / np.float32(2**15)
    length = int(duration_s * SAMPLE_RATE)
    offsets = np.random.default_rng(seed).integers(len(samples) - length, size=count)
    return np.stack([samples[offset : offset + length] for offset in offsets])


def sample_scans(count: int, seed: int, crop_height: int, size: tuple[int, int]) -> np.ndarray:
    """Returns random crops of a scanned page, resized to `size` (width, height), in [-1, 1]."""
    page, rng = skimage.data.page(), np.random.default_rng(seed)
    crop_width = crop_height * size[0] // size[1]
    crops = []
    for _ in range(count):
        top = rng.integers(page.shape[0] - crop_height + 1)
        left = rng.integers(page.shape[1] - crop_width + 1)
        crop = Image.fromarray(page[top : top + crop_height, left : left + crop_width])
        crops.append(np.asarray(crop.resize(size)))
    return np.repeat(np.float32(crops)[:, None], 3, axis=1) / 127.5 - 1
