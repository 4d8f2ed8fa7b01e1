//! The public interface, on the fixtures.

mod budget;
mod chat;
mod concurrency;
mod drafts;
mod encoders;
mod generation;
mod guided;
mod images;
mod kernels;
mod progress;
mod skills;
#[path = "../../../../tests/skip.rs"]
mod skip;

use lowbeam::{GenerateOptions, Generation, Model, ModelBuilder};
use std::path::{Path, PathBuf};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

/// Loads the fixture of a family deterministically, so that answers can be compared exactly.
fn load(builder: ModelBuilder, family: &str) -> Model {
    builder.deterministic(true).load(fixture("hf").join(family)).unwrap()
}

/// Options that sample exactly so many tokens. Sampling shows a changed logit that greedy decoding would hide.
fn warm(tokens: usize) -> GenerateOptions {
    GenerateOptions::new().temperature(1.0).seed(7).max_tokens(tokens).ignore_eos(true)
}

/// Waits for the end of an answer, and returns its tokens.
fn all_tokens(mut answer: Generation) -> Vec<u32> {
    answer.text().unwrap();
    answer.tokens().to_vec()
}
