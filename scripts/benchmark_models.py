"""The PyTorch models that export_models.py exports, with their weights and requests."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import skimage.data
import torch
import transformers as tf
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_sample_images
from torch import nn
from transformers.pytorch_utils import Conv1D

DEFAULT_MODELS = ("resnet50", "vit_s", "bert", "mobilenet", "convnext", "unet", "gpt2")
PRETRAINED_FILE = "resnet50.fp16.safetensors"
REQUEST_COUNT = 4
# Layers whose output is added to a residual stream. Trained models have small weights in these.
RESIDUAL_LAYER_PATTERN = re.compile(
    r"(layer\.2\.normalization|output\.dense|o_proj|out_proj|fc2|c_proj|pwconv2)$"
)

Request = dict[str, np.ndarray]


@dataclass
class BenchmarkModel:
    module: nn.Module
    requests: list[Request]  # The first is traced.
    outputs: list[str]
    dynamic_axes: dict[str, dict[int, str]] | None = None
    flags: list[str] = field(default_factory=list)


class PositionalAdapter(nn.Module):
    """Adapts a transformers model to an exporter: forward(*tensors) is call(model, *tensors)."""

    def __init__(self, model: nn.Module, call: Callable) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *tensors):
        return self.call(self.model, *tensors)


def sample_photographs(count: int, size: int, seed: int) -> np.ndarray:
    """Returns `count` random square crops of photographs, NCHW and normalised as for ImageNet."""
    photos = [skimage.data.astronaut(), skimage.data.chelsea(), skimage.data.coffee()]
    photos += [skimage.data.rocket(), *load_sample_images().images]
    rng = np.random.default_rng(seed)
    crops = []
    for i in range(seed, seed + count):
        photo = photos[i % len(photos)]
        side = int(min(photo.shape[:2]) * rng.uniform(0.5, 1))
        top, left = (rng.integers(extent - side + 1) for extent in photo.shape[:2])
        crop = Image.fromarray(photo[top : top + side, left : left + side])
        crops.append(np.asarray(crop.resize((size, size))))
    pixels = (np.stack(crops) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), np.float32)


def initialize_weights(model: nn.Module) -> nn.Module:
    """Samples weights that keep activations near unit scale, with nontrivial biases and scales."""
    for name, layer in model.named_modules():
        gain = 0.3 if RESIDUAL_LAYER_PATTERN.search(name) else 1.0
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.ConvTranspose2d | Conv1D):
            fan_in = layer.nx if isinstance(layer, Conv1D) else layer.weight[0].numel()
            bound = gain * (3 / fan_in) ** 0.5
            layer.weight.uniform_(-bound, bound)
            if layer.bias is not None:
                layer.bias.normal_(0, 0.05)
        elif isinstance(layer, nn.LayerNorm):
            layer.weight.uniform_(0.7, 1.3)
            layer.bias.normal_(0, 0.05)
        elif hasattr(layer, "running_var"):
            layer.weight.uniform_(0.7 * gain, 1.3 * gain)
            # A positive bias keeps most ReLUs active. With half of them inactive, a deep random
            # network amplifies rounding errors far more than a trained network.
            layer.bias.normal_(gain, 0.2 * gain)
    for name, parameter in model.named_parameters():
        if "layer_scale" in name:
            parameter.uniform_(0.5, 1.5)
    return model.eval()


def calibrate_batch_norms(model: nn.Module, size: int) -> None:
    """Sets each batch normalisation's running statistics from a batch of photographs."""

    def set_statistics(layer, inputs):
        variance, mean = torch.var_mean(inputs[0], (0, 2, 3))
        layer.running_mean.copy_(mean)
        layer.running_var.copy_(variance + 0.1 * variance.mean())

    layers = [layer for layer in model.modules() if hasattr(layer, "running_var")]
    hooks = [layer.register_forward_pre_hook(set_statistics) for layer in layers]
    if hooks:
        model(torch.from_numpy(sample_photographs(6, size, seed=100)))
    for hook in hooks:
        hook.remove()


def create_image_benchmark(
    module: nn.Module, batch_size: int, size: int, outputs: list[str]
) -> BenchmarkModel:
    requests = [
        {"pixel_values": sample_photographs(batch_size, size, seed)}
        for seed in range(REQUEST_COUNT)
    ]
    return BenchmarkModel(module, requests, outputs)


def create_random_image_benchmark(
    model: nn.Module, batch_size: int, size=224, outputs=("logits",)
) -> BenchmarkModel:
    calibrate_batch_norms(initialize_weights(model), size)
    module = PositionalAdapter(model, lambda model, x: tuple(map(model(x).get, outputs)))
    return create_image_benchmark(module, batch_size, size, list(outputs))


def create_classifier(config: tf.PreTrainedConfig) -> nn.Module:
    config.num_labels = 1000
    return tf.AutoModelForImageClassification.from_config(config)


