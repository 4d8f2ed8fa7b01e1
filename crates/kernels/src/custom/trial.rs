//! A kernel's inputs with its oracle's answers, and the devices that run them.

use std::{fmt, time::Duration};

use bytemuck::NoUninit;
use lowbeam_error::ensure;

use crate::{Digest, Emitted, Error, ErrorKind, Params, Platform, Result};

/// The size of an `f32` or a `u32`, of which every buffer holds a whole number.
const WORD_BYTES: usize = 4;

/// A device that runs kernels. `lowbeam::kernels::Gpu` is one.
pub trait Runner {
    /// The language that it takes, with its features and limits.
    fn platform(&self) -> Platform;
    /// The device and its driver. A winner that was tuned under one identity is not used under another.
    fn identity(&self) -> String;
    /// Launches the job once, and returns the contents of its [output](Access::Output) buffers, in order.
    fn run(&self, job: &Job) -> Result<Vec<Vec<u8>>>;
    /// The time of one launch, without compiling and copying.
    fn time(&self, job: &Job) -> Result<Duration>;
}

/// How a buffer is bound.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Access {
    /// `var<uniform>`
    Uniform,
    /// `var<storage, read>`
    Input,
    /// `var<storage, read_write>`
    Output,
}

/// One launch, for a [`Runner`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Job<'a> {
    /// The kernel, in the runner's language.
    pub code: Emitted,
    /// The workgroups along x, y and z.
    pub grid: [u32; 3],
    /// Buffer `n` is binding `n` of group 0, and starts with these bytes.
    pub buffers: &'a [(Access, Vec<u8>)],
}

/// Gives a schedule's workgroups along x, y and z.
type Grid = Box<dyn Fn(&Params) -> [u32; 3] + Send + Sync>;

/// What the oracle says that one output buffer must hold.
struct ExpectedOutput {
    /// The bits of each number.
    words: Vec<u32>,
    comparison: Comparison,
}

#[derive(Clone, Copy)]
enum Comparison {
    U32,
    F32 { tolerance: f32 },
}

impl Comparison {
    fn agrees(self, actual_bits: u32, expected_bits: u32) -> bool {
        if actual_bits == expected_bits {
            return true;
        }
        let Self::F32 { tolerance } = self else { return false };
        let actual = f32::from_bits(actual_bits);
        let expected = f32::from_bits(expected_bits);
        if expected.is_finite() {
            (actual - expected).abs() <= tolerance * expected.abs().max(1.0)
        } else {
            actual.is_nan() && expected.is_nan()
        }
    }

    fn show(self, bits: u32) -> String {
        match self {
            Self::U32 => bits.to_string(),
            Self::F32 { .. } => format!("{:?}", f32::from_bits(bits)),
        }
    }
}

/// The buffers of a launch, bound from 0 in the order in which they are added, and what your CPU oracle says that the
/// outputs must be. Outputs start with wrong values, so a number that is never written is noticed.
pub struct Trial {
    grid: Grid,
    buffers: Vec<(Access, Vec<u8>)>,
    /// One for each output buffer, in their order.
    expected: Vec<ExpectedOutput>,
}

impl Trial {
    /// `grid` gives a schedule's workgroups along x, y and z.
    pub fn new(grid: impl Fn(&Params) -> [u32; 3] + Send + Sync + 'static) -> Self {
        Self { grid: Box::new(grid), buffers: Vec::new(), expected: Vec::new() }
    }

    /// Adds a uniform buffer.
    pub fn uniform<T: NoUninit>(self, values: &[T]) -> Self {
        self.buffer(Access::Uniform, values)
    }

    /// Adds a storage buffer that is only read.
    pub fn input<T: NoUninit>(self, values: &[T]) -> Self {
        self.buffer(Access::Input, values)
    }

    /// Adds an output whose every number must be within `tolerance · max(1, |expected|)` of the oracle's.
    pub fn expect_f32(mut self, expected: &[f32], tolerance: f32) -> Self {
        let words = bytemuck::cast_slice(expected).to_vec();
        self.expected.push(ExpectedOutput { words, comparison: Comparison::F32 { tolerance } });
        let wrong_values: Vec<f32> = expected.iter().map(|value| if value.is_nan() { 0.0 } else { f32::NAN }).collect();
        self.buffer(Access::Output, &wrong_values)
    }

    /// Adds an output that must equal the oracle's.
    pub fn expect_u32(mut self, expected: &[u32]) -> Self {
        self.expected.push(ExpectedOutput { words: expected.to_vec(), comparison: Comparison::U32 });
        let wrong_values: Vec<u32> = expected.iter().map(|word| !word).collect();
        self.buffer(Access::Output, &wrong_values)
    }

    fn buffer<T: NoUninit>(mut self, access: Access, values: &[T]) -> Self {
        self.buffers.push((access, bytemuck::cast_slice(values).to_vec()));
        self
    }

    /// Checks that the trial is usable, and describes its launch of one schedule.
    pub(super) fn job(&self, code: Emitted, params: &Params) -> Result<Job<'_>> {
        ensure!(!self.expected.is_empty(), Error::invalid("the trial expects nothing: add expect_f32 or expect_u32"));
        for (binding, (_, bytes)) in self.buffers.iter().enumerate() {
            let size = bytes.len();
            ensure!(
                size > 0 && size.is_multiple_of(WORD_BYTES),
                Error::invalid(format!("buffer {binding} has {size} bytes, not a positive multiple of {WORD_BYTES}"))
            );
        }
        for output in &self.expected {
            if let Comparison::F32 { tolerance } = output.comparison {
                ensure!(
                    (0.0..f32::INFINITY).contains(&tolerance),
                    Error::invalid(format!("{tolerance} is not a tolerance"))
                );
            }
        }
        Ok(Job { code, grid: (self.grid)(params), buffers: &self.buffers })
    }

    /// A hash of the buffers' kinds and sizes, on which the best schedule depends.
    pub(super) fn buffer_sizes_digest(&self) -> Digest {
        Digest::of(&[format!("{self:?}").as_bytes()])
    }

    /// Fails at the first number of the device's `outputs` that is not as expected. `kernel` names what ran.
    pub(super) fn compare(&self, outputs: &[Vec<u8>], kernel: &str) -> Result<()> {
        let expected_sizes = self.expected.iter().map(|output| WORD_BYTES * output.words.len());
        ensure!(
            outputs.iter().map(Vec::len).eq(expected_sizes),
            Error::new(ErrorKind::Device, format!("the device did not return the outputs of {kernel} at their sizes"))
        );
        for (output, (bytes, ExpectedOutput { words, comparison })) in outputs.iter().zip(&self.expected).enumerate() {
            let actual_words = bytes.as_chunks().0.iter().map(|&word| u32::from_ne_bytes(word));
            for (index, (actual, &expected)) in actual_words.zip(words).enumerate() {
                if !comparison.agrees(actual, expected) {
                    let message = format!(
                        "{kernel} disagrees with its oracle: number {index} of output {output} is {}, not {}",
                        comparison.show(actual),
                        comparison.show(expected)
                    );
                    return Err(Error::new(ErrorKind::Disagrees, message));
                }
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Trial {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_list().entries(self.buffers.iter().map(|(access, bytes)| (access, bytes.len()))).finish()
    }
}
