//! The file that is being written, the report of what went into it, and the progress that the user sees.

use crate::{Error, Result, encode::Encoded, weight_count};
use lowbeam_codec::Codec;
use lowbeam_format::{Checkpoint, CmfWriter};
use lowbeam_plan::Plan;
use std::ops::ControlFlow;

/// A callback for progress. It gets the name of a stage, the work done in it and all its work, and may cancel the
/// conversion.
pub type Watch<'a> = &'a mut dyn FnMut(&'static str, u64, u64) -> ControlFlow<()>;

/// What a finished conversion wrote.
#[derive(Clone, Debug)]
pub struct Report {
    /// The size of the file.
    pub bytes: u64,
    /// The tensors in the file's order.
    pub tensors: Vec<Written>,
}

/// One tensor of the new file.
#[derive(Clone, Debug)]
pub struct Written {
    pub name: String,
    pub codec: Codec,
    pub weights: u64,
    /// The size of its payload.
    pub bytes: u64,
    /// The RMS of the error over that of the original: of the weights or, with calibration, of the matrix's results.
    pub error: f64,
}

pub struct Output<'a> {
    writer: CmfWriter,
    written: Vec<Written>,
    watch: Watch<'a>,
    written_weights: u64,
    total_weights: u64,
}

impl<'a> Output<'a> {
    pub fn new(writer: CmfWriter, total_weights: u64, watch: Watch<'a>) -> Self {
        Self { writer, written: Vec::new(), watch, written_weights: 0, total_weights }
    }

    /// The most bytes that the file would have with no further tensor.
    pub fn size_so_far(&self) -> u64 {
        self.writer.size()
    }

    /// Writes a tensor, and reports the progress.
    pub fn add(&mut self, encoded: &Encoded) -> Result<()> {
        let tensor = &encoded.tensor;
        self.writer.add(tensor).map_err(Error::Output)?;
        let weights = weight_count(tensor) as u64;
        self.written.push(Written {
            name: tensor.name().into(),
            codec: tensor.codec(),
            weights,
            bytes: tensor.payload_len() as u64,
            error: encoded.relative_error,
        });
        self.written_weights += weights;
        self.report_progress("converting", self.written_weights, self.total_weights)
    }

    /// Fails if the user has cancelled.
    pub fn report_progress(&mut self, stage: &'static str, done: u64, total: u64) -> Result<()> {
        match (self.watch)(stage, done, total) {
            ControlFlow::Continue(()) => Ok(()),
            ControlFlow::Break(()) => Err(Error::Cancelled),
        }
    }

    /// Gives the file its name, provided that loading it gives the `expected` plan.
    pub fn finish(self, expected: &Plan) -> Result<Report> {
        // A file that fails the check shows a fault in the model's description, and not in the place it is written to.
        let mut failed_check = false;
        let finished = self.writer.finish_checked(|written| {
            let checked = check_rebuilds(written, expected);
            failed_check = checked.is_err();
            checked
        });
        match finished {
            Ok(bytes) => Ok(Report { bytes, tensors: self.written }),
            Err(error) if failed_check => Err(Error::Model(error)),
            Err(error) => Err(Error::Output(error)),
        }
    }
}

/// Checks that the written file builds the plan that was converted, apart from the values of its matrices.
fn check_rebuilds(written: &Checkpoint, expected: &Plan) -> lowbeam_error::Result<()> {
    let difference = match lowbeam_models::build(written) {
        Ok(rebuilt) => expected.first_difference(&rebuilt.plan),
        Err(error) => Some(error.cause().to_owned()),
    };
    match difference {
        None => Ok(()),
        Some(difference) => Err(lowbeam_error::Error::new(format!(
            "the written file does not rebuild the same model, so it was not kept: {difference}"
        ))),
    }
}
