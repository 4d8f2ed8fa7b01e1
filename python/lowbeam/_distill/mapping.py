"""Which of a CMF file's tensors make each parameter of transformers' model."""

import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from ..errors import ModelError

# transformers joins the rows of these matrices in some families, and CMF never does.
FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}


def _source_names(name: str, parameter: Tensor) -> list[str]:
    """The tensors whose rows, one after another, would make a parameter."""
    # A model that also takes images has its language model one level down.
    name = re.sub(r"\blanguage_model\.", "", name).replace(".shared_experts.", ".shared_expert.")
    module, _, last = name.removesuffix(".weight").rpartition(".")
    prefixes = [f"{module}." if module else ""]
    if module.endswith(".experts") and parameter.ndim == 3:
        prefixes = [f"{module}.{expert}." for expert in range(len(parameter))]
    return [f"{prefix}{part}.weight" for prefix in prefixes for part in FUSED.get(last, [last])]


def _unsupported(model: nn.Module, cause: str) -> ModelError:
    return ModelError(
        f"models of the type {model.config.model_type} cannot be distilled, since {cause}; "
        "calibrate with `lowbeam convert` instead"
    )


class WeightMap:
    """A tensor of floats that has no parameter is left out, and the teacher's equal one takes its place."""

    def __init__(self, model: nn.Module, tensors: Sequence[tuple[str, bool]]) -> None:
        """`tensors` has the file's names, each with whether it is quantised."""
        self.model = model
        known = {name for name, _ in tensors}
        self.sources: dict[str, list[str]] = {}
        self.shapes: dict[str, torch.Size] = {}
        for name, parameter in model.named_parameters():
            sources = _source_names(name, parameter)
            if known.issuperset(sources):
                self.sources[name] = sources
                self.shapes[name] = parameter.shape
        self.used_names = [source for sources in self.sources.values() for source in sources]
        missing = {name for name, is_quantised in tensors if is_quantised}.difference(self.used_names)
        if missing:
            raise _unsupported(model, f"transformers' model has no parameter for {min(missing)}")

    def to_parameters(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        parameters = {}
        for name, sources in self.sources.items():
            rows = torch.cat([weights[source] for source in sources]) if len(sources) > 1 else weights[sources[0]]
            shape = self.shapes[name]
            if rows.shape[-1] != shape[-1] or rows.numel() != shape.numel():
                raise _unsupported(self.model, f"transformers lays {name} out in another way")
            parameters[name] = rows.view(shape)
        return parameters