def download_pretrained_weights(directory: Path) -> Path:
    model = tf.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    state = {
        name: tensor.half() if tensor.is_floating_point() else tensor
        for name, tensor in model.state_dict().items()
    }
    directory.mkdir(parents=True, exist_ok=True)
    save_file(state, directory / PRETRAINED_FILE)
    return directory / PRETRAINED_FILE


def load_pretrained_resnet50(batch_size: int, weights_directory: Path) -> BenchmarkModel:
    model = create_classifier(tf.ResNetConfig())
    model.load_state_dict(load_file(weights_directory / PRETRAINED_FILE))
    return create_image_benchmark(
        PositionalAdapter(model, lambda model, x: model(x).logits), batch_size, 224, ["logits"]
    )


def create_vit_s(batch_size: int, _: Path) -> BenchmarkModel:
    config = tf.ViTConfig(hidden_size=384, num_attention_heads=6, intermediate_size=1536)
    return create_random_image_benchmark(create_classifier(config), batch_size)


def create_detr(batch_size: int, _: Path) -> BenchmarkModel:
    config = tf.DetrConfig(backbone_config=tf.ResNetConfig(out_features=["stage4"]), num_labels=91)
    return create_random_image_benchmark(
        tf.DetrForObjectDetection(config), batch_size, 384, ("logits", "pred_boxes")
    )


class UNet(nn.Module):
    """The classic U-Net, with padded convolutions and batch normalisation."""

    def __init__(self, widths=(32, 64, 128, 256, 512), class_count=2) -> None:
        super().__init__()
        decoder_widths = widths[-2::-1]
        self.down = nn.ModuleList(map(self.create_block, (3, *widths), widths))
        self.grow = nn.ModuleList(
            nn.ConvTranspose2d(2 * width, width, 2, stride=2) for width in decoder_widths
        )
        self.up = nn.ModuleList(self.create_block(2 * width, width) for width in decoder_widths)
        self.head = nn.Conv2d(widths[0], class_count, 1)

    @staticmethod
    def create_block(input_channels: int, width: int) -> nn.Module:
        layers = []
        for channels in (input_channels, width):
            layers += [nn.Conv2d(channels, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)]
            layers += [nn.ReLU()]
        return nn.Sequential(*layers)

    def forward(self, x):
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for upsample, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([skips.pop(), upsample(x)], 1))
        return {"logits": self.head(x)}


