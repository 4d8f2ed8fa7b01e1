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

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    fn in_tensor(self, name: &str) -> Self {
        Error(format!("tensor {}: {}", printable(name), self.0))
    }
}

macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error(format!($($message)+)));
        }
    };
}
use ensure;

/// Text from a file, made fit for a one-line message: cut short, with control characters escaped.
pub fn printable(text: &str) -> String {
    const MAX_CHARS: usize = 200;
    let mut shown = String::new();
    for (count, c) in text.chars().enumerate() {
        match c {
            _ if count == MAX_CHARS => return shown + "…",
            '\\' | '"' | '\'' => shown.push(c),
            _ => shown.extend(c.escape_debug()),
        }
    }
    shown
}
