//! Turns a checkpoint into a plan. Internal to lowbeam.
//!
//! Each model family is one file in `families`. It reads its config, names its tensors, and has a `forward` that
//! composes the shared `blocks`. The blocks add ops to a `builder`, and take their `weights` from the checkpoint. What
//! they take is recorded, and `export` and `lora` work from that record, so they know no family.

mod blocks;
mod builder;
mod config;
mod encoder;
mod export;
mod export_gguf;
mod families;
mod family;
mod formats;
pub mod limits;
mod load;
mod lora;
mod model;
mod random;
mod replace;
mod rope;
pub mod vision;
mod weights;

pub use blocks::token_types::TOKEN_TYPES_INPUT;
pub use encoder::{Dense, Encoder, HeadActivation, PairFormat, Pooling};
pub use export::{Export, Role, export};
pub use export_gguf::{GgufExport, GgufTensor, export_gguf};
pub use load::{build, build_for, build_with_head, build_with_head_for, check_headers, replace_absent_values};
pub use lora::{Lora, bake, exact_enough};
pub use lowbeam_error::{Error, Result};
pub use model::Model;
pub use random::{SHAPES, TINY_FAMILIES, random, random_tiny};
pub use replace::{check_replacement, replace};