def generate_sentences(batch_size: int, length: int, rng: np.random.Generator) -> Request:
    """Returns random tokens between [CLS] and [SEP], padded to `length`. Row 0 has no padding."""
    lengths = np.append(length, rng.integers(length // 4, length + 1, batch_size - 1))
    ids = rng.integers(1000, 30000, (batch_size, length))
    ids[:, 0], ids[np.arange(batch_size), lengths - 1] = 101, 102
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    return {"input_ids": ids * mask, "attention_mask": mask}


def create_bert(shapes: list[tuple[int, int]], output: str = "logits") -> BenchmarkModel:
    model_class = tf.BertForSequenceClassification if output == "logits" else tf.BertModel
    model = initialize_weights(model_class(tf.BertConfig(num_hidden_layers=6, num_labels=16)))
    module = PositionalAdapter(
        model, lambda model, ids, mask: model(ids, attention_mask=mask)[output]
    )
    rng = np.random.default_rng(0)
    return BenchmarkModel(module, [generate_sentences(*shape, rng) for shape in shapes], [output])


def format_shape_flags(get_shapes: Callable[..., dict], **sizes: tuple[int, ...]) -> list[str]:
    """Returns a flag for each key of `sizes` (min, opt, max), with shapes get_shapes(*size)."""
    flags = []
    for bound, size in sizes.items():
        shapes = get_shapes(*size)
        entries = [f"{name}:{'x'.join(map(str, shape))}" for name, shape in shapes.items()]
        flags.append(f"--{bound}Shapes={','.join(entries)}")
    return flags


def create_dynamic_bert(batch_size: int, _: Path) -> BenchmarkModel:
    benchmark = create_bert([(batch_size, length) for length in (128, 64, 128, 32, 64, 128) * 2])
    inputs = list(benchmark.requests[0])
    benchmark.dynamic_axes = {name: {0: "batch", 1: "length"} for name in inputs}
    benchmark.dynamic_axes["logits"] = {0: "batch"}
    benchmark.flags = format_shape_flags(
        lambda *shape: dict.fromkeys(inputs, shape),
        min=(1, 8),
        opt=(batch_size, 128),
        max=(4 * batch_size, 512),
    )
    return benchmark


def create_gpt2_module() -> nn.Module:
    """Returns a GPT-2 of DistilGPT-2's size. Both exports output only the next token's logits."""
    return initialize_weights(tf.GPT2LMHeadModel(tf.GPT2Config(n_layer=6)))


def create_gpt2(batch_size: int, _: Path) -> BenchmarkModel:
    def predict_token(model, ids, mask):
        return model(ids, attention_mask=mask, use_cache=False, logits_to_keep=1).logits

    ids = np.random.default_rng(0).integers(50257, size=(REQUEST_COUNT, batch_size, 128))
    requests = [{"input_ids": x, "attention_mask": np.ones_like(x)} for x in ids]
    return BenchmarkModel(
        PositionalAdapter(create_gpt2_module(), predict_token), requests, ["logits"]
    )


def run_gpt2_step(model, ids, positions, mask, *past):
    cache = tf.DynamicCache()
    for i, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
        cache.update(key, value, i)
    logits = model(
        ids, past_key_values=cache, attention_mask=mask, position_ids=positions, logits_to_keep=1
    ).logits
    return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def create_gpt2_with_cache(batch_size: int, _: Path) -> BenchmarkModel:
    module = PositionalAdapter(create_gpt2_module(), run_gpt2_step)
    cache_names = [f"{i}.{kind}" for i in range(6) for kind in ("key", "value")]
    rng = np.random.default_rng(0)

    def get_shapes(
        batch_size: int, new_length: int, past_length: int
    ) -> dict[str, tuple[int, ...]]:
        tokens = {"input_ids": (batch_size, new_length), "position_ids": (batch_size, new_length)}
        cache = {
            f"past.{cache_name}": (batch_size, 12, past_length, 64) for cache_name in cache_names
        }
        return {**tokens, "attention_mask": (batch_size, past_length + new_length), **cache}

    def make_request(new_length: int, past: list[np.ndarray]) -> Request:
        past_length = past[0].shape[2]
        ids = rng.integers(50257, size=(batch_size, new_length))
        positions = np.tile(np.arange(past_length, past_length + new_length), (batch_size, 1))
        tensors = [ids, positions, np.ones((batch_size, past_length + new_length), np.int64), *past]
        return dict(zip(get_shapes(batch_size, new_length, past_length), tensors, strict=True))

    empty_cache = [np.zeros((batch_size, 12, 0, 64), np.float32)] * len(cache_names)
    prefills = [make_request(64, empty_cache), make_request(32, empty_cache)]
    _, *cache = module(*map(torch.from_numpy, prefills[0].values()))
    decodes = [
        make_request(1, [x[:, :, :past_length].numpy() for x in cache])
        for past_length in (64, 32, 64, 32)
    ]
    # Tracing records only executed branches, so this request has both a cache and several tokens.
    traced_request = make_request(4, [x[:, :, :32].numpy() for x in cache])
    axes = {name: {0: "batch", 1: "new"} for name in ("input_ids", "position_ids")}
    axes |= {"attention_mask": {0: "batch", 1: "total"}, "logits": {0: "batch"}}
    axes |= {f"past.{cache_name}": {0: "batch", 2: "past"} for cache_name in cache_names}
    axes |= {f"present.{cache_name}": {0: "batch", 2: "total"} for cache_name in cache_names}
    return BenchmarkModel(
        module,
        [traced_request, *prefills, *decodes],
        ["logits", *(f"present.{cache_name}" for cache_name in cache_names)],
        axes,
        format_shape_flags(
            get_shapes, min=(1, 1, 0), opt=(batch_size, 1, 64), max=(batch_size, 128, 256)
        ),
    )


# Each takes the batch size and the directory of pretrained weights.
MODELS: dict[str, Callable[[int, Path], BenchmarkModel]] = {
    "resnet50": lambda batch_size, _: create_random_image_benchmark(
        create_classifier(tf.ResNetConfig()), batch_size
    ),
    "vit_s": create_vit_s,
    "bert": lambda batch_size, _: create_bert([(batch_size, 128)] * REQUEST_COUNT),
    "mobilenet": lambda batch_size, _: create_random_image_benchmark(
        create_classifier(tf.MobileNetV2Config()), batch_size
    ),
    "convnext": lambda batch_size, _: create_random_image_benchmark(
        create_classifier(tf.ConvNextConfig()), batch_size
    ),
    "unet": lambda batch_size, _: create_random_image_benchmark(UNet(), batch_size, 256),
    "gpt2": create_gpt2,
    "resnet50_pretrained": load_pretrained_resnet50,
    # Every token is an output here, so no rewrite can skip the rows that a classifier ignores.
    "bert_encoder": lambda batch_size, _: create_bert(
        [(batch_size, 128)] * REQUEST_COUNT, "last_hidden_state"
    ),
    "bert_dynamic": create_dynamic_bert,
    "gpt2_cache": create_gpt2_with_cache,
    # Held out: no rewrite was written for these.
    "detr": create_detr,
    "swin": lambda batch_size, _: create_random_image_benchmark(
        create_classifier(tf.SwinConfig()), batch_size
    ),
}
