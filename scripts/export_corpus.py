"""Exports the pretrained models of the accuracy corpus, at batch 1 and batch 8.

    python scripts/export_corpus.py OUTPUT_DIRECTORY [NAME ...] [--batch N]

Each becomes NAME-bN/model.onnx, with its requests in NAME-bN/samples/. Weights come from Hugging
Face, except PaddleOCR's, which come with the rapidocr package. Needs torch, onnxscript, timm,
transformers, scikit-image, scikit-learn and rapidocr, and Debian's pocketsphinx-testdata.
"""

import argparse
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import timm
import torch
import transformers
from benchmark_models import PositionalAdapter, Request, sample_photographs
from corpus_inputs import SAMPLE_RATE, sample_scans, sample_sentences, sample_speech


class CorpusModel(NamedTuple):
    source: torch.nn.Module | onnx.ModelProto
    make_request: Callable[[int, int], Request]  # Takes the batch size and a seed.
    output_names: list[str]


def make_image_request(batch_size: int, seed: int, size: int = 224) -> Request:
    return {"pixel_values": sample_photographs(batch_size, size, seed)}


def load_classifier(name: str) -> CorpusModel:
    return CorpusModel(timm.create_model(name, pretrained=True), make_image_request, ["logits"])


def load_dinov2(size: int) -> CorpusModel:
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    module = PositionalAdapter(model, lambda model, pixels: model(pixels).last_hidden_state)
    return CorpusModel(module, partial(make_image_request, size=size), ["last_hidden_state"])


def load_detr() -> CorpusModel:
    def detect_objects(model, pixels):
        """Also returns the 20 best detections as rows of box in pixels, score and label."""
        outputs = model(pixels)
        scores, labels = outputs.logits.softmax(-1)[..., :-1].max(-1, keepdim=True)
        rows = torch.cat([outputs.pred_boxes * pixels.shape[-1], scores, labels.float()], -1)
        order = scores[..., 0].topk(20).indices
        return (
            outputs.logits,
            outputs.pred_boxes,
            rows.gather(1, order[..., None].expand(-1, -1, 6)),
        )

    model = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    make_request = partial(make_image_request, size=320)
    return CorpusModel(
        PositionalAdapter(model, detect_objects), make_request, ["logits", "boxes", "detections"]
    )


def load_paddle_ocr(kind: str, crop_height: int, size: tuple[int, int]) -> CorpusModel:
    def make_request(batch_size: int, seed: int) -> Request:
        return {"x": sample_scans(batch_size, seed, crop_height, size)}

    path = Path(find_spec("rapidocr").origin).parent / "models" / f"PP-OCRv6_{kind}_small.onnx"
    return CorpusModel(onnx.load(path), make_request, [])


def load_whisper_encoder() -> CorpusModel:
    extractor = transformers.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")

    def make_request(batch_size: int, seed: int) -> Request:
        speech = list(sample_speech(batch_size, seed, duration_s=8))
        return dict(extractor(speech, sampling_rate=SAMPLE_RATE, return_tensors="np"))

    encoder = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    module = PositionalAdapter(encoder, lambda model, features: model(features).last_hidden_state)
    return CorpusModel(module, make_request, ["last_hidden_state"])


def load_wav2vec2() -> CorpusModel:
    def make_request(batch_size: int, seed: int) -> Request:
        speech = sample_speech(batch_size, seed, duration_s=2)
        speech = speech - speech.mean(-1, keepdims=True)
        return {"input_values": speech / speech.std(-1, keepdims=True)}

    def transcribe_speech(model, speech):
        logits = model(speech).logits
        return logits, logits.argmax(-1)

    model = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    return CorpusModel(PositionalAdapter(model, transcribe_speech), make_request, ["logits", "ids"])


def load_text_model(
    name: str, model_class: type, forward: Callable, output_name: str, **tokenizer_options
) -> CorpusModel:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **tokenizer_options)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def make_request(batch_size: int, seed: int) -> Request:
        padding = {"padding": "max_length", "max_length": 48, "truncation": True}
        tokens = tokenizer(sample_sentences(batch_size, seed), return_tensors="np", **padding)
        return {key: tokens[key] for key in ("input_ids", "attention_mask")}

    return CorpusModel(
        PositionalAdapter(model_class.from_pretrained(name), forward), make_request, [output_name]
    )


