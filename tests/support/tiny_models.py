"""Builds a tiny random model of any class that the installed transformers can generate with.

A model's name is that of its class, with a variant after a colon: "FalconForCausalLM:alibi".
"""

import collections
import functools
import tempfile

from . import hub_kernels
from .models import HAS_HUB_KERNELS, torch, transformers
from .tiny_changes import CHANGES, VARIANTS
from .tiny_configs import tiny_config

MAX_PARAMETERS = 30_000_000
_TASKS = (
    *("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT"),
    *("MULTIMODAL_LM", "TEXT_TO_WAVEFORM", "VISUAL_QUESTION_ANSWERING"),
)


@functools.cache
def _types_by_class():
    auto, found = transformers.models.auto.modeling_auto, collections.defaultdict(set)
    for task in _TASKS:
        for kind, names in getattr(auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items():
            for name in [names] if isinstance(names, str) else names:
                found[name].add(kind)
    return dict(found)


def generating_classes():
    """Names each class in the auto mappings that can generate. This imports them all."""
    return [name for name in sorted(_types_by_class()) if can_generate(name)]


def can_generate(class_name):
    cls = getattr(transformers, class_name, None)
    # A class whose dependencies are missing is a placeholder, which is no torch module.
    return isinstance(cls, type) and issubclass(cls, torch.nn.Module) and cls.can_generate()


def with_variants(class_name):
    return [class_name, *(f"{class_name}:{each}" for each in _variants(class_name))]


def _variants(class_name):
    """Each other model type that the auto mappings load into the class is a variant too."""
    own, variants = getattr(transformers, class_name).config_class, {}
    for kind in sorted(_types_by_class().get(class_name, ())):
        other = transformers.CONFIG_MAPPING[kind]
        # A class that takes only the text part of a composite config gets that part's type.
        if other is not own and other.sub_configs.keys() == own.sub_configs.keys():
            variants[kind] = CHANGES.get(own.model_type, {}) | {"model_type": kind}
    if CHANGES.get(own.model_type, {}).get("is_decoder"):  # Its checkpoints often leave this off.
        variants["not_a_decoder"] = {"is_decoder": False}
    return variants | VARIANTS.get(class_name, {})


def class_and_config(name, windows=True):
    class_name, _, variant = name.partition(":")
    cls = getattr(transformers, class_name)
    changes = dict(_variants(class_name)[variant]) if variant else {}
    return cls, tiny_config(changes.pop("model_type", cls.config_class), windows, **changes)


def tiny_model(name, device="cpu", windows=True):
    """Builds the model, saves it, and loads it as users do."""
    cls, config = class_and_config(name, windows)
    options = {"attn_implementation": config._attn_implementation, "dtype": torch.float32}
    with torch.device("meta"):
        size = sum(each.numel() for each in cls(config).parameters())
    if size > MAX_PARAMETERS:
        raise ValueError(f"it is not tiny, with {size:,} parameters")
    torch.manual_seed(0)
    model = cls(config)
    _enlarge_weights(model)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        options["config"] = type(config).from_pretrained(folder)
        model = cls.from_pretrained(folder, device_map=device, **options)
    if HAS_HUB_KERNELS and device == "cpu":
        hub_kernels.use_on_the_cpu(model)
    return model


@torch.no_grad()
def _enlarge_weights(model):
    """At the usual scale, a tiny model gives much the same logits whatever its attention does."""
    for name, weight in model.named_parameters():
        if name.endswith("sinks"):
            weight.normal_(2, 1)
        elif weight.dim() > 1 and "A_log" not in name:
            weight.normal_(0, 0.15)
        elif weight.is_floating_point():  # A gate that starts at 0 would hide its whole branch.
            weight.add_(torch.randn_like(weight), alpha=0.1)
