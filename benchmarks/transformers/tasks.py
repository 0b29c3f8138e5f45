"""Each model with its data, and how its outputs are scored."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import EllipsisType

import numpy as np

from benchmarks.cache import Array, cached_file
from benchmarks.metrics import top1
from benchmarks.models import MODELS, ZOO, Model
from benchmarks.transformers import whisper

Feeds = dict[str, Array]


@dataclass(frozen=True)
class Task:
    name: str
    path: Path
    calib: Feeds
    test: Feeds
    score: Callable[[Array], float | None] = lambda outputs: None
    counted: Array | EllipsisType = ...  # the outputs that SQNR is taken over
    dims: dict[str, int] | None = None


def _classifier(name: str, timm: str) -> Task:
    like = MODELS["resnet18"]
    model = Model(name, "imagenet", True, like.scale, like.mean, like.std, timm)
    calib, test = ({"input": data.x} for data in (model.calib, model.test))
    return Task(name, model.path, calib, test, partial(top1, labels=model.test.y))


def _minilm() -> Task:
    from huggingface_hub import hf_hub_download

    path = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    calib, test = (dict(np.load(ZOO / "data" / f"stsb_{part}.npz")) for part in ("calib", "test"))
    mask, scores = test["attention_mask"] > 0, np.load(ZOO / "data" / "stsb_test_scores.npy")

    def spearman(tokens: Array) -> float:
        from scipy.stats import spearmanr

        means = (tokens * mask[..., None]).sum(1)
        means /= np.linalg.norm(means, axis=1, keepdims=True)
        return float(100 * spearmanr((means[::2] * means[1::2]).sum(1), scores).statistic)

    return Task("minilm", path, calib, test, spearman, mask, {"sequence_length": mask.shape[1]})


def _whisper() -> Task:
    export = partial(whisper.export_encoder, "openai/whisper-tiny")
    talk, noisy = (
        whisper.recording(ZOO / "data" / "speech" / f"{x}.wav") for x in ("talk", "noisy")
    )
    first, second = np.split(talk[: 2 * whisper.FRAMES * whisper.HOP], 2)
    # Eight clips of the first half minute, of unlike length and loudness.
    clips = [first[i * 3 * whisper.RATE :] * 0.6 ** (i % 4) for i in range(8)]
    calib, test = (
        {"input": np.stack([*map(whisper.features, x)])} for x in (clips, (second, noisy))
    )
    return Task("whisper_tiny", cached_file("models/whisper_tiny.onnx", export), calib, test)


TASKS: dict[str, Callable[[], Task]] = {
    "deit_tiny": partial(_classifier, "deit_tiny", "deit_tiny_patch16_224.fb_in1k"),
    "convnext_atto": partial(_classifier, "convnext_atto", "convnext_atto.d2_in1k"),
    "minilm": _minilm,
    "whisper_tiny": _whisper,
}
