//! The file that is being written, the account of what went into it, and the user who watches.

use crate::{Error, Result, matrix::Encoded};
use lowbeam_codec::Codec;
use lowbeam_format::{Checkpoint, CmfWriter};
use lowbeam_plan::Plan;
use std::ops::ControlFlow;

/// Is told the stage, the work done in it and all its work, and may stop the conversion.
pub type Watch<'a> = &'a mut dyn FnMut(&'static str, u64, u64) -> ControlFlow<()>;

#[derive(Clone, Debug)]
pub struct Report {
    /// The size of the file.
    pub bytes: u64,
    /// In the file's order.
    pub tensors: Vec<Written>,
}

#[derive(Clone, Debug)]
pub struct Written {
    pub name: String,
    pub codec: Codec,
    pub weights: u64,
    pub bytes: u64,
    /// The RMS of the error over that of the original.
    pub error: f64,
}

pub struct Output<'a> {
    pub writer: CmfWriter,
    written: Vec<Written>,
    watch: Watch<'a>,
    /// The weights written, and all there are.
    done: u64,
    total: u64,
}

impl<'a> Output<'a> {
    pub fn new(writer: CmfWriter, total: u64, watch: Watch<'a>) -> Self {
        Self { writer, written: Vec::new(), watch, done: 0, total }
    }

    pub fn add(&mut self, Encoded { tensor, error }: &Encoded) -> Result<()> {
        self.writer.add(tensor).map_err(Error::Output)?;
        let (weights, bytes) = (tensor.shape().iter().product::<usize>() as u64, tensor.payload_len() as u64);
        self.written.push(Written { name: tensor.name().into(), codec: tensor.codec(), weights, bytes, error: *error });
        self.done += weights;
        self.tell("converting", self.done, self.total)
    }

    /// Fails if the user has cancelled.
    pub fn tell(&mut self, stage: &'static str, done: u64, total: u64) -> Result<()> {
        (self.watch)(stage, done, total).continue_value().ok_or(Error::Cancelled)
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
