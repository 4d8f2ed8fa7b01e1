//! The feature bits in a CMF envelope. A reader must refuse a file that sets a bit which it does not implement.

use crate::Fault;
use serde_json::Value;

/// The file has a binary tensor directory, as every file of version 2 does.
pub(super) const TENSOR_DIRECTORY: u32 = 1 << 0;
/// The file has task masks, which lowbeam does not implement.
pub(super) const TASK_MASKS: u32 = 1 << 1;
/// Some tensor is in q8_2f or vbit.
pub(super) const TWO_FIELD_CODECS: u32 = 1 << 2;
/// The file is a standalone skill, and not a model.
pub(super) const SKILL_FILE: u32 = 1 << 6;
/// Some matrices are stored in a Hadamard basis, which the header describes.
pub(super) const HADAMARD_BASIS: u32 = 1 << 7;
/// That description also gives some q2tp matrices other levels.
pub(super) const AFFINE_Q2TP: u32 = 1 << 8;
/// Only lowbeam can read the file. Other readers do not know this bit, and so refuse the file.
pub(super) const LOWBEAM_ONLY: u32 = 1 << 31;

const SUPPORTED: u32 = TENSOR_DIRECTORY | TWO_FIELD_CODECS | SKILL_FILE | HADAMARD_BASIS | AFFINE_Q2TP | LOWBEAM_ONLY;

/// The bits for what a header says of the weights' basis. A file has exactly these among the two.
pub(super) fn of_basis(header: &Value) -> u32 {
    let basis = &header["arch"]["prism_hadamard"];
    let bit_if_present = |value: &Value, bit: u32| if value.is_null() { 0 } else { bit };
    bit_if_present(basis, HADAMARD_BASIS) | bit_if_present(&basis["affine"], AFFINE_Q2TP)
}

/// Fails if any of these features is one that lowbeam lacks, and names the first.
pub(super) fn check_supported(features: u32) -> Result<(), Fault> {
    let unsupported = features & !SUPPORTED;
    if unsupported == 0 {
        return Ok(());
    }
    let bit = unsupported.trailing_zeros();
    let feature = match bit {
        1 | 3 | 5 => "task masks",
        4 => "hot packs",
        9 => "second-generation skills",
        10 => "automatic skill routing",
        11 => "a decision classifier",
        12 => "constant-memory attention",
        13 => "a genome",
        15 => "block diffusion",
        _ => "an unknown feature",
    };
    Err(Fault(format!(
        "this file needs {feature} (CMF feature bit {bit}), which lowbeam lacks; use a plain conversion"
    )))
}
