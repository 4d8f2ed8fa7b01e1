//! Lowering and kernel generation, with no GPU.

mod translate;
