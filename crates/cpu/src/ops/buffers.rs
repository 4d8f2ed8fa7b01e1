//! The f32 activations of a step, and a stage's views of its inputs and outputs.

use crate::memory::{Region, SharedSlice, reserve};
use crate::simd::LANES;
use lowbeam_plan::{Buffers, Plan, Result, Step, StepOffset, Value};

/// Where a plan's values lie in one block of f32 numbers. Values whose lives do not overlap share a buffer.
pub struct ActivationLayout {
    buffers: Buffers,
    /// The index at which each buffer starts. It is a multiple of a vector.
    starts: Vec<usize>,
    /// The numbers in all buffers together.
    len: usize,
}

impl ActivationLayout {
    pub fn new(buffers: Buffers) -> Self {
        let mut len = 0;
        let starts = buffers.lengths.iter().map(|length| reserve(&mut len, length.next_multiple_of(LANES))).collect();
        Self { buffers, starts, len }
    }

    pub fn bytes(&self) -> usize {
        self.len * size_of::<f32>()
    }

    fn start_of(&self, value: Value) -> usize {
        self.starts[self.buffers.buffer_of(value)]
    }
}

/// The memory of all of a plan's values.
pub struct ActivationMemory {
    layout: ActivationLayout,
    region: Region,
}

impl ActivationMemory {
    pub fn new(layout: ActivationLayout) -> Result<Self> {
        Ok(Self { region: Region::new(layout.bytes())?, layout })
    }

    pub fn bytes(&self) -> usize {
        self.region.bytes()
    }

    /// The first `len` numbers of a value, for the host to read or write. It fails if the value has no room for them.
    pub fn value_mut(&mut self, value: Value, len: usize) -> Result<&mut [f32]> {
        let start = self.layout.starts[self.layout.buffers.checked_buffer_of(value, len)?];
        Ok(self.region.get_mut(start..start + len))
    }

    /// The first `len` numbers of a value that a checked step has made.
    pub fn value(&self, value: Value, len: usize) -> &[f32] {
        let start = self.layout.start_of(value);
        self.region.get(start..start + len)
    }

    /// The view through which the tasks of a stage read and write. See [`StepBuffers`] for the arguments.
    pub fn for_stage<'a>(
        &'a mut self,
        plan: &'a Plan,
        model: &'a Plan,
        step: &'a Step,
        offset: StepOffset,
    ) -> StepBuffers<'a> {
        let memory = SharedSlice::new(self.region.get_mut(0..self.layout.len));
        StepBuffers { plan, model, step, offset, layout: &self.layout, memory }
    }
}

/// The values of one step, or of some of its spans, as the running stage sees them.
pub struct StepBuffers<'a> {
    /// The plan that the stage is from. A skill's may have narrower values than the model's.
    pub plan: &'a Plan,
    /// The plan of the base model.
    pub model: &'a Plan,
    step: &'a Step,
    /// The rows of the whole step that come before these spans.
    offset: StepOffset,
    layout: &'a ActivationLayout,
    memory: SharedSlice<'a, f32>,
}

/// A value that a stage reads: `[rows, width]`.
#[derive(Clone, Copy)]
pub struct InputRows<'a> {
    pub data: &'a [f32],
    pub width: usize,
}

impl<'a> InputRows<'a> {
    #[inline(always)]
    pub fn row(&self, row: usize) -> &'a [f32] {
        &self.data[row * self.width..][..self.width]
    }

    /// Head number `head` of a row whose heads have `dim` numbers each.
    #[inline(always)]
    pub fn head(&self, row: usize, head: usize, dim: usize) -> &'a [f32] {
        &self.row(row)[head * dim..][..dim]
    }
}

/// A value that a stage's tasks write side by side: `[rows, width]`.
pub struct OutputRows<'a> {
    memory: &'a SharedSlice<'a, f32>,
    start: usize,
    pub rows: usize,
    pub width: usize,
}

impl<'a> OutputRows<'a> {
    /// `len` numbers of a row from `column` on, or as many as the row has left.
    ///
    /// # Safety
    /// No other task of the stage may take any of them.
    #[inline(always)]
    pub unsafe fn slice_mut(&self, row: usize, column: usize, len: usize) -> &'a mut [f32] {
        assert!(row < self.rows && column < self.width);
        // SAFETY: no other value that the stage uses shares this buffer, and the caller keeps its tasks apart.
        unsafe { self.memory.slice_mut(self.start + row * self.width + column, len.min(self.width - column)) }
    }
}

impl StepBuffers<'_> {
    /// The rows that a value has in these spans.
    pub fn row_count(&self, value: Value) -> usize {
        self.plan.shape(value).row_count(self.step.tokens.len(), self.step.outputs.len())
    }

    pub fn width(&self, value: Value) -> usize {
        self.plan.shape(value).width
    }

    /// `value` must be one of the running stage's inputs.
    pub fn input(&self, value: Value) -> InputRows<'_> {
        let width = self.width(value);
        // SAFETY: `Buffers` never puts a stage's input in a buffer that the stage writes.
        let data = unsafe { self.memory.slice(self.start_of(value), self.row_count(value) * width) };
        InputRows { data, width }
    }

    pub fn output(&self, value: Value) -> OutputRows<'_> {
        OutputRows {
            memory: &self.memory,
            start: self.start_of(value),
            rows: self.row_count(value),
            width: self.width(value),
        }
    }

    /// One of the rows that the step before left in an input of the running stage.
    pub fn previous_row(&self, value: Value, row: usize) -> &[f32] {
        let width = self.width(value);
        // SAFETY: `Buffers` never puts a stage's input in a buffer that the stage writes.
        unsafe { self.memory.slice(self.start_of(value) + row * width, width) }
    }

    /// The rows before these spans take room at the model's width, even if a skill has made them narrower.
    fn start_of(&self, value: Value) -> usize {
        let rows_before = self.plan.shape(value).row_count(self.offset.rows, self.offset.outputs);
        self.layout.start_of(value) + rows_before * self.model.shape(value).width
    }
}
