"""transformers' model, which is the teacher with its own weights and the student with others."""

from collections.abc import Mapping

import torch
import transformers
from torch import Tensor

from .. import _native
from ..errors import ModelError
from .mapping import WeightMap

ATTENTION_LAYERS = {"full_attention", "sliding_attention"}


class Models:
    def __init__(self, files: _native.Distillation, device: torch.device, dtype: torch.dtype) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            config = transformers.AutoConfig.from_pretrained(files.teacher_folder, trust_remote_code=False)
            is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            loader = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
            model = loader.from_pretrained(files.teacher_folder, dtype=dtype, trust_remote_code=False)
        except (OSError, ValueError, RuntimeError) as error:
            cause = str(error).partition("\n")[0]
            version = transformers.__version__
            raise ModelError(f"transformers {version} cannot load the teacher, but a newer one may: {cause}") from None
        self.model = model.to(device).eval().requires_grad_(False)
        # The model's own settings for sampling would narrow the text, and its end tokens would cut it short.
        self.model.generation_config = transformers.GenerationConfig()
        self.weight_map = WeightMap(self.model, files.tensors)
        self.config = model.config.get_text_config()
        self.device = device
        self.dtype = dtype
        # Without a KV cache, transformers waits for the GPU in each pass to look for packed sequences. But a cache of
        # recurrent state is changed in place, which gradients cannot follow.
        layer_types = getattr(self.config, "layer_types", None) or []
        self.uses_cache = ATTENTION_LAYERS.issuperset(layer_types)

    @torch.no_grad()
    def teacher_logits(self, ids: Tensor) -> Tensor:
        """`[windows, positions]` gives `[windows, positions, vocabulary]`."""
        return self.model(ids, use_cache=self.uses_cache).logits

    def student_logits(self, weights: Mapping[str, Tensor], ids: Tensor) -> Tensor:
        parameters = self.weight_map.to_parameters(weights)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            return torch.func.functional_call(self.model, parameters, (ids,), {"use_cache": self.uses_cache}).logits

    def sample(self, prompts: Tensor, length: int) -> Tensor:
        """The teacher continues each prompt at temperature 1, past any end token, until it has this length."""
        options = {"do_sample": True, "temperature": 1.0, "top_k": 0, "max_length": length, "use_cache": True}
        return self.model.generate(prompts, attention_mask=torch.ones_like(prompts), **options)
