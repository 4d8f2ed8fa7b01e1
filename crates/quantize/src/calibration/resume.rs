//! Saves how far the encoding in running order has come, and takes it up again.
//!
//! Each block's matrices are saved as they are finished. The activations are much larger, and are saved only as often
//! as that costs little. The blocks since then are done again, to the same bytes.

use super::runner::BlockRunner;
use crate::{
    Error, Result,
    encode::Encoded,
    input_stats::Paired,
    output::Output,
    pending::Pending,
    ridge::Strength,
    saved_work::{Item, SavedWork},
};
use lowbeam_codec::Tensor;
use lowbeam_plan::Value;
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, sync::Arc, time::Instant};

/// Activations are saved at no more than this mean rate, unless they have fewer bytes than one second allows.
const SAVED_BYTES_PER_SECOND: f64 = 10e6;

/// The ridge that each kind of linear input took last, by the name of its first matrix without the digits.
pub type Strengths = BTreeMap<String, Strength>;

/// All that later blocks need of those before them.
#[derive(Serialize, Deserialize)]
pub struct Position {
    /// The blocks that are encoded, beside the embedding.
    pub blocks_done: usize,
    pub hidden: Paired,
    pub strengths: Strengths,
}

/// The runner's shared keys and values, each with the index of its value.
type SharedKv = Vec<(usize, Vec<f32>)>;

#[derive(Serialize, Deserialize)]
struct SavedMatrix {
    name: String,
    codec: String,
    shape: Vec<usize>,
    payload: Vec<u8>,
    relative_error: f64,
}

impl Position {
    /// Loads the last position that was saved, if all the blocks before it are sound too.
    pub fn load(runner: &BlockRunner, work: &mut SavedWork, output: &mut Output) -> Result<Option<Self>> {
        let Some((position, shared_kv)) = work.load::<(Self, SharedKv)>(Item::Position) else { return Ok(None) };
        for block in 0..=position.blocks_done {
            if load_block(work, block).is_none() {
                work.was_damaged = true;
                return Ok(None);
            }
            output.report_progress("resuming", block as u64 + 1, position.blocks_done as u64 + 1)?;
        }
        runner.shared_kv.replace(shared_kv.into_iter().map(|(index, rows)| (Value(index), rows)).collect());
        Ok(Some(position))
    }

    /// Writes the saved matrices up to a position that was [loaded](Self::load), and takes them off the list.
    pub(super) fn replay(&self, work: &mut SavedWork, pending: &mut Pending, output: &mut Output) -> Result<()> {
        for block in 0..=self.blocks_done {
            let Some(matrices) = load_block(work, block) else {
                let message = format!("{} has changed while it was read; try again", work.folder().display());
                return Err(Error::Output(lowbeam_error::Error::new(message)));
            };
            for matrix in matrices {
                pending.matrices.remove(matrix.tensor.name());
                output.add(&matrix)?;
            }
        }
        Ok(())
    }
}

fn load_block(work: &mut SavedWork, block: usize) -> Option<Vec<Encoded>> {
    let restore = |SavedMatrix { name, codec, shape, payload, relative_error }| {
        let tensor = Tensor::new(name, codec.parse().ok()?, shape, Arc::new(payload)).ok()?;
        Some(Encoded { tensor, relative_error })
    };
    work.load::<Vec<SavedMatrix>>(Item::Block(block))?.into_iter().map(restore).collect()
}

pub(super) struct Saver<'a> {
    work: &'a mut SavedWork,
    /// When the last position was saved or loaded. The first is always saved, since the prepass is behind it.
    last_position: Option<Instant>,
}

impl<'a> Saver<'a> {
    pub fn new(work: &'a mut SavedWork, is_resumed: bool) -> Self {
        Self { work, last_position: is_resumed.then(Instant::now) }
    }

    /// Saves the matrices of the block that has led to a position, in the order of their writing.
    pub fn save(&mut self, matrices: &[Encoded], position: &Position, runner: &BlockRunner) -> Result<()> {
        let mut saved = Vec::new();
        for Encoded { tensor, relative_error } in matrices {
            saved.push(SavedMatrix {
                name: tensor.name().into(),
                codec: tensor.codec().name().into(),
                shape: tensor.shape().into(),
                payload: tensor.to_bytes()?,
                relative_error: *relative_error,
            });
        }
        self.work.save(Item::Block(position.blocks_done), &saved)?;

        let seconds_to_wait = 2.0 * size_of_val(&position.hidden.original[..]) as f64 / SAVED_BYTES_PER_SECOND - 1.0;
        if self.last_position.is_none_or(|last| last.elapsed().as_secs_f64() >= seconds_to_wait) {
            let shared_kv = runner.shared_kv.borrow();
            let shared_kv: Vec<(usize, &Vec<f32>)> = shared_kv.iter().map(|(value, rows)| (value.0, rows)).collect();
            self.work.save(Item::Position, &(position, shared_kv))?;
            self.last_position = Some(Instant::now());
        }
        Ok(())
    }
}
