//! Lowers fused projections. Each of their [passes](crate::load::Pass) takes one of three ways:
//!
//! | Way | For | Launches |
//! | --- | --- | --- |
//! | a GEMV of mixed layouts | CUDA, with one token or a few | one, with the norm and the epilogue |
//! | a GEMV for each layout | WGSL, with few tokens, unless it is deterministic | one for each layout and bank |
//! | a GEMM | all else | `sort` in a MoE layer; `prepare`; then one for each layout and bank |
//!
//! `choose.rs` chooses the way, and `gemv.rs` and `gemm.rs` make its launches, from what `pass.rs` works out for all
//! three. `lora.rs` adds the launches of LoRA adapters.

mod choose;
mod gemm;
mod gemv;
mod lora;
mod pass;

pub use choose::projections;
pub use gemv::fuse_conv_into_gemv;
