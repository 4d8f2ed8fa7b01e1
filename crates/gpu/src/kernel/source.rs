//! The generated text of one kernel.

use lowbeam_kernels::{Digest, Emitted, Platform};
use std::ffi::CStr;

#[derive(Clone, Debug)]
pub struct Source {
    /// The name of the template that it was generated from.
    pub name: &'static str,
    pub text: String,
}

impl Source {
    /// The name of every kernel's entry point.
    pub const ENTRY: &CStr = c"main_kernel";

    /// Specs that differ only in what their kernel takes as arguments have the same source, and so the same digest.
    pub fn digest(&self) -> Digest {
        Digest::of(&[self.text.as_bytes()])
    }

    /// Translates the kernel to a platform's language. For a CUDA platform it must have been generated as CUDA, and
    /// for any other as WGSL.
    pub fn emit(&self, name: &str, meaning: Digest, platform: &Platform) -> lowbeam_kernels::Result<Emitted> {
        Emitted::from_source(name, meaning, &self.text, platform)
    }
}
