//! Computes experts on the CPU, from matrices that are packed for a GPU.
//!
//! - `network.rs` finds the stages that make up an expert.
//! - `input.rs` rounds a row of activations to integers, in the order of the codes.
//! - `gemv.rs` multiplies a tile by such a row: each chunk's `codes.rs`, and then its `scales.rs`.

mod codes;
mod gemv;
mod input;
mod network;
mod scales;
#[cfg(test)]
mod tests;

pub use network::Network;

use crate::store::PackedExperts;
use bytemuck::Zeroable;
use gemv::multiply_tile;
use input::{InputChunk, quantize};
use lowbeam_cpu::simd::{LANES, Simd};
use lowbeam_cpu::{Cpu, Isa, Pool, SharedPool, SharedSlice, math, vectorized, with_simd};
use lowbeam_gpu::kernel::{CHUNK_COLUMNS, TILE_ROWS};
use lowbeam_gpu::{OffloadedLayer, SlotMatrix};
use lowbeam_plan::stage::{BiasedRows, ExpertEpilogue, FusedProjections, Projection, Stage};
use lowbeam_plan::{Result, Value};
use std::collections::HashMap;
use std::ops::Range;
use std::time::Instant;

/// One expert of one token.
#[derive(Clone, Copy)]
pub struct Choice {
    /// Its row in the layer's routed values.
    pub row: usize,
    pub token: usize,
    pub expert: usize,
}

/// The CPU's threads, and the memory in which they work.
pub struct HostExperts {
    isa: Isa,
    threads: SharedPool,
    memory: Memory,
}

#[derive(Default)]
struct Memory {
    /// The results of the stages so far, with a row for each choice.
    values: HashMap<Value, Vec<f32>>,
    spare_buffers: Vec<Vec<f32>>,
    /// The input of the present stage after its norm, and then as integers.
    normed: Vec<f32>,
    quantized: Vec<InputChunk>,
}

impl HostExperts {
    pub fn new(cpu: Cpu) -> Result<Self> {
        Ok(Self { isa: cpu.isa(), threads: SharedPool::join(cpu.threads())?, memory: Memory::default() })
    }

    /// Returns a row of the network's output for each choice, and the seconds that they took. `input` has a row for
    /// each token, and the choices are sorted by expert.
    pub fn run(
        &mut self,
        network: &Network,
        layer: &OffloadedLayer,
        packed: &PackedExperts,
        input: &[f32],
        choices: &[Choice],
    ) -> Result<(&[f32], f64)> {
        let memory = &mut self.memory;
        memory.spare_buffers.extend(memory.values.drain().map(|(_, buffer)| buffer));
        let mut pool = self.threads.take_turn()?;
        let start = Instant::now();
        let job = Job { network, layer, packed, input, choices };
        with_simd!(self.isa, simd => job.run(simd, &mut pool, memory));
        Ok((&memory.values[&network.output], start.elapsed().as_secs_f64()))
    }
}

/// Some choices of one layer.
struct Job<'a> {
    network: &'a Network,
    layer: &'a OffloadedLayer,
    packed: &'a PackedExperts,
    input: &'a [f32],
    choices: &'a [Choice],
}

