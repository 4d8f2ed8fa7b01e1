//! The syntax of each family. To add one, write its file and list it here.

mod deepseek;
mod fallback;
mod gemma;
mod glm;
mod harmony;
mod lfm;
mod llama;
mod minimax;
mod mistral;
mod muse;
mod nemotron;
mod phi;
mod qwen;

use super::Syntax;
pub(crate) use fallback::FALLBACK;

/// The syntaxes that a template may have. If it fits several, the first counts.
pub(crate) static SYNTAXES: [&Syntax; 15] = [
    &qwen::HERMES,
    &qwen::XML,
    &llama::LLAMA,
    &mistral::LIST,
    &mistral::ARGS,
    &gemma::GEMMA,
    &harmony::HARMONY,
    &muse::MUSE,
    &glm::GLM,
    &minimax::MINIMAX,
    &lfm::PYTHONIC,
    &deepseek::V3,
    &deepseek::V3_1,
    &phi::PHI,
    &nemotron::NEMOTRON,
];
