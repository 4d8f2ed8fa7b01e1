//! Lowering: turns a model's stages into the kernel launches of one [`GraphKey`](crate::GraphKey).
//!
//! `stages.rs` walks the stages, and hands each to one of these:
//!
//! | File | Lowers |
//! | --- | --- |
//! | `matmul/` | fused projections: Q, K and V, SwiGLU, the experts, the LM head; and their LoRA adapters |
//! | `attention.rs` | attention, with the write to the KV cache; RoPE |
//! | `indexer.rs` | the selection of the keys that sparse attention sees |
//! | `streams.rs` | the ops on several residual streams |
//! | `recurrent.rs` | the gated delta net's convolution and delta rule |
//! | `moe.rs` | a MoE layer's router, the sorting of its rows, and the sum of its experts |
//! | `rows.rs` | embeddings, elementwise ops, gathers and sampling |
//! | `views.rs` | nothing: it finds the regrouped heads that need no copy |
//!
//! All of them add launches through the `Lowering` of `context.rs`. `launch.rs` has the types of the result.

mod attention;
mod context;
mod indexer;
mod launch;
mod matmul;
mod moe;
mod recurrent;
mod rows;
mod stages;
mod streams;
mod transform;
mod views;

pub use launch::{Launch, Lowered, Scratch, StepAddresses};
pub use stages::{lower, sources};
