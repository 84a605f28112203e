"""Local stand-ins for the kernels that `from_pretrained` takes from the Hub on a GPU.

transformers and the `kernels` package load them with their own code, and need no network.
"""

import atexit
import json
import os
import shutil
import tempfile
from pathlib import Path

_ACTIVATIONS = {
    "Silu": "silu(x)",
    "Gelu": "gelu(x)",
    "NewGELU": "gelu(x, approximate='tanh')",
    "GeluTanh": "gelu(x, approximate='tanh')",
}
# For some layers of each repository, this gives their parameters and what they return.
LAYERS = {
    **{name: {} for name in ("fla", "mamba-ssm", "dynamic-conv1d")},
    "activation": {name: ("x", f"functional.{call}") for name, call in _ACTIVATIONS.items()},
    "liger-kernels": {
        "LigerRMSNorm": (
            "hidden_states",
            "functional.rms_norm(hidden_states, self.weight.shape, None, self.variance_epsilon)"
            " * self.weight",
        )
    },
    "rotary": {
        "apply_rotary_transformers": (
            "q, k, cos, sin, unsqueeze_dim=1",
            "tuple(rotate(x, cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim))"
            " for x in (q, k))",
        )
    },
}
_OPENING = """\
import sys
import torch
from torch.nn import functional

def rotate(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    cos, sin = cos[..., : first.shape[-1]], sin[..., : first.shape[-1]]  # gpt-oss gives only half.
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

def __getattr__(name):
    # Any other layer runs the code that it replaces, whatever parameters that has.
    if name.startswith("__"):
        raise AttributeError(name)
    def forward(self, *args, **kwargs):
        return type(self).forward(self, *args, **kwargs)
    forward.__qualname__ = f"{name}.forward"
    sys.modules["kernels._internals.layer.layer"]._validate_layer = lambda **_: None
    return type(name, (torch.nn.Module,), {"forward": forward})
"""
_LAYER = """
class {}(torch.nn.Module):
    def forward(self, {}):
        return {}
"""


def stand_in():
    """Call this before any model is loaded. Child processes inherit the stand-ins."""
    if "LOCAL_KERNELS" in os.environ:
        return
    root = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, root)
    for name, layers in LAYERS.items():
        code = _OPENING + "".join(_LAYER.format(k, *v) for k, v in layers.items())
        for backend in ("cpu", "cuda"):
            folder = root / name / "build" / f"torch-{backend}"
            folder.mkdir(parents=True)
            about = {"name": name, "id": f"_{name.replace('-', '_')}_{backend}", "version": 1}
            about |= {"license": "MIT", "python-depends": [], "backend": {"type": backend}}
            (folder / "metadata.json").write_text(json.dumps(about))
            (folder / "__init__.py").write_text("from . import layers\n")
            (folder / "layers.py").write_text(code)
    os.environ["LOCAL_KERNELS"] = ":".join(f"kernels-community/{k}={root / k}" for k in LAYERS)


def use_on_the_cpu(model):
    """Swaps the kernels in, which transformers itself does only on a GPU."""
    from transformers.integrations.hub_kernels import get_kernel_mapping_transformers

    import kernels

    on_gpus = get_kernel_mapping_transformers().items()
    mapping = {name: {"cpu": each["cuda"]} for name, each in on_gpus if "cuda" in each}
    with kernels.use_kernel_mapping(mapping):
        kernels.kernelize(model, mode=kernels.Mode.INFERENCE, device="cpu")
