//! GGUF's description of one tensor, and the ids of ggml's types.

use super::metadata::read_name;
use crate::{EntryKind, Fault, MAX_NAME_LEN, damaged, reader::Reader, table_len};
use lowbeam_codec::{Codec, printable};

const MAX_DIMENSIONS: u32 = 4;

/// In the file this is a name, a `u32` number of dimensions, each of them as a `u64` with the innermost first, a `u32`
/// ggml type and a `u64` offset.
pub(super) struct TensorInfo<'a> {
    pub name: &'a str,
    pub kind: EntryKind,
    /// The dimensions with the outermost first.
    pub shape: Vec<usize>,
    /// Where the payload starts, in bytes from the start of the first.
    pub offset: usize,
    /// The bytes of the payload, which follow from the type and the shape.
    pub len: usize,
}

impl<'a> TensorInfo<'a> {
    pub fn read(reader: &mut Reader<'a>) -> Result<Self, Fault> {
        let name = read_name(reader, MAX_NAME_LEN)?;
        let dimension_count = reader.u32()?;
        if dimension_count > MAX_DIMENSIONS {
            damaged!("tensor {} has {dimension_count} dimensions", printable(name));
        }
        let mut shape = (0..dimension_count).map(|_| reader.size()).collect::<Result<Vec<_>, _>>()?;
        shape.reverse();

        let ggml_type = reader.u32()?;
        let kind;
        let len;
        if let Some(element_len) = integer_len(ggml_type) {
            kind = EntryKind::Table;
            len = table_len(&shape, element_len);
        } else {
            let codec = codec(name, ggml_type)?;
            kind = EntryKind::Weights(codec);
            len = codec
                .payload_len(&shape)
                .map_err(|error| Fault::damage(format!("tensor {}: {error}", printable(name))))?
                .expect("GGUF codecs have fixed sizes");
        }
        Ok(TensorInfo { name, kind, shape, offset: reader.size()?, len })
    }
}

/// Older files of Bonsai give Q2_0's id to PQ2_0, whose blocks have 128 weights and not 64. Only the room that the
/// tensors take shows it. If they are such, this corrects them.
///
/// `infos` are in the order of their offsets, and `data_len` is the number of bytes from the first payload on.
pub(super) fn recognise_old_q2_0(infos: &mut [TensorInfo], alignment: usize, data_len: usize) {
    let mut corrections = Vec::new();
    let mut some_lack_room = false;
    for (index, info) in infos.iter().enumerate() {
        if !matches!(info.kind, EntryKind::Weights(Codec::Q2_0)) {
            continue;
        }
        let end = infos.get(index + 1).map_or(data_len, |next| next.offset);
        let room = end.saturating_sub(info.offset);
        match Codec::Pq2_0.payload_len(&info.shape) {
            Ok(Some(len)) if (len..=len.next_multiple_of(alignment)).contains(&room) => corrections.push((index, len)),
            _ => return,
        }
        some_lack_room |= room < info.len;
    }
    if some_lack_room {
        for (index, len) in corrections {
            infos[index].kind = EntryKind::Weights(Codec::Pq2_0);
            infos[index].len = len;
        }
    }
}

/// The bytes of one element, if the type is I8, I16, I32 or I64.
fn integer_len(ggml_type: u32) -> Option<usize> {
    match ggml_type {
        24 => Some(1),
        25 => Some(2),
        26 => Some(4),
        27 => Some(8),
        _ => None,
    }
}

/// The id of a codec's type, if GGUF has one.
pub(super) fn ggml_type(wanted: Codec) -> Option<u32> {
    (0..=u8::MAX.into()).find(|&id| codec("", id).is_ok_and(|found| found == wanted))
}

/// The codec of a type of weights. `name` is the tensor's, for the message.
fn codec(name: &str, ggml_type: u32) -> Result<Codec, Fault> {
    let unsupported = |type_name: &str| {
        Err(Fault(format!(
            "tensor {} has the unsupported type {type_name}; use a Q4_K_M, Q4_0, Q6_K or Q8_0 file",
            printable(name)
        )))
    };
    match ggml_type {
        0 => Ok(Codec::F32),
        1 => Ok(Codec::F16),
        2 => Ok(Codec::Q4_0),
        3 => Ok(Codec::Q4_1),
        6 => Ok(Codec::Q5_0),
        7 => Ok(Codec::Q5_1),
        8 => Ok(Codec::Q8_0),
        10 => Ok(Codec::Q2K),
        11 => Ok(Codec::Q3K),
        12 => Ok(Codec::Q4K),
        13 => Ok(Codec::Q5K),
        14 => Ok(Codec::Q6K),
        16 => Ok(Codec::Iq2Xxs),
        17 => Ok(Codec::Iq2Xs),
        18 => Ok(Codec::Iq3Xxs),
        19 => Ok(Codec::Iq1S),
        20 => Ok(Codec::Iq4Nl),
        21 => Ok(Codec::Iq3S),
        22 => Ok(Codec::Iq2S),
        23 => Ok(Codec::Iq4Xs),
        29 => Ok(Codec::Iq1M),
        30 => Ok(Codec::Bf16),
        34 => Ok(Codec::Tq1_0),
        35 => Ok(Codec::Tq2_0),
        39 => Ok(Codec::GgufMxfp4),
        40 => Ok(Codec::GgufNvfp4),
        41 => Ok(Codec::Q1_0),
        42 => Ok(Codec::Q2_0),
        43 => Ok(Codec::GgufFp8),
        142 => Ok(Codec::Pq2_0),
        143 => Ok(Codec::Ptq1_0),
        9 => unsupported("Q8_1"),
        15 => unsupported("Q8_K"),
        28 => unsupported("F64"),
        _ => unsupported(&format!("number {ggml_type}")),
    }
}