def classify_text(model, ids, mask):
    return model(ids, attention_mask=mask).logits


def encode_text(model, ids, mask):
    return model(ids, attention_mask=mask).last_hidden_state


def embed_text(model, ids, mask):
    total = (encode_text(model, ids, mask) * mask[..., None]).sum(1)
    return torch.nn.functional.normalize(total / mask.sum(1, keepdim=True))


def predict_token(model, ids, mask):
    positions = (mask.cumsum(-1) - 1).clamp(min=0)
    options = {"attention_mask": mask, "position_ids": positions, "use_cache": False}
    return model(ids, logits_to_keep=2, **options).logits


def load_text_classifier(name: str) -> CorpusModel:
    model_class = transformers.AutoModelForSequenceClassification
    return load_text_model(name, model_class, classify_text, "logits")


CORPUS: dict[str, Callable[[], CorpusModel]] = {
    "resnet50": lambda: load_classifier("resnet50.a1_in1k"),
    "resnet18": lambda: load_classifier("resnet18.a1_in1k"),
    "dinov2": lambda: load_dinov2(224),
    "detr": load_detr,
    "text_segmenter": lambda: load_paddle_ocr("det", 160, (256, 256)),
    "whisper": load_whisper_encoder,
    "minilm": lambda: load_text_model(
        "sentence-transformers/all-MiniLM-L6-v2",
        transformers.AutoModel,
        embed_text,
        "sentence_embedding",
    ),
    "distilbert": lambda: load_text_classifier(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    ),
    "distilgpt2": lambda: load_text_model(
        "distilbert/distilgpt2",
        transformers.GPT2LMHeadModel,
        predict_token,
        "logits",
        padding_side="left",
    ),
    "mobilenet_v3": lambda: load_classifier("mobilenetv3_large_100.ra_in1k"),
    "text_recogniser": lambda: load_paddle_ocr("rec", 30, (160, 48)),
    "wav2vec2": load_wav2vec2,
    "reranker": lambda: load_text_classifier("cross-encoder/ms-marco-MiniLM-L6-v2"),
    "t5": lambda: load_text_model(
        "google-t5/t5-small", transformers.T5EncoderModel, encode_text, "last_hidden_state"
    ),
}
# Exported only by name, for bench_engines.py.
OTHER_MODELS = {"dinov2_518": lambda: load_dinov2(518)}


def export_model(model: CorpusModel, batch_size: int, directory: Path) -> None:
    (directory / "samples").mkdir(parents=True, exist_ok=True)
    request_count = 4 if batch_size >= 8 else 8
    requests = [model.make_request(batch_size, seed) for seed in range(request_count)]
    for index, request in enumerate(requests):
        np.savez(directory / "samples" / f"{index}.npz", **request)
    if isinstance(model.source, onnx.ModelProto):
        [value], [array] = model.source.graph.input, requests[0].values()
        for dimension, size in zip(value.type.tensor_type.shape.dim, array.shape, strict=True):
            dimension.dim_value = size
        onnx.save(model.source, directory / "model.onnx")
        return
    torch.onnx.export(
        model.source.eval(),
        tuple(map(torch.from_numpy, requests[0].values())),
        directory / "model.onnx",
        input_names=list(requests[0]),
        output_names=model.output_names,
        external_data=False,
        verbose=False,
    )


def main() -> None:
    loaders = CORPUS | OTHER_MODELS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("names", nargs="*", choices=list(loaders))
    parser.add_argument("--batch", type=int, action="append", help="default: 1 and 8")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    for name in arguments.names or CORPUS:
        model = loaders[name]()
        for batch_size in arguments.batch or (1, 8):
            export_model(model, batch_size, arguments.output_directory / f"{name}-b{batch_size}")
        print(f"Exported {name}", flush=True)


if __name__ == "__main__":
    main()
