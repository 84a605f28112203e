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


def _as_torch(parameters):
    """Makes a layer that runs the code which it replaces."""
    passed = [each.split("=")[0] for each in parameters.split(", ")]
    passed = [f"{n}={n}" if f"{n}=" in parameters else n for n in passed]
    return parameters, f"type(self).forward(self, {', '.join(passed)})"


_DELTA_RULE = (
    "query, key, value, g, beta, {}initial_state=None, output_final_state=False, "
    "use_qk_l2norm_in_kernel=False, **kwargs"
)
# For each layer of each repository, this gives its parameters and what it returns.
LAYERS = {
    "activation": {name: ("x", f"functional.{call}") for name, call in _ACTIVATIONS.items()},
    "fla": {
        "chunk_gated_delta_rule": _as_torch(_DELTA_RULE.format("chunk_size=64, ")),
        "recurrent_gated_delta_rule": _as_torch(_DELTA_RULE.format("")),
        "FusedRMSNormGated": _as_torch("hidden_states, gate=None"),
    },
    "mamba-ssm": {
        "causal_conv1d_update": _as_torch("x, state, weight, bias=None, activation=None"),
    },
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
import torch
from torch.nn import functional

def rotate(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    cos, sin = cos[..., : first.shape[-1]], sin[..., : first.shape[-1]]  # gpt-oss gives only half.
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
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
    import kernels

    layers = {"RMSNorm": "LigerRMSNorm", "SiLU": "Silu", "GeLU": "Gelu", "NewGELU": "NewGELU"}
    layers |= {"GeluTanh": "GeluTanh", "rotary_pos_emb": "apply_rotary_transformers"}
    layers |= {"fused_recurrent_gated_delta_rule": "recurrent_gated_delta_rule"}
    layers |= {"RMSNormGated": "FusedRMSNormGated"}
    layers |= {name: name for name in ("chunk_gated_delta_rule", "causal_conv1d_update")}
    homes = {layer: f"kernels-community/{name}" for name in LAYERS for layer in LAYERS[name]}
    mapping = {
        name: {"cpu": kernels.LayerRepository(homes[layer], layer_name=layer, version=1)}
        for name, layer in layers.items()
    }
    with kernels.use_kernel_mapping(mapping):
        kernels.kernelize(model, mode=kernels.Mode.INFERENCE, device="cpu")
