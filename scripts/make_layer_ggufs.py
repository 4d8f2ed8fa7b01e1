"""Writes a few layers of each newer family at its real width, as GGUF files that lowbeam and llama.cpp both run.

They are for measuring speed: the weights are random, in Q4_0, and gpt-oss's experts in MXFP4. The vocabulary shrinks
with the layers, so that the head keeps its share of a step. It needs the packages `gguf` and `numpy`.
"""

import argparse
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gguf import GGMLQuantizationType, GGUFValueType, GGUFWriter

# Dimensions are in GGUF's order, with the innermost first.
Tensors = dict[str, tuple[int, ...]]
BLOCK_WEIGHTS = 32
# Parts of the names of the tensors that llama.cpp keeps in f32, beside the vectors.
FLOAT_NAMES = ("bias", "conv1d", "gate_inp", "norm", "ssm_a", "ssm_d")


@dataclass
class Model:
    architecture: str
    hidden: int
    vocabulary: int
    real_layer_count: int
    layers: list[Tensors]
    metadata: dict[str, Any]
    is_tied: bool = False
    other_tensors: Tensors = field(default_factory=dict)
    # What stands in place of the usual norm before the head.
    final_norm: Tensors | None = None


def weights(**dimensions: tuple[int, ...]) -> Tensors:
    return {f"{name}.weight": shape for name, shape in dimensions.items()}


def mlp(hidden: int, width: int, suffix: str = "", experts: tuple[int, ...] = (), is_gated: bool = True) -> Tensors:
    sides = {"up": (hidden, width), "down": (width, hidden)} | ({"gate": (hidden, width)} if is_gated else {})
    return {f"ffn_{side}{suffix}.weight": shape + experts for side, shape in sides.items()}


def moe(hidden: int, width: int, experts: int, is_gated: bool = True) -> Tensors:
    return mlp(hidden, width, "_exps", (experts,), is_gated) | weights(ffn_gate_inp=(hidden, experts))


def attention(hidden: int, queries: int, keys: int) -> Tensors:
    return weights(
        attn_q=(hidden, queries), attn_k=(hidden, keys), attn_v=(hidden, keys), attn_output=(queries, hidden)
    )


def norms(size: int, names: str) -> Tensors:
    return {f"{name}.weight": (size,) for name in names.split()}


def heads(count: int, kv_count: int | list[int], key_size: int, value_size: int | None = None) -> dict[str, Any]:
    sizes = {
        "head_count": count,
        "head_count_kv": kv_count,
        "key_length": key_size,
        "value_length": value_size or key_size,
    }
    return {f"attention.{key}": value for key, value in sizes.items()}


