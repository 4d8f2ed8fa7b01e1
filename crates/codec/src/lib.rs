//! Weight encodings: their layouts, size checks, scalar decoding and encoding. Internal to lowbeam.
//!
//! A [`Tensor`] is a validated payload, a [`Matrix`] a lazy view of one, and an [`OpenMatrix`] that view ready to be
//! read. Each quantised codec is written once, under `layout/`, as the unpacking of one row into a [`Row`]. Back ends
//! repack from that form, and the scalar decode is derived from it.
//!
//! The terms are ggml's where it has one:
//!
//! | Term | Meaning |
//! | --- | --- |
//! | codec | a quantisation type or a float type, such as `Q4_K` or `bf16` |
//! | payload | the bytes of one tensor |
//! | code | the few bits that are stored for one weight |
//! | level | the integer that a code stands for, by an offset or through a *codebook* |
//! | block | consecutive weights of a row that share a *scale*, and perhaps a *min* |
//! | super-block | 256 weights with one f16 scale, which a small integer *sub-scale* multiplies for each block |
//! | grid | a vector codebook, whose *entries* each hold the codes of several weights |
//! | trellis | a code whose *symbols* each stand for two weights, and for other ones after other symbols |
//! | ladder | 32 scales in geometric steps, of which each block of a row takes one *rung* |
//! | strip | a part of a payload that has the same number of bytes for every row |
//! | plane | a matrix of codes with their scales |

mod codec;
mod decode;
mod encode;
mod float;
mod fp8;
mod grid;
mod int_codec;
mod layout;
mod open_matrix;
mod payload;
mod plane;
mod random;
mod repack;
mod row;
mod row_map;
mod scheme;
mod strips;
mod tensor;
mod trainable;
mod transform;

pub use codec::Codec;
pub use encode::{Band, Encoder, Metric, Rounding};
pub use fp8::{E4M3_STEP, e4m3_is_nan, e4m3_to_f32};
pub use grid::{Grid, Signs};
pub use int_codec::{IntCodec, Zero};
pub use layout::{
    blr::BlrPath,
    trellis::{Trellis, TrellisRow},
};
pub use open_matrix::OpenMatrix;
pub use payload::Storage;
pub use plane::{Form, Plane, Term};
pub use repack::{
    BlockValues, CodeLayout, Element, GlobalScale, GroupIndices, Number, QuantizedParts, ZeroLayout, ZeroPoints, Zeros,
};
pub use row::Row;
pub use scheme::{Levels, Scales, Scheme};
pub use tensor::{Matrix, Tensor};
pub use trainable::{Alphabet, PlaneValues, TrainablePlane};
pub use transform::{InputTransform, MAX_HADAMARD_BLOCK_LEN};

pub use lowbeam_error::{Error, Result, printable};

use lowbeam_error::ensure;

/// The weights of a block in most codecs.
const BLOCK_LEN: usize = 32;
/// The weights of a super-block, which ggml calls `QK_K`.
const SUPER_BLOCK_LEN: usize = 256;

/// Puts a tensor's name before an error's cause.
fn in_tensor(error: Error, name: &str) -> Error {
    error.map_cause(|cause| format!("tensor {}: {cause}", printable(name)))
}
