//! The `arch` object in a CMF header, which has one of two forms.
//!
//! CMF's own keys describe a few families, all in the same way. `decoder` reads those keys and `arch` writes them. Any
//! other model keeps its source's config in `arch`, which only lowbeam can read, and its family reads that.
//! `qwen4` reads the keys that cortiq adds for that family, which lowbeam does not write.

pub mod arch;
pub mod decoder;
pub mod qwen4;

/// The families that CMF's own keys describe. Other readers take the meaning of an `arch_name` from its name, so no
/// other family may be written with those keys, or be read by them.
pub const DESCRIBED_FAMILIES: &[&str] =
    &["llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "gemma3"];

/// The keys within `arch.source_config`, of which it has one: a `config.json`, or the metadata of a GGUF file.
pub const HF_CONFIG: &str = "hf";
pub const GGUF_METADATA: &str = "gguf";

/// The values of `norm_style`: norm weights are stored as they are, or less 1.
pub const PLAIN_NORMS: &str = "qwen";
pub const ZERO_CENTERED_NORMS: &str = "gemma";

/// The entries of `layer_types`.
const FULL_ATTENTION: &str = "FullAttention";
const SLIDING_ATTENTION: &str = "SlidingAttention";
const LINEAR_ATTENTION: &str = "LinearAttention";
