//! The list of cases, with a file for each kind of op, and one for variants of other cases.
//!
//! A name begins with its kind, by which `lowbeam check` groups its report. The tests of the back ends choose cases by
//! parts of their names, so names do not change.

mod attention;
mod basis;
mod elementwise;
mod feed_forward;
mod host_values;
mod images;
mod matmul;
mod models;
mod recurrent;
mod streams;
mod variants;

pub use matmul::{integer_codec_cases, linear_case};

use super::Case;

/// The errors that cases allow, relative to the size of a row.
mod tolerance {
    /// The same numbers are summed in another order.
    pub const EXACT: f32 = 1e-4;
    /// Something on the way is held in 16 bits.
    pub const HALF: f32 = 2e-3;
    /// Both sides round keys and values to 8 bits, and a number near a tie may go either way.
    pub const TIES: f32 = 4e-3;
    /// A whole model has float weights.
    pub const FLOAT_MODEL: f32 = 0.01;
    /// Something on the way is rounded to 8 bits.
    pub const BYTE: f32 = 3e-2;
    /// Every matmul of a whole model rounds its input to 8 bits.
    pub const QUANTISED_MODEL: f32 = 0.15;
}

/// Every case, always in the same order.
pub fn cases() -> Vec<Case> {
    let groups = [
        matmul::cases(),
        feed_forward::fused_cases(),
        feed_forward::moe_cases(),
        elementwise::cases(),
        attention::layer_cases(),
        recurrent::cases(),
        models::cases(),
        variants::int8_kv_cache_cases(),
        variants::long_cases(),
        variants::skill_cases(),
        variants::unfused_cases(),
        attention::rope_cases(),
        attention::unequal_rope_cases(),
        attention::temperature_cases(),
        attention::shared_cache_cases(),
        attention::latent_cases(),
        attention::head_matmul_cases(),
        host_values::cases(),
        basis::cases(),
        attention::sparse_cases(),
        streams::cases(),
        attention::bidirectional_cases(),
        images::cases(),
    ];
    groups.into_iter().flatten().collect()
}
