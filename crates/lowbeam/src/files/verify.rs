//! Checking a model's files for damage.

use super::model_files::ModelFiles;
use crate::error::{Error, ErrorKind, OrKind, Result};
use lowbeam_codec::Tensor;
use lowbeam_format::{Checkpoint, Format};
use rayon::prelude::*;
use serde::Serialize;
use std::{collections::BTreeSet, path::PathBuf};

/// The rows of a matrix that are decoded before their memory is released.
const ROWS_AT_ONCE: usize = 4096;

/// What [`ModelFiles::verify`] could check.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Verification {
    /// The tensors found to be finite: all of them.
    pub tensors: usize,
    /// Whether the tensors matched hashes of their own, which only CMF has.
    pub tensor_hashes: bool,
    /// The files that matched the hashes under which the Hugging Face cache keeps them.
    pub hashed_files: usize,
    /// The files of weights that no hash covers, in which damage can go unseen.
    pub unhashed_files: usize,
}

impl ModelFiles {
    /// Checks every hash that the files have, that every weight is finite, and that the tensors make up the model.
    /// `progress` gets the bytes of weights done and their total.
    pub fn verify(&self, mut progress: impl FnMut(u64, u64)) -> Result<Verification> {
        let Checkpoint { format, files, tensors, .. } = &self.checkpoint;
        let total_bytes = tensors.values().map(|tensor| tensor.payload_len() as u64).sum();
        let mut done_bytes = 0;
        for tensor in tensors.values() {
            progress(done_bytes, total_bytes);
            check_tensor(tensor)?;
            done_bytes += tensor.payload_len() as u64;
        }
        let hashed = self.check_hub_hashes()?;
        // Describing the model builds its plan, which fails if a tensor is missing or has the wrong shape.
        self.info()?;

        let tensor_hashes = *format == Format::Cmf;
        let unhashed_files = files.iter().filter(|&file| !tensor_hashes && !hashed.contains(file)).count();
        Ok(Verification { tensors: tensors.len(), tensor_hashes, hashed_files: hashed.len(), unhashed_files })
    }

    /// Checks the files that are in the Hugging Face cache against the hub's hashes, and returns those that have one.
    fn check_hub_hashes(&self) -> Result<BTreeSet<PathBuf>> {
        let mut files: BTreeSet<PathBuf> = self.checkpoint.files.iter().cloned().collect();
        // A folder's configuration and tokenizer have hashes too.
        if let Ok(entries) = self.path.read_dir() {
            files.extend(entries.flatten().map(|entry| entry.path()).filter(|path| path.is_file()));
        }
        let mut hashed = BTreeSet::new();
        for file in files {
            if lowbeam_hub::verify_cached(&file).or_kind(ErrorKind::Model)?.is_some() {
                hashed.insert(file);
            }
        }
        Ok(hashed)
    }
}

fn check_tensor(tensor: &Tensor) -> Result<()> {
    if is_finite(tensor).or_kind(ErrorKind::Model)? {
        return Ok(());
    }
    let message = format!("the tensor {} holds NaN or infinity; download or convert the model again", tensor.name());
    Err(Error::new(ErrorKind::Model, message))
}

/// Whether every weight is finite. Reading a tensor also checks its hash, if it has one; a mismatch is the error.
fn is_finite(tensor: &Tensor) -> lowbeam_codec::Result<bool> {
    let is_matrix = tensor.shape().len() >= 2 && !tensor.shape().contains(&0);
    if !is_matrix {
        return Ok(all_finite(&tensor.to_f32()?));
    }
    let matrix = tensor.matrix()?.open()?;
    let new_buffer = || vec![0.0; matrix.cols()];
    let is_row_finite = |values: &mut Vec<f32>, row| {
        matrix.decode_row(row, values);
        all_finite(values)
    };
    for start in (0..matrix.rows()).step_by(ROWS_AT_ONCE) {
        let rows = start..matrix.rows().min(start + ROWS_AT_ONCE);
        let are_finite = rows.clone().into_par_iter().map_init(new_buffer, is_row_finite).all(|finite| finite);
        matrix.release_rows(rows);
        if !are_finite {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Unlike `Iterator::all`, the fold has no early exit, so the compiler can vectorise it.
fn all_finite(values: &[f32]) -> bool {
    values.iter().fold(true, |all, value| all & value.is_finite())
}
