"""Builds a tiny random model of any class that the installed transformers can generate with.

A model's name is that of its class, with a variant after a colon: "FalconForCausalLM:alibi".
"""

import tempfile

from . import hub_kernels
from .models import HAS_HUB_KERNELS, torch, transformers
from .tiny_changes import VARIANTS
from .tiny_configs import tiny_config

MAX_PARAMETERS = 30_000_000
_TASKS = (
    *("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT"),
    *("MULTIMODAL_LM", "TEXT_TO_WAVEFORM", "VISUAL_QUESTION_ANSWERING"),
)


def generating_classes():
    """Names each class in the auto mappings that can generate. This imports them all."""
    auto = transformers.models.auto.modeling_auto
    names = set()
    for task in _TASKS:
        for found in getattr(auto, f"MODEL_FOR_{task}_MAPPING_NAMES").values():
            names |= {found} if isinstance(found, str) else {*found}
    classes = {name: getattr(transformers, name, None) for name in sorted(names)}
    return [name for name, cls in classes.items() if _can_generate(cls)]


def _can_generate(cls):
    # A class whose dependencies are missing is a placeholder, which is no torch module.
    return isinstance(cls, type) and issubclass(cls, torch.nn.Module) and cls.can_generate()


def with_variants(class_name):
    return [class_name, *(f"{class_name}:{each}" for each in VARIANTS.get(class_name, ()))]


def tiny_model(name, device="cpu", windows=True):
    """Builds the model, saves it, and loads it as users do."""
    class_name, _, variant = name.partition(":")
    cls = getattr(transformers, class_name)
    changes = dict(VARIANTS[class_name][variant]) if variant else {}
    options = {"attn_implementation": changes.pop("attn_implementation", None)}
    config = tiny_config(cls.config_class, windows, **changes)
    with torch.device("meta"):
        size = sum(each.numel() for each in cls(config).parameters())
    if size > MAX_PARAMETERS:
        raise ValueError(f"it is not tiny, with {size:,} parameters")
    torch.manual_seed(0)
    model = cls(config)
    _enlarge_weights(model)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        model = cls.from_pretrained(folder, device_map=device, dtype=torch.float32, **options)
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
