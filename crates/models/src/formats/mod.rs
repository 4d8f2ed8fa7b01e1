//! What each format spells alike for all families: the common keys, the tensor names, what may be skipped.

pub mod arch;
pub mod cmf;
pub mod gguf;
pub mod hf;

pub const VISION: &str = "the vision tower";
pub const MTP: &str = "the multi-token prediction head";
