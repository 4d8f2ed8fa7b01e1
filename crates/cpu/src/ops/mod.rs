//! The stages, each a few fork-joins over the pool.

pub mod adapter;
pub mod attention;
pub mod cache;
pub mod conv;
pub mod delta;
pub mod linear;
mod low_rank;
pub mod rows;
mod sums;

use crate::executor::LoadedSkill;
use crate::memory::{Aligned, Shared};
use crate::pool::Pool;
use crate::weights::{TileScratch, Weights};
use lowbeam_plan::{Buffers, Plan, Step, StepOffset, Value};

/// What each thread has to itself.
#[derive(Default)]
pub struct Scratch {
    pub tile: TileScratch,
    pub floats: Aligned,
}

/// What every stage runs with.
pub struct Context<'a, S> {
    pub s: S,
    pub pool: &'a mut Pool<Scratch>,
    pub weights: &'a Weights,
    /// By slot.
    pub skills: &'a [Option<LoadedSkill>],
    pub step: &'a Step,
    pub values: &'a Values<'a>,
}

/// The buffers of one step, or of some of its spans.
pub struct Values<'a> {
    /// The running stage's, whose values may be narrower than the model's.
    pub plan: &'a Plan,
    pub model: &'a Plan,
    pub step: &'a Step,
    /// The rows and the outputs that come before these spans.
    pub before: StepOffset,
    pub buffers: &'a Buffers,
    /// Where each buffer starts in `memory`.
    pub starts: &'a [usize],
    pub memory: &'a Shared<'a, f32>,
}

/// A stage's input.
#[derive(Clone, Copy)]
pub struct Grid<'a> {
    pub data: &'a [f32],
    pub width: usize,
}

impl<'a> Grid<'a> {
    #[inline(always)]
    pub fn row(&self, row: usize) -> &'a [f32] {
        &self.data[row * self.width..][..self.width]
    }
}

/// A stage's output.
pub struct Target<'a> {
    memory: &'a Shared<'a, f32>,
    start: usize,
    pub rows: usize,
    pub width: usize,
}

impl<'a> Target<'a> {
    /// Up to `len` numbers of a row, from `column` on.
    ///
    /// # Safety
    /// No other task of the stage may take any of them.
    #[inline(always)]
    pub unsafe fn part(&self, row: usize, column: usize, len: usize) -> &'a mut [f32] {
        assert!(row < self.rows && column < self.width);
        // SAFETY: no other value that the stage uses shares this buffer, and the caller keeps its tasks apart.
        unsafe { self.memory.part(self.start + row * self.width + column, len.min(self.width - column)) }
    }
}

impl Values<'_> {
    /// `value` must be one of the running stage's inputs.
    pub fn input(&self, value: Value) -> Grid<'_> {
        let Target { start, rows, width, .. } = self.output(value);
        // SAFETY: `Buffers` never puts a stage's input in a buffer that the stage writes.
        Grid { data: unsafe { self.memory.view(start, rows * width) }, width }
    }

    pub fn output(&self, value: Value) -> Target<'_> {
        let shape = self.plan.shape(value);
        let rows = shape.row_count(self.step.tokens.len(), self.step.outputs.len());
        let before = shape.row_count(self.before.rows, self.before.outputs) * self.model.shape(value).width;
        Target {
            memory: self.memory,
            start: self.starts[self.buffers.buffer_of(value)] + before,
            rows,
            width: shape.width,
        }
    }

    /// One of the rows that the step before left in the running stage's input.
    pub fn left(&self, value: Value, row: usize) -> &[f32] {
        let Target { start, width, .. } = self.output(value);
        // SAFETY: as in `input`; a checked step recalls only rows within the buffer.
        unsafe { self.memory.view(start + row * width, width) }
    }
}
