//! CMF version 2, the format that lowbeam converts to. This file has what the reader and the writer share.
//!
//! All numbers are little-endian. A file starts with a 128-byte envelope, which locates the other sections:
//!
//! | Offset | Field |
//! | --- | --- |
//! | 0 | the magic `CMF\x01` |
//! | 4, 8, 12 | `u32` version, flags and [feature bits](features) |
//! | 16 | `u64` offset and length of the JSON header |
//! | 32 | the same for the tensor directory |
//! | 48 | the same for the tensor data, which starts on a page |
//! | 64 | the same for the task masks, which lowbeam refuses |
//! | 80 | the same for the tokenizer, a `tokenizer.json` |
//! | 96 | the same for the sparse index, which lowbeam ignores |
//! | 112, 120 | the [`hash64`](crate::hash64) of the header and of the directory, or 0 |
//!
//! Sections may lie in any order and may overlap, as they do in a file that has been appended to.
//!
//! The directory has the `u64` number of tensors, the `u64` offset of its pool of names, a 56-byte record for each
//! tensor, and then that pool. A record is:
//!
//! | Offset | Field |
//! | --- | --- |
//! | 0, 4 | `u32` offset of the name in the pool, and its `u16` length |
//! | 6, 7 | `u8` [dtype](dtypes) and number of dimensions |
//! | 8 | six `u32` dimensions, outermost first |
//! | 32, 40, 48 | `u64` offset of the payload in the tensor data, its length and its hash |

mod dtypes;
mod features;
mod lineage;
mod read;
mod skills;
mod text;
mod write;

pub use lineage::Lineage;
pub(crate) use read::{Payloads, header_ranges, open};
pub use write::{CmfHeader, CmfWriter};

use serde_json::Value;

/// The key in the header's `arch` that holds the source model's configuration, where CMF's own keys cannot describe the
/// model. A file with this key is marked as one that only lowbeam can read.
pub const SOURCE_CONFIG_KEY: &str = "source_config";

const MAGIC: &[u8; 4] = b"CMF\x01";
const VERSION: u32 = 2;
const MAX_DIMENSIONS: usize = 6;
/// The tensor data starts on a multiple of this.
const PAGE_LEN: usize = 4096;
/// Every payload starts on a multiple of this.
const PAYLOAD_ALIGNMENT: usize = 64;

/// Whether a header is that of a skill in a file of its own. Only such a skill names a base.
pub(crate) fn is_standalone_skill(header: &Value) -> bool {
    header["skills"].as_array().is_some_and(|skills| skills.iter().any(|skill| !skill["base_dir_hash"].is_null()))
}

/// A hash as the header spells it.
fn hex(hash: u64) -> String {
    format!("{hash:016x}")
}
