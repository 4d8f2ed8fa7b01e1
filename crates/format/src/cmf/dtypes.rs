//! The ids by which a CMF directory names a tensor's type.

use lowbeam_codec::{Codec, Trellis};

/// The ids from here on are lowbeam's own. A file that uses one must set the feature bit
/// [`LOWBEAM_ONLY`](super::features::LOWBEAM_ONLY).
pub(super) const FIRST_OWN: u8 = 200;

/// The dtype id of each codec that other readers know.
const CODECS: &[(u8, Codec)] = &[
    (0, Codec::F32),
    (1, Codec::F16),
    (2, Codec::Bf16),
    (3, Codec::Q8Row),
    (4, Codec::Q4Block),
    (8, Codec::Vbit),
    (9, Codec::Q8TwoField),
    (10, Codec::VbitRo),
    (11, Codec::Q4Tiled),
    (12, Codec::Q1),
    (13, Codec::Q1s),
    (14, Codec::Q1t),
    (15, Codec::Q4tp),
    (16, Codec::Q2tp),
    (19, Codec::Blr),
    (20, Codec::Q1g),
    (21, Codec::Mxfp4),
];

/// Every id with its codec. Ours are the trellis codecs, from the fewest bits up.
fn all() -> impl Iterator<Item = (u8, Codec)> {
    CODECS.iter().copied().chain((FIRST_OWN..).zip(Trellis::all().map(Codec::Trellis)))
}

/// The codec that a dtype stands for, if it is one of weights.
pub(super) fn codec(dtype: u8) -> Option<Codec> {
    all().find(|&(id, _)| id == dtype).map(|(_, codec)| codec)
}

/// The dtype of a codec. GGUF's block codecs have none.
pub(super) fn id(codec: Codec) -> Option<u8> {
    all().find(|&(_, listed)| listed == codec).map(|(id, _)| id)
}

/// The bytes of one element, if the dtype is one of the integer types.
pub(super) fn integer_len(dtype: u8) -> Option<usize> {
    match dtype {
        6 => Some(1),
        17 => Some(4),
        18 => Some(8),
        _ => None,
    }
}
