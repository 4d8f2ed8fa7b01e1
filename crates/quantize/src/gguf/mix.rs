//! llama.cpp's mixes of types, such as Q4_K_M: which tensor gets which type, as llama-quantize decides it.

use crate::{Error, Result};
use lowbeam_codec::Codec::{self, *};

#[derive(Clone, Copy)]
pub struct Mix {
    pub name: &'static str,
    /// The type of most matrices.
    pub main: Codec,
    /// Its `general.file_type`, which is llama.cpp's `llama_ftype`.
    pub file_type: u32,
}

/// A type's own name stands for the first mix that has it as its main type.
const MIXES: &[Mix] = &[
    mix("Q2_K", Q2K, 10),
    mix("Q2_K_S", Q2K, 21),
    mix("Q3_K_M", Q3K, 12),
    mix("Q3_K_S", Q3K, 11),
    mix("Q3_K_L", Q3K, 13),
    mix("IQ4_XS", Iq4Xs, 30),
    mix("IQ4_NL", Iq4Nl, 25),
    mix("Q4_0", Q4_0, 2),
    mix("Q4_1", Q4_1, 3),
    mix("Q4_K_M", Q4K, 15),
    mix("Q4_K_S", Q4K, 14),
    mix("Q5_0", Q5_0, 8),
    mix("Q5_1", Q5_1, 9),
    mix("Q5_K_M", Q5K, 17),
    mix("Q5_K_S", Q5K, 16),
    mix("Q6_K", Q6K, 18),
    mix("Q8_0", Q8_0, 7),
    mix("F16", F16, 1),
    mix("BF16", Bf16, 32),
    mix("F32", F32, 0),
];

const fn mix(name: &'static str, main: Codec, file_type: u32) -> Mix {
    Mix { name, main, file_type }
}

/// What a mix asks about the model.
pub struct ModelShape {
    pub layers: usize,
    /// The query heads for each KV head.
    pub gqa: usize,
    pub experts: usize,
    pub has_tied_head: bool,
    /// The layers that have a value projection, in order.
    pub value_layers: Vec<usize>,
}

impl Mix {
    pub fn named(name: &str) -> Result<Self> {
        let is_it = |mix: &&Mix| mix.name.eq_ignore_ascii_case(name) || mix.main.name().eq_ignore_ascii_case(name);
        MIXES.iter().find(is_it).copied().ok_or_else(|| {
            let names: Vec<&str> = MIXES.iter().map(|mix| mix.name).collect();
            let name = lowbeam_error::printable(name);
            Error::Option(format!("lowbeam does not write {name} to GGUF; use one of {}", names.join(", ")))
        })
    }

    /// The type of the matrix with this name, if its width allows it.
    pub fn type_of(self, name: &str, model: &ModelShape) -> Codec {
        let layer = layer_of(name).unwrap_or(0);
        let is_head = name == "output.weight" || (model.has_tied_head && name.ends_with("token_embd.weight"));
        // The attention of a Mixtral is so small a share of it that more bits there cost little.
        let is_like_mixtral = model.experts == 8;
        let raised = if self.main.is_float() || self.main == Q8_0 {
            None
        } else if is_head {
            Some(Q6K)
        } else if is_like_mixtral && (is_value_projection(name) || name.ends_with("attn_k.weight")) {
            Some(Q8_0)
        } else if is_value_projection(name) {
            Some(self.type_of_values(layer, model))
        } else if name.contains("ffn_down") {
            self.type_of_down_projection(layer, model.layers)
        } else if name.ends_with("attn_output.weight") {
            match self.name {
                "Q2_K" | "Q3_K_S" | "Q3_K_M" | "Q4_K_S" | "Q4_K_M" | "IQ4_NL" | "IQ4_XS" if is_like_mixtral => {
                    Some(Q5K)
                }
                _ if is_like_mixtral => None,
                "Q2_K" => Some(Q3K),
                "Q3_K_M" => Some(Q4K),
                "Q3_K_L" => Some(Q5K),
                _ => None,
            }
        } else {
            None
        };
        raised.unwrap_or(self.main)
    }

    fn type_of_values(self, layer: usize, model: &ModelShape) -> Codec {
        const LAYERS_OF_70B: usize = 80;
        let index = model.value_layers.partition_point(|&earlier| earlier < layer);
        let codec = match self.name {
            "Q2_K" | "Q2_K_S" if model.gqa >= 4 => Q4K,
            "Q2_K" => Q3K,
            "Q3_K_M" if index < 2 => Q5K,
            "Q3_K_M" => Q4K,
            "Q3_K_L" => Q5K,
            "IQ4_NL" | "IQ4_XS" if model.gqa >= 4 => Q5K,
            "Q4_K_M" | "Q5_K_M" if gets_more_bits(index, model.value_layers.len()) => Q6K,
            "Q4_K_S" if index < 4 => Q5K,
            _ => self.main,
        };
        let is_70b = model.layers == LAYERS_OF_70B && model.gqa > 1;
        if is_70b && matches!(codec, Q3K | Q4K) { Q5K } else { codec }
    }

    fn type_of_down_projection(self, layer: usize, layers: usize) -> Option<Codec> {
        match self.name {
            "Q2_K" => Some(Q3K),
            "Q2_K_S" if layer < layers / 8 => Some(Q4K),
            "Q3_K_M" if layer < layers / 16 => Some(Q5K),
            "Q3_K_M" => Some(Q4K),
            "Q3_K_L" => Some(Q5K),
            "Q4_K_M" | "Q5_K_M" if gets_more_bits(layer, layers) => Some(Q6K),
            "Q4_K_S" if layer < layers / 8 => Some(Q5K),
            _ => None,
        }
    }
}

/// Those that do are the first eighth, the last eighth, and every third between them.
fn gets_more_bits(index: usize, count: usize) -> bool {
    index < count / 8 || index >= 7 * count / 8 || (index - count / 8) % 3 == 2
}

/// Whether a tensor makes attention's values, alone or with more.
pub fn is_value_projection(name: &str) -> bool {
    let endings = ["attn_v.weight", "attn_qkv.weight", "attn_qkv_gate.weight", "attn_kv_b.weight"];
    endings.iter().any(|ending| name.ends_with(ending))
}

pub fn layer_of(name: &str) -> Option<usize> {
    name.strip_prefix("blk.")?.split('.').next()?.parse().ok()
}

/// The type itself if it can hold so many columns, and otherwise the one that llama.cpp falls back to.
pub fn fit_to_width(codec: Codec, cols: usize) -> Codec {
    let fallback = match codec {
        Q2K | Q3K => Q4_0,
        Iq4Xs => Iq4Nl,
        Q4K => Q5_0,
        Q5K => Q5_1,
        _ => Q8_0,
    };
    [codec, fallback].into_iter().find(|codec| cols.is_multiple_of(codec.col_multiple())).unwrap_or(F16)
}
