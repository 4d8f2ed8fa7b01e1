//! How a file names and stores tensors.
//!
//! The *canonical* form of a tensor is the one that CMF files have. It is that of Llama on Hugging Face.

use lowbeam_plan::HeadOrder;
use std::sync::Arc;

/// A tensor's name in each format. `{layer}` stands for a layer's prefix, and `{expert}` for an expert's index. The
/// name of its bias has `.bias` in place of `.weight`, or else ends in `_bias`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Name {
    hf: Option<&'static str>,
    gguf: Option<&'static str>,
}

impl Name {
    pub const fn new(hf: &'static str, gguf: &'static str) -> Self {
        Self { hf: Some(hf), gguf: Some(gguf) }
    }

    pub const fn hf_only(hf: &'static str) -> Self {
        Self { hf: Some(hf), gguf: None }
    }

    pub const fn gguf_only(gguf: &'static str) -> Self {
        Self { hf: None, gguf: Some(gguf) }
    }
}

/// The layer whose tensors are meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layer {
    Model(usize),
    /// A layer of the MTP head. GGUF numbers these on from the model's.
    Mtp {
        index: usize,
        model_layers: usize,
    },
}

/// One tensor of a model, in no particular format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorKey {
    pub name: Name,
    pub layer: Layer,
    pub expert: Option<usize>,
    pub is_bias: bool,
}

impl TensorKey {
    pub fn new(name: Name, layer: Layer) -> Self {
        Self { name, layer, expert: None, is_bias: false }
    }

    pub fn bias(self) -> Self {
        Self { is_bias: true, ..self }
    }

    pub fn canonical_name(self) -> String {
        Layout::HF.describe(self)
    }
}

/// Which of a [`Name`]'s spellings a file uses.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Naming {
    HuggingFace,
    Gguf,
}

/// How one format stores one family's tensors.
#[derive(Clone, Copy)]
pub struct Layout {
    pub naming: Naming,
    /// What comes before a layer's index.
    pub layer_prefix: &'static str,
    /// The names that this family spells otherwise.
    pub renames: &'static [(Name, &'static str)],
    /// Parts of names in this family's Hugging Face checkpoints and PEFT adapters, each with the canonical part. They
    /// are replaced in this order. Unlike `renames`, they let one tensor have several spellings.
    pub synonyms: &'static [(&'static str, &'static str)],
    /// Whether a norm's weight is stored less 1, as in Gemma.
    pub zero_centered_norms: bool,
    /// Whether the layers' matrices are `[inputs, outputs]`, as in GPT-2's `Conv1D`.
    pub transposed: bool,
    /// Whether packed experts may be `[experts, inputs, outputs]`, which their shape then shows.
    pub transposable_experts: bool,
    /// Whether the rows of Q and K that RoPE rotates together are neighbours, and not half a head apart.
    pub interleaved_rope: bool,
    /// Whether a delta net's decay is stored as `A_log`, the logarithm of its negative.
    pub log_decay: bool,
    /// The order of a delta net's value heads.
    pub head_order: HeadOrder,
}

impl Layout {
    /// Hugging Face's usual layout, which is also the canonical one.
    pub const HF: Self = Self {
        naming: Naming::HuggingFace,
        layer_prefix: "model.layers",
        renames: &[],
        synonyms: &[],
        zero_centered_norms: false,
        transposed: false,
        transposable_experts: false,
        interleaved_rope: false,
        log_decay: true,
        head_order: HeadOrder::Grouped,
    };

    /// llama.cpp's converter adds the 1 to norm weights, exponentiates the decay, and reorders a delta net's heads.
    pub const GGUF: Self =
        Self { naming: Naming::Gguf, layer_prefix: "blk", log_decay: false, head_order: HeadOrder::Tiled, ..Self::HF };

    /// The tensor's name in such a file, unless such files never hold it.
    pub fn name(&self, key: TensorKey) -> Option<String> {
        let renamed = self.renames.iter().find(|(name, _)| *name == key.name).map(|&(_, pattern)| pattern);
        let pattern = renamed.or(match self.naming {
            Naming::HuggingFace => key.name.hf,
            Naming::Gguf => key.name.gguf,
        })?;
        let prefix = match (key.layer, self.naming) {
            (Layer::Model(index), _) => format!("{}.{index}", self.layer_prefix),
            (Layer::Mtp { index, .. }, Naming::HuggingFace) => format!("model.mtp.layers.{index}"),
            (Layer::Mtp { index, model_layers }, Naming::Gguf) => {
                format!("{}.{}", self.layer_prefix, model_layers + index)
            }
        };
        let mut name = pattern.replace("{layer}", &prefix);
        if let Some(expert) = key.expert {
            name = name.replace("{expert}", &expert.to_string());
        }
        if !key.is_bias {
            return Some(name);
        }
        Some(name.strip_suffix(".weight").map_or_else(|| format!("{name}_bias"), |stem| format!("{stem}.bias")))
    }

    /// The same name, or else something to call the tensor in a message.
    pub fn describe(&self, key: TensorKey) -> String {
        self.name(key).unwrap_or_else(|| format!("{:?} of {:?}", key.name, key.layer))
    }
}

/// What a tensor's channels are, as far as some layout permutes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channels {
    /// No layout permutes them.
    Plain,
    /// The rows are heads that RoPE rotates.
    RotaryRows { head_dim: usize },
    /// The last rows are a delta net's value heads.
    ValueHeadRows(ValueHeads),
    /// The columns are a delta net's value heads.
    ValueHeadColumns(ValueHeads),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ValueHeads {
    pub key_heads: usize,
    pub value_heads: usize,
    /// The channels that each value head has in this tensor.
    pub channels_per_head: usize,
}

impl Channels {
    pub fn are_columns(self) -> bool {
        matches!(self, Self::ValueHeadColumns(_))
    }

    /// For each of `len` channels in canonical order, where a layout stores it. There is no list if it is the same
    /// place.
    pub fn stored_order(self, layout: &Layout, len: usize) -> Option<Arc<[usize]>> {
        match self {
            Self::RotaryRows { head_dim } if layout.interleaved_rope => {
                let half = head_dim.div_ceil(2);
                let stored = |channel: usize| {
                    let head_start = channel / head_dim * head_dim;
                    let within = channel % head_dim;
                    head_start + within % half * 2 + within / half
                };
                Some((0..len).map(stored).collect())
            }
            Self::ValueHeadRows(heads) | Self::ValueHeadColumns(heads) if layout.head_order == HeadOrder::Tiled => {
                let ValueHeads { key_heads, value_heads, channels_per_head } = heads;
                let first_value = len - value_heads * channels_per_head;
                let group = value_heads / key_heads;
                let stored = |channel: usize| {
                    let head = channel / channels_per_head;
                    let tiled_head = head % group * key_heads + head / group;
                    first_value + tiled_head * channels_per_head + channel % channels_per_head
                };
                Some((0..first_value).chain((0..len - first_value).map(stored)).collect())
            }
            _ => None,
        }
    }
}
