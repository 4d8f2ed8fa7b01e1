//! The generator with no GPU.

mod custom;
mod translate;
