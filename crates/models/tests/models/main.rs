//! Plans, run on the reference back end, against what transformers computes.

mod cmf;
mod common;
mod configs;
mod draft_head;
mod export;
mod fixtures;
mod gemma_and_gpt_oss;
mod hadamard;
mod headers;
mod latent_attention;
mod mlx;
mod ollama;
mod options;
mod plans;
mod quantized;
mod random;
mod refusals;
