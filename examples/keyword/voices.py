"""A small formant synthesiser, so that the example needs no recordings. It says five words."""

import numpy as np

RATE = 16000
TEST_SEED = 0

# Three formants in Hz, then the loudness of the voice and of a hiss, and the hiss's frequency.
SOUNDS = {
    "_": (500, 1500, 2500, 0, 0, 4000),
    "y": (280, 2250, 3000, 0.6, 0, 4000),
    "e": (580, 1800, 2550, 1, 0, 4000),
    "s": (400, 1600, 2600, 0, 0.25, 6000),
    "n": (260, 1400, 2600, 0.35, 0, 4000),
    "o": (520, 950, 2450, 1, 0, 4000),
    "w": (330, 750, 2300, 0.6, 0, 4000),
    "g": (250, 1900, 2200, 0.15, 0.2, 2000),
    "a": (720, 1150, 2500, 1, 0, 4000),
    "t": (400, 1700, 2600, 0, 0.3, 3800),
    "p": (400, 900, 2200, 0, 0.15, 1000),
}
WORDS = {
    "silence": "__",
    "yes": "_yyeeesss_",
    "no": "_nnooooww_",
    "go": "_gooooww_",
    "up": "_aaaa_p_",
    "stop": "_ss_taaaa_p_",
}
FRAME = 320


def say(word, rng):
    """A second of int16 samples: a random voice and pace, anywhere in 40 dB, over room noise."""
    hop, frequencies = FRAME // 2, np.fft.rfftfreq(FRAME, 1 / RATE)
    times = np.arange(RATE // hop - 1) * hop / RATE
    marks = np.cumsum(rng.uniform(0.7, 1.3, len(WORDS[word]))) * rng.uniform(0.04, 0.06)
    marks += rng.uniform(0, 0.95 - marks[-1])
    targets = np.array([SOUNDS[sound] for sound in WORDS[word]]).T
    *formants, voiced, hissed, hiss = (np.interp(times, marks, row)[:, None] for row in targets)

    throat = rng.uniform(0.88, 1.2)
    resonance = sum(1 / (1 + ((frequencies - f * throat) / 90) ** 2) for f in formants)
    pitch = rng.uniform(90, 240) * np.linspace(1.1, rng.uniform(0.8, 1.1), RATE)
    sources = np.cumsum(pitch / RATE) % 1 - 0.5, rng.normal(0, 0.05, RATE)
    filters = voiced * resonance, hissed * np.exp(-(((frequencies - hiss) / 1200) ** 2))

    places = np.arange(len(times))[:, None] * hop + np.arange(FRAME)
    spectra = (np.fft.rfft(x[places] * np.hanning(FRAME)) for x in sources)
    frames = np.fft.irfft(sum(x * gain for x, gain in zip(spectra, filters, strict=True)))
    sound = np.bincount(places.ravel(), frames.ravel(), RATE) * 10 ** rng.uniform(3, 5)
    room = np.convolve(rng.normal(size=RATE), rng.uniform(0, 1, 4), "same")
    return np.clip(sound + room * 10 ** rng.uniform(0, 1.2), -32768, 32767).astype(np.int16)


def recordings(count, seed=TEST_SEED):
    """int16 [count, 16000], and which of `WORDS` each says."""
    rng, words = np.random.default_rng(seed), list(WORDS)
    labels = np.arange(count) % len(words)
    return np.stack([say(words[label], rng) for label in labels]), labels
