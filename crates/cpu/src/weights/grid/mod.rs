//! The tiles of schemes with a grid, which hold fewer bits than their codes have. A tile is decoded to codes as `codes`
//! stores them, and the kernels for those do the rest.
//!
//! All the IQ types share one layout, in `blocks`, and one decoder for each kind of processor. The ternary grid has
//! every combination of its codes, and so needs no table of entries.

mod blocks;
mod scalar;
mod tables;
mod ternary;
#[cfg(target_arch = "x86_64")]
mod vbmi;

use super::q8::GROUP;
use crate::memory::AlignedBuffer;
use crate::prefetch::Prefetcher;
use crate::simd::{Quads, Simd, Vbmi};
use blocks::BlockShape;
use bytemuck::cast_slice_mut;
use lowbeam_codec::{Grid, Levels, Row, Scheme};
use std::sync::Arc;
use tables::GridTables;

/// How a matrix's tiles are stored, and what decodes them.
pub struct GridLayout {
    /// The scheme of the decoded codes.
    pub decoded_scheme: Scheme,
    /// The groups of a *block*, which is the least that can be decoded.
    block_groups: usize,
    /// The stored vectors of a block.
    block_vectors: usize,
    decoder: Decoder,
}

enum Decoder {
    Entries {
        shape: BlockShape,
        tables: Arc<GridTables>,
        /// If there is this token, it decodes in place of the caller's.
        vbmi: Option<Vbmi>,
    },
    Ternary,
}

impl GridLayout {
    /// The layout for rows of `cols` weights, if the scheme's codes are its grid's and the rows are whole blocks.
    pub fn new(scheme: Scheme, cols: usize, vbmi: Option<Vbmi>) -> Option<Self> {
        let grid = scheme.grid.filter(|grid| grid.code_bits() == scheme.bits)?;
        let layout = match (grid, scheme.levels) {
            (Grid::Ternary, _) => Self {
                decoded_scheme: Scheme { grid: None, ..scheme },
                block_groups: ternary::BLOCK_GROUPS,
                block_vectors: ternary::STORED_VECTORS,
                decoder: Decoder::Ternary,
            },
            (_, Levels::Table(table)) => {
                let shape = BlockShape::of(grid)?;
                // The sign moves to the top of a nibble. A decoder may leave anything in a bit between.
                let magnitudes = 1 << (scheme.bits - 1);
                let table = std::array::from_fn(|nibble| table[nibble / 8 * magnitudes + nibble % magnitudes]);
                Self {
                    decoded_scheme: Scheme { bits: 4, levels: Levels::Table(table), grid: None, ..scheme },
                    block_groups: shape.groups(),
                    block_vectors: shape.vectors(),
                    decoder: Decoder::Entries { shape, tables: GridTables::of(grid), vbmi },
                }
            }
            _ => return None,
        };
        cols.is_multiple_of(layout.block_groups * GROUP).then_some(layout)
    }

    /// The stored bytes for each group of a tile.
    pub fn group_bytes(&self) -> usize {
        self.block_vectors * size_of::<Quads>() / self.block_groups
    }

    /// Stores one row in one lane of a tile.
    pub fn pack(&self, lane: usize, row: &Row, stored: &mut [Quads]) {
        match self.decoder {
            Decoder::Entries { shape, .. } => shape.pack(lane, row, stored),
            Decoder::Ternary => ternary::pack(lane, &row.codes, stored),
        }
    }

    /// Decodes whole blocks. The prefetcher advances once for each group, by at most two cache lines.
    pub fn decode<'a, S: Simd>(
        &self,
        simd: S,
        stored: &[Quads],
        prefetcher: &mut Prefetcher,
        scratch: &'a mut AlignedBuffer,
    ) -> &'a [Quads] {
        let groups = stored.len() / self.block_vectors * self.block_groups;
        let decoded = scratch.take::<Quads>(groups * usize::from(self.decoded_scheme.bits));
        *prefetcher = match &self.decoder {
            Decoder::Entries { shape, tables, vbmi } => match *vbmi {
                #[cfg(target_arch = "x86_64")]
                Some(token) => vbmi::decode(token, *shape, tables, stored, *prefetcher, cast_slice_mut(decoded)),
                _ => scalar::decode(simd, *shape, tables, stored, *prefetcher, cast_slice_mut(decoded)),
            },
            Decoder::Ternary => ternary::decode(simd, stored, *prefetcher, decoded),
        };
        decoded
    }
}