impl Job<'_> {
    fn run<S: Simd>(&self, simd: S, pool: &mut Pool, memory: &mut Memory) {
        for stage in &self.network.stages {
            match stage {
                Stage::Projections(fused) => {
                    self.quantize_input(simd, pool, memory, fused);
                    for projection in &fused.projections {
                        let mut out = memory.spare_buffers.pop().unwrap_or_default();
                        self.project(simd, pool, &memory.quantized, projection, &mut out);
                        memory.values.insert(projection.out, out);
                    }
                }
                Stage::ExpertEpilogue(epilogue) => {
                    let mut out = memory.spare_buffers.pop().unwrap_or_default();
                    self.apply_epilogue(simd, &memory.values, epilogue, &mut out);
                    memory.values.insert(epilogue.out, out);
                }
                _ => unreachable!("a network has no other stages"),
            }
        }
    }

    fn quantize_input<S: Simd>(&self, simd: S, pool: &mut Pool, memory: &mut Memory, fused: &FusedProjections) {
        let sections = self.layer.matrix_of(&fused.projections[0].weights).sections;
        let width = sections.cols;
        let chunks = width.div_ceil(CHUNK_COLUMNS);
        memory.normed.resize(self.choices.len() * width, 0.0);
        memory.quantized.resize(self.choices.len() * chunks, InputChunk::zeroed());
        let earlier_result = memory.values.get(&fused.x);
        let normed = SharedSlice::new(&mut memory.normed);
        let quantized = SharedSlice::new(&mut memory.quantized);
        pool.run(self.choices.len(), |_, index| {
            let x = match earlier_result {
                Some(rows) => &rows[index * width..][..width],
                None => &self.input[self.choices[index].token * width..][..width],
            };
            // SAFETY: each task takes only its own choice's row.
            let normed = unsafe { normed.slice_mut(index * width, width) };
            // SAFETY: likewise.
            let quantized = unsafe { quantized.slice_mut(index * chunks, chunks) };
            vectorized!(simd, {
                math::normalize(simd, fused.norm.as_ref(), x, normed);
                quantize(simd, normed, sections.layout.bytewise, quantized);
            });
        });
    }

    /// Each task multiplies one tile of one expert by all rows that chose it.
    fn project<S: Simd>(
        &self,
        simd: S,
        pool: &mut Pool,
        input: &[InputChunk],
        projection: &Projection,
        out: &mut Vec<f32>,
    ) {
        let matrix = self.layer.matrix_of(&projection.weights);
        let up_matrix = projection.up.as_ref().map(|up| self.layer.matrix_of(up));
        let width = matrix.sections.rows;
        let tiles = width.div_ceil(TILE_ROWS);
        let chunks = input.len() / self.choices.len();
        let groups = self.choices_by_expert();
        out.resize(self.choices.len() * width, 0.0);
        let out = SharedSlice::new(out);
        pool.run(groups.len() * tiles, |_, task| {
            let tile = task % tiles;
            let first_column = tile * TILE_ROWS;
            for index in groups[task / tiles].clone() {
                let expert = self.packed.expert(self.choices[index].expert);
                let x = &input[index * chunks..][..chunks];
                let multiply =
                    |matrix: &SlotMatrix| multiply_tile(simd, &matrix.sections, &expert[matrix.offset..], tile, x);
                let y = multiply(matrix);
                let up = up_matrix.map(multiply);
                // SAFETY: only this task has this tile of this choice's row.
                let out = unsafe { out.slice_mut(index * width + first_column, TILE_ROWS.min(width - first_column)) };
                vectorized!(simd, {
                    let mut y = math::activate(simd, projection.activation, simd.load(&y));
                    if let Some(up) = &up {
                        y = y * simd.load(up);
                    }
                    simd.store_partial(out, y);
                });
            }
        });
    }

    /// The indices of each expert's choices.
    fn choices_by_expert(&self) -> Vec<Range<usize>> {
        let mut groups: Vec<Range<usize>> = Vec::new();
        for group in self.choices.chunk_by(|a, b| a.expert == b.expert) {
            let start = groups.last().map_or(0, |last| last.end);
            groups.push(start..start + group.len());
        }
        groups
    }

    fn apply_epilogue<S: Simd>(
        &self,
        simd: S,
        values: &HashMap<Value, Vec<f32>>,
        epilogue: &ExpertEpilogue,
        out: &mut Vec<f32>,
    ) {
        self.add_biases(values, &epilogue.x, out);
        let Some((up, swiglu)) = &epilogue.up else { return };
        let mut ups = Vec::new();
        self.add_biases(values, up, &mut ups);
        vectorized!(simd, {
            for (gate, up) in out.chunks_mut(LANES).zip(ups.chunks(LANES)) {
                let y = math::clamped_swiglu(simd, *swiglu, simd.load_partial(gate), simd.load_partial(up));
                simd.store_partial(gate, y);
            }
        });
    }

    fn add_biases(&self, values: &HashMap<Value, Vec<f32>>, rows: &BiasedRows, out: &mut Vec<f32>) {
        out.clone_from(&values[&rows.x]);
        let Some(bias) = &rows.bias else { return };
        let width = out.len() / self.choices.len();
        for (row, choice) in out.chunks_mut(width).zip(self.choices) {
            math::add_assign(row, &bias[choice.expert * width..]);
        }
    }
}
