//! The file that is being written, the report of what went into it, and the progress that the user sees.

use crate::{Error, Hardware, Quality, Result, encode::Encoded, gguf::Mix, quality::TestText, weight_count};
use lowbeam_codec::Codec;
use lowbeam_format::{Checkpoint, CmfWriter, GgufWriter};
use lowbeam_plan::Plan;
use std::{ops::ControlFlow, path::Path};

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
    /// This is `None` if no weight has changed, if the model cannot predict text, or if scoring failed.
    pub quality: Option<Quality>,
    /// What the user should know about the result.
    pub notes: Vec<String>,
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

pub enum Writer {
    Cmf(CmfWriter),
    Gguf(GgufWriter),
}

pub struct Output<'a> {
    writer: Writer,
    written: Vec<Written>,
    watch: Watch<'a>,
    written_weights: u64,
    total_weights: u64,
}

impl<'a> Output<'a> {
    pub fn new(writer: Writer, total_weights: u64, watch: Watch<'a>) -> Self {
        Self { writer, written: Vec::new(), watch, written_weights: 0, total_weights }
    }

    /// The most bytes that the file would have with no further tensor.
    pub fn size_so_far(&self) -> u64 {
        match &self.writer {
            Writer::Cmf(writer) => writer.size(),
            Writer::Gguf(writer) => writer.size(),
        }
    }

    /// Where the file lies until it is finished.
    pub fn temporary_path(&self) -> &Path {
        match &self.writer {
            Writer::Cmf(writer) => writer.temporary_path(),
            Writer::Gguf(writer) => writer.temporary_path(),
        }
    }

    /// Says in a GGUF's metadata which mix it resembles most.
    pub fn set_mix(&mut self, mix: Mix) {
        if let Writer::Gguf(writer) = &mut self.writer {
            writer.set_file_type(mix.file_type);
        }
    }

    /// Writes a tensor, and reports the progress.
    pub fn add(&mut self, encoded: &Encoded) -> Result<()> {
        let tensor = &encoded.tensor;
        let added = match &mut self.writer {
            Writer::Cmf(writer) => writer.add(tensor),
            Writer::Gguf(writer) => writer.add(tensor),
        };
        added.map_err(Error::Output)?;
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
        report_progress(self.watch, stage, done, total)
    }

    /// Gives the file its name, provided that loading it gives the `expected` plan.
    pub fn finish(self, expected: &Plan) -> Result<Report> {
        let Self { writer, written: tensors, .. } = self;
        // A failure here is the model's, and has nothing to do with the place of the file.
        let mut rebuilt = Ok(());
        let check = |written: &Checkpoint| {
            rebuilt = check_rebuild(written, expected);
            rebuilt.as_ref().copied().map_err(|error| lowbeam_error::Error::new(error.to_string()))
        };
        let finished = match writer {
            Writer::Cmf(writer) => writer.finish_checked(check),
            Writer::Gguf(writer) => writer.finish_checked(check),
        };
        rebuilt?;
        Ok(Report { bytes: finished.map_err(Error::Output)?, tensors, quality: None, notes: Vec::new() })
    }
}

impl Report {
    /// Compares the finished file with its original, if any weight has changed. A failure only leaves a note.
    pub(crate) fn score(&mut self, path: &Path, original: &Plan, text: &TestText, hardware: Hardware, watch: Watch) {
        if self.tensors.iter().all(|tensor| tensor.error == 0.0) {
            return;
        }
        let mut compare = || {
            let new = lowbeam_models::build(&Checkpoint::open(path)?)?;
            text.compare(original, &new.plan, hardware, &mut |done, total| {
                report_progress(watch, "scoring", done, total)
            })
        };
        match compare() {
            Ok(quality) => self.quality = Some(quality),
            Err(Error::Cancelled) => self.notes.push("the file is whole, but its scoring was cancelled".into()),
            Err(error) => self.notes.push(format!("the file was written, but could not be scored: {error}")),
        }
    }
}

fn report_progress(watch: Watch, stage: &'static str, done: u64, total: u64) -> Result<()> {
    match watch(stage, done, total) {
        ControlFlow::Continue(()) => Ok(()),
        ControlFlow::Break(()) => Err(Error::Cancelled),
    }
}

/// The plan of the written file must be the one that was converted, apart from the values of its matrices.
fn check_rebuild(written: &Checkpoint, expected: &Plan) -> Result<()> {
    let difference = match lowbeam_models::build(written) {
        Ok(rebuilt) => match expected.first_difference(&rebuilt.plan) {
            None => return Ok(()),
            Some(difference) => difference,
        },
        Err(error) => error.cause().to_owned(),
    };
    Err(Error::model(format!("the written file does not rebuild the same model, so it was not kept: {difference}")))
}
