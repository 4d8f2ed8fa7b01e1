//! Weight encodings: layout, size check, scalar decode and encode. Internal to lowbeam.
//!
//! A [`Tensor`] is a validated payload, a [`Matrix`] a lazy view of one, and an [`OpenMatrix`] that view ready to be
//! read. Each quantised codec is written once, under `layout/`, as the unpacking of one row into a [`Row`]. Back ends
//! repack from that form, and the scalar decode is derived from it.

mod codec;
mod encode;
mod float;
mod layout;
mod matrix;
mod payload;
mod plane;
mod random;
mod rows;
mod tensor;

pub use codec::Codec;
pub use encode::{Band, Encoder, Metric, Rounding};
pub use layout::blr::BlrPath;
pub use matrix::{Matrix, OpenMatrix};
pub use payload::Storage;
pub use plane::{Form, Levels, Plane, Row, Scales, Scheme, Term};
pub use tensor::Tensor;

pub use lowbeam_error::{Error, Result, printable};

use lowbeam_error::ensure;

/// Puts a tensor's name before an error's cause.
fn in_tensor(error: Error, name: &str) -> Error {
    error.map_cause(|cause| format!("tensor {}: {cause}", printable(name)))
}