def experts(count: int, used: int, width: int) -> dict[str, Any]:
    return {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": width}


def state_space(groups: int, head_count: int) -> dict[str, Any]:
    sizes = {
        "conv_kernel": 4,
        "state_size": 128,
        "group_count": groups,
        "time_step_rank": head_count,
        "inner_size": 4096,
    }
    return {f"ssm.{key}": value for key, value in sizes.items()}


def qwen3_5() -> Model:
    hidden = 2048
    common = norms(hidden, "attn_norm post_attention_norm ffn_gate_inp_shexp")
    common |= moe(hidden, 512, 256) | mlp(hidden, 512, "_shexp")
    delta = weights(attn_qkv=(hidden, 8192), attn_gate=(hidden, 4096), ssm_out=(4096, hidden), ssm_conv1d=(4, 8192))
    delta |= weights(ssm_alpha=(hidden, 32), ssm_beta=(hidden, 32), ssm_norm=(128,)) | {
        "ssm_a": (32,),
        "ssm_dt.bias": (32,),
    }
    full = attention(hidden, 4096, 512) | weights(attn_q=(hidden, 8192)) | norms(256, "attn_q_norm attn_k_norm")
    metadata = heads(16, 2, 256) | experts(256, 8, 512) | state_space(16, 32)
    metadata |= {"expert_shared_feed_forward_length": 512, "full_attention_interval": 4}
    metadata |= {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
    return Model("qwen35moe", hidden, 248_320, 40, [common | mixer for mixer in (delta, delta, delta, full)], metadata)


def qwen4() -> Model:
    """Qwen3.5's layers, with four residual streams and an indexer. Its one layer of n-gram embeddings is left out."""
    model = qwen3_5()
    hidden = model.hidden
    streams = 4 * hidden
    mixing: Tensors = {}
    for block in ("hc_attn", "hc_ffn"):
        sides = {"norm": (streams,), "down_inject": (streams, 324), "up": (320, streams)}
        mixing |= {f"{block}_{side}.weight": shape for side, shape in sides.items()}
    delta = weights(attn_qkv_gate=(hidden, 12_288), ssm_beta_alpha=(hidden, 64))
    full = {"indexer.q_proj.weight": (hidden, 4096), "indexer.k_proj.weight": (hidden, 256)}
    indexer_norms = norms(256, "indexer.q_norm indexer.k_norm")
    replaced = ("attn_norm", "post_attention_norm", "attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta")
    for layer in model.layers:
        for name in replaced:
            layer.pop(f"{name}.weight", None)
        layer |= mixing | weights(ffn_gate_inp_shexp=(hidden, 1))
        layer |= delta if "ssm_a" in layer else full | indexer_norms
    model.architecture = "qwen4exp"
    model.final_norm = weights(output_hc_norm=(streams,), output_hc_down=(streams, 320), output_hc_up=(320, streams))
    model.metadata |= {"hyper_connection.count": 4, "hyper_connection.low_rank": 320}
    model.metadata |= {"attention.recurrent_layers": [True] * 3 + [False], "attention.compress_ratios": [0, 0, 0, 4]}
    indexer = {"head_count": 16, "key_length": 256, "top_k": 2048}
    model.metadata |= {f"attention.indexer.{key}": value for key, value in indexer.items()}
    return model


def gemma4() -> Model:
    hidden = 2816
    common = norms(
        hidden, "attn_norm post_attention_norm ffn_norm post_ffw_norm post_ffw_norm_1 post_ffw_norm_2 pre_ffw_norm_2"
    )
    common |= mlp(hidden, 2112) | weights(layer_output_scale=(1,), ffn_gate_inp=(hidden, 128))
    common |= weights(ffn_gate_up_exps=(hidden, 2 * 704, 128), ffn_down_exps=(704, hidden, 128))
    common |= {"ffn_down_exps.scale": (128,), "ffn_gate_inp.scale": (hidden,)}
    local = attention(hidden, 4096, 2048) | norms(256, "attn_q_norm attn_k_norm")
    full = attention(hidden, 8192, 1024) | norms(512, "attn_q_norm attn_k_norm")
    del full["attn_v.weight"]
    metadata = heads(16, [8] * 5 + [2], 512) | experts(128, 8, 704)
    metadata |= {"feed_forward_length": 2112, "final_logit_softcapping": 30.0, "embedding_length_per_layer_input": 0}
    metadata |= {"attention.sliding_window": 1024, "attention.sliding_window_pattern": [True] * 5 + [False]}
    metadata |= {"attention.key_length_swa": 256, "attention.value_length_swa": 256, "attention.shared_kv_layers": 0}
    metadata |= {"rope.dimension_count": 512, "rope.dimension_count_swa": 256, "rope.freq_base_swa": 1e4}
    layers = [common | local] * 5 + [common | full]
    return Model("gemma4", hidden, 262_144, 30, layers, metadata, True, weights(rope_freqs=(256,)))


def gpt_oss() -> Model:
    hidden = 2880
    projections = attention(hidden, 4096, 512) | moe(hidden, hidden, 32)
    biases = {name.replace(".weight", ".bias"): shape[1:] for name, shape in projections.items()}
    layer = projections | biases | norms(hidden, "attn_norm post_attention_norm") | weights(attn_sinks=(64,))
    metadata = (
        heads(64, 8, 64) | experts(32, 4, hidden) | {"feed_forward_length": hidden, "attention.sliding_window": 128}
    )
    metadata |= {"rope.scaling.type": "yarn", "rope.scaling.factor": 32.0, "rope.scaling.original_context_length": 4096}
    return Model("gpt-oss", hidden, 201_088, 24, [layer] * 2, metadata)


def nemotron3() -> Model:
    hidden = 2688
    mamba = weights(ssm_in=(hidden, 10_304), ssm_out=(4096, hidden), ssm_conv1d=(4, 6144), ssm_norm=(512, 8))
    mamba |= {"ssm_a": (1, 64), "ssm_d": (1, 64), "ssm_dt.bias": (64,), "ssm_conv1d.bias": (6144,)}
    routed = moe(hidden, 1856, 128, is_gated=False) | mlp(hidden, 3712, "_shexp", is_gated=False)
    kinds = {"M": mamba, "E": routed | {"exp_probs_b.bias": (128,)}, "*": attention(hidden, 4096, 256)}
    pattern = "MEMEM*E"
    metadata = heads(32, [2 * (kind == "*") for kind in pattern], 128) | experts(128, 6, 1856) | state_space(8, 64)
    metadata |= {"feed_forward_length": [1856 * (kind == "E") for kind in pattern], "rope.scaling.finetuned": False}
    metadata |= {"expert_shared_feed_forward_length": 3712, "expert_shared_count": 1}
    metadata |= {"expert_weights_norm": True, "expert_weights_scale": 2.5, "attention.layer_norm_epsilon": 1e-6}
    layers = [kinds[kind] | norms(hidden, "attn_norm") for kind in pattern]
    return Model("nemotron_h_moe", hidden, 131_072, 52, layers, metadata)


def glm4_7_flash() -> Model:
    hidden = 2048
    layer = norms(hidden, "attn_norm ffn_norm") | weights(attn_q_a_norm=(768,), attn_kv_a_norm=(512,))
    layer |= weights(attn_q_a=(hidden, 768), attn_q_b=(768, 5120), attn_kv_a_mqa=(hidden, 576))
    layer |= weights(attn_k_b=(192, 512, 20), attn_v_b=(512, 256, 20), attn_output=(5120, hidden))
    layer |= moe(hidden, 1536, 64) | mlp(hidden, 1536, "_shexp") | {"exp_probs_b.bias": (64,)}
    metadata = (
        heads(20, 1, 576, 512) | experts(64, 4, 1536) | {"feed_forward_length": 10_240, "rope.dimension_count": 64}
    )
    metadata |= {"attention.q_lora_rank": 768, "attention.kv_lora_rank": 512, "leading_dense_block_count": 0}
    metadata |= {"attention.key_length_mla": 256, "attention.value_length_mla": 256, "expert_gating_func": 2}
    metadata |= {"expert_shared_count": 1, "expert_weights_norm": True, "expert_weights_scale": 1.8}
    metadata |= {"expert_group_count": 1, "expert_group_used_count": 1}
    return Model("deepseek2", hidden, 154_880, 47, [layer] * 3, metadata)


MODELS = {
    "Qwen4-35B-A3B": qwen4,
    "Qwen3.5-35B-A3B": qwen3_5,
    "Gemma-4-26B-A4B": gemma4,
    "gpt-oss-20b": gpt_oss,
    "Nemotron-3-30B-A3B": nemotron3,
    "GLM-4.7-Flash": glm4_7_flash,
}


def random_floats(name: str, shape: tuple[int, ...], rng: np.random.Generator) -> Any:
    if "norm" in name or "scale" in name or name.endswith(("rope_freqs.weight", "ssm_d")):
        return np.ones(shape[::-1], np.float32)
    if name.endswith(("ssm_a", "ssm_dt.bias")):
        return -np.ones(shape[::-1], np.float32)
    # A bias of any size would send every token to the same experts.
    scale = 0 if name.endswith("bias") else shape[0] ** -0.5
    return (rng.standard_normal(shape[::-1]) * scale).astype(np.float32)


def random_blocks(shape: tuple[int, ...], is_mxfp4: bool, rng: np.random.Generator) -> Any:
    """Random codes, under scales that keep the activations near 1."""
    count = math.prod(shape) // BLOCK_WEIGHTS
    blocks = rng.integers(0, 256, (count, 17 if is_mxfp4 else 18), np.uint8)
    if is_mxfp4:
        blocks[:, 0] = 127 + round(math.log2(shape[0] ** -0.5 / 3))
    else:
        # Q4_0's codes are not centred, so the scales have both signs.
        scales = rng.choice([-1, 1], count) * shape[0] ** -0.5 / 4.6
        blocks[:, :2] = scales.astype("<f2").view(np.uint8).reshape(count, 2)
    return blocks.reshape(*shape[:0:-1], -1)


def write(model: Model, path: Path) -> None:
    vocabulary = model.vocabulary * len(model.layers) // model.real_layer_count // 128 * 128
    metadata = {"block_count": len(model.layers), "embedding_length": model.hidden, "vocab_size": vocabulary}
    metadata |= {"context_length": 131_072}
    writer = GGUFWriter(path, model.architecture)
    writer.add_tokenizer_model("none")
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    for key, value in (metadata | model.metadata).items():
        value_type = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
        writer.add_key_value(f"{model.architecture}.{key}", value, value_type)

    table = (model.hidden, vocabulary)
    tensors = model.other_tensors | weights(token_embd=table) | (model.final_norm or norms(model.hidden, "output_norm"))
    tensors |= {} if model.is_tied else weights(output=table)
    for index, layer in enumerate(model.layers):
        tensors |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    rng = np.random.default_rng(0)
    for name, shape in tensors.items():
        if len(shape) == 1 or any(part in name for part in FLOAT_NAMES):
            writer.add_tensor(name, random_floats(name, shape, rng))
        else:
            is_mxfp4 = model.architecture == "gpt-oss" and "_exps" in name
            codec = GGMLQuantizationType.MXFP4 if is_mxfp4 else GGMLQuantizationType.Q4_0
            writer.add_tensor(name, random_blocks(shape, is_mxfp4, rng), raw_dtype=codec)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    args = parser.parse_args()
    for name in args.models:
        write(MODELS[name](), args.folder / f"{name}.gguf")


main()
