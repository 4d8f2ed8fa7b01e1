//! The structs that the host shares with the kernels. Each is declared once, here, and that declaration gives both its
//! bytes and its CUDA and WGSL text, so the two sides cannot disagree.
//!
//! - `kernels.rs` has each kernel's arguments, which the kernel knows as `Args`.
//! - `nested.rs` has the structs that several kernels' arguments contain.
//! - `records.rs` has the records of the batch metadata, which the host writes before each step.
//! - `declare.rs` has the macros and the rules of layout, and `text.rs` writes the declarations for the kernels.

mod declare;
mod kernels;
mod nested;
mod records;
mod text;

pub use declare::{ARGS_BYTES, Address, Declaration, DeviceStruct, Language, Member};
pub use kernels::*;
pub use nested::*;
pub use records::*;
pub use text::{declaration_of, declarations};
