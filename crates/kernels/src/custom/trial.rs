//! A kernel's inputs with its oracle's answers, and the devices that run them.

use crate::error::require;
use crate::{Digest, Emitted, Params, Platform, Result};
use bytemuck::NoUninit;
use std::{fmt, time::Duration};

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
    /// In the runner's language.
    pub code: Emitted,
    /// The workgroups along x, y and z.
    pub grid: [u32; 3],
    /// Buffer `n` is binding `n` of group 0, and starts with these bytes.
    pub buffers: &'a [(Access, Vec<u8>)],
}

type Grid = Box<dyn Fn(&Params) -> [u32; 3] + Send + Sync>;

/// The buffers of a launch, bound from 0 in the order in which they are added, and what your CPU oracle says that the
/// outputs must be. Outputs start with wrong values, so a number that is never written is noticed.
pub struct Trial {
    grid: Grid,
    buffers: Vec<(Access, Vec<u8>)>,
    /// For each output: its words, and a tolerance if they are f32.
    expected: Vec<(Vec<u32>, Option<f32>)>,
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
        self.expected.push((bytemuck::cast_slice(expected).to_vec(), Some(tolerance)));
        self.buffer(
            Access::Output,
            &expected.iter().map(|x| if x.is_nan() { 0.0 } else { f32::NAN }).collect::<Vec<_>>(),
        )
    }

    /// Adds an output that must equal the oracle's.
    pub fn expect_u32(mut self, expected: &[u32]) -> Self {
        self.expected.push((expected.to_vec(), None));
        self.buffer(Access::Output, &expected.iter().map(|word| !word).collect::<Vec<_>>())
    }

    fn buffer<T: NoUninit>(mut self, access: Access, values: &[T]) -> Self {
        self.buffers.push((access, bytemuck::cast_slice(values).to_vec()));
        self
    }

    pub(super) fn job(&self, code: Emitted, params: &Params) -> Result<Job<'_>> {
        require!(!self.expected.is_empty(), Invalid, "the trial expects nothing: add expect_f32 or expect_u32");
        for (binding, (_, bytes)) in self.buffers.iter().enumerate() {
            let whole = !bytes.is_empty() && bytes.len().is_multiple_of(4);
            require!(whole, Invalid, "buffer {binding} has {} bytes, not a positive multiple of 4", bytes.len());
        }
        for tolerance in self.expected.iter().filter_map(|(_, tolerance)| *tolerance) {
            require!((0.0..f32::INFINITY).contains(&tolerance), Invalid, "{tolerance} is not a tolerance");
        }
        Ok(Job { code, grid: (self.grid)(params), buffers: &self.buffers })
    }

    /// Of the sizes of the buffers, on which the best schedule depends.
    pub(super) fn digest(&self) -> Digest {
        Digest::of(&[format!("{self:?}").as_bytes()])
    }

    pub(super) fn compare(&self, outputs: &[Vec<u8>], kernel: &str) -> Result<()> {
        let whole = outputs.iter().map(Vec::len).eq(self.expected.iter().map(|(words, _)| 4 * words.len()));
        require!(whole, Device, "the device did not return the outputs of {kernel} at their sizes");
        for (output, (bytes, (words, tolerance))) in outputs.iter().zip(&self.expected).enumerate() {
            for (index, (&got, &expected)) in bytes.as_chunks().0.iter().zip(words).enumerate() {
                let got = u32::from_ne_bytes(got);
                let (x, y) = (f32::from_bits(got), f32::from_bits(expected));
                let near = |tolerance: f32| match y.is_finite() {
                    true => (x - y).abs() <= tolerance * y.abs().max(1.0),
                    false => x.is_nan() && y.is_nan(),
                };
                let show = |word: u32| tolerance.map_or(word.to_string(), |_| format!("{:?}", f32::from_bits(word)));
                require!(
                    got == expected || tolerance.is_some_and(near),
                    Disagrees,
                    "{kernel} disagrees with its oracle: number {index} of output {output} is {}, not {}",
                    show(got),
                    show(expected)
                );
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
