//! What a matmul needs beside its weights: the activations, and scratch memory.

use super::file_tiles::RepackScratch;
use super::q8::Q8Block;
use super::sign_tables::SignTables;
use crate::gemm::Lhs;
use crate::memory::AlignedBuffer;
use crate::simd::{Pair, amx::AmxBlock};

/// Rows of activations, in each form that one matrix needs. The other forms are empty.
#[derive(Clone, Copy)]
pub struct MatmulInput<'a> {
    /// Float weights and outliers read these.
    pub(super) floats: Lhs<'a>,
    /// The integer kernels read these, which are `[row][group]`.
    pub(super) blocks: &'a [Q8Block],
    /// The GEMV of binary weights reads one of these with each block.
    pub(super) sign_tables: &'a [SignTables],
    /// AMX reads these in place of the blocks.
    pub(super) amx_blocks: &'a [AmxBlock],
    /// Weights in 16-bit integers read these rows.
    pub(super) pairs: &'a [Pair],
}

/// One thread's scratch memory for matmuls.
#[derive(Default)]
pub struct MatmulScratch {
    /// A tile's scales and minima, expanded to f32.
    pub(super) scales: AlignedBuffer,
    pub(super) tile: TileScratch,
    /// Sums that are not yet in their final form.
    pub(super) partial_sums: AlignedBuffer,
    /// Weights converted to bf16.
    pub(super) amx_weights: AlignedBuffer,
    /// This is taken out while it is in use, since the kernels borrow the rest.
    pub(super) repack: Option<Box<RepackScratch>>,
}

/// Scratch memory for the forms that a tile's codes pass through.
#[derive(Default)]
pub struct TileScratch {
    /// The scalar codes that a grid's indices stand for.
    pub(super) grid_codes: AlignedBuffer,
    /// Unpacked codes, or 8-bit floats that have been dequantised to f32.
    pub(super) panel: AlignedBuffer,
}
