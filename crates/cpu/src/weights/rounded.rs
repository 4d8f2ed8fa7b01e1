//! Rows of activations, rounded for the integer tiles that they will meet.

use super::Tiles;
use super::blocks::{Block, GROUP};
use super::narrow::{SignTables, tabulate};
use super::squares::Squares;
use crate::gemm::Left;
use crate::memory::{Aligned, Shared, grown};
use crate::simd::Simd;
use crate::simd::amx::{Line, Square};

/// Rows of activations in each form that a matrix needs of them.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub(super) floats: Left<'a>,
    pub(super) blocks: &'a [Block],
    /// One for each block, or none.
    pub(super) tables: &'a [SignTables],
    /// For AMX, in place of the blocks.
    pub(super) squares: &'a [Square],
}

/// Room for the roundings of one pass, which keeps its memory from step to step.
#[derive(Default)]
pub struct Rounded {
    blocks: Vec<Block>,
    tables: Vec<SignTables>,
    squares: Aligned,
    /// How many of each are reserved.
    used: [usize; 3],
}

/// The place of a run of rows in a [`Rounded`].
#[derive(Clone, Copy)]
pub struct Slot {
    blocks: usize,
    tables: Option<usize>,
    squares: Option<(Squares, usize)>,
    /// The blocks of a row.
    stride: usize,
}

/// A [`Rounded`] that tasks fill side by side.
pub struct Filling<'a>(Shared<'a, Block>, Shared<'a, SignTables>, Shared<'a, Line>);

impl Rounded {
    pub fn clear(&mut self) {
        self.used = [0; 3];
    }

    pub fn reserve(&mut self, tiles: &Tiles, rows: usize) -> Slot {
        let mut take = |kind: usize, count: usize| {
            self.used[kind] += count;
            self.used[kind] - count
        };
        let squares = tiles.squares(rows).map(|squares| (squares, take(2, squares.len(rows))));
        let stride = if squares.is_some() { 0 } else { tiles.blocks() };
        Slot {
            blocks: take(0, rows * stride),
            tables: tiles.looks_up(rows).then(|| take(1, rows * stride)),
            squares,
            stride,
        }
    }

    pub fn filling(&mut self) -> Filling<'_> {
        Filling(
            Shared::new(grown(&mut self.blocks, self.used[0])),
            Shared::new(grown(&mut self.tables, self.used[1])),
            Shared::new(self.squares.take(32 * self.used[2])),
        )
    }

    /// `floats` has the slot's number of rows.
    pub fn input<'a>(&'a self, slot: Slot, floats: Left<'a>) -> Input<'a> {
        let len = floats.rows * slot.stride;
        let tables = slot.tables.map_or(&[][..], |start| &self.tables[start..][..len]);
        let squares =
            slot.squares.map_or(&[][..], |(own, start)| self.squares.get(start..start + own.len(floats.rows)));
        Input { floats, blocks: &self.blocks[slot.blocks..][..len], tables, squares }
    }
}

impl Filling<'_> {
    /// Rounds a row of a slot that was reserved for `tiles`.
    ///
    /// # Safety
    /// No other task may fill this row.
    pub unsafe fn row<S: Simd>(&self, s: S, tiles: &Tiles, slot: Slot, row: usize, x: &[f32]) {
        // SAFETY: by the caller's promise.
        unsafe { self.fill(s, tiles, slot, [row, 0], slot.stride, x) }
    }

    /// Rounds a row's columns from `first` on, a multiple of 32, for tiles that are not refined and have no factors.
    ///
    /// # Safety
    /// No other task may fill these groups of this row.
    pub unsafe fn columns<S: Simd>(&self, s: S, tiles: &Tiles, slot: Slot, row: usize, first: usize, x: &[f32]) {
        // SAFETY: by the caller's promise.
        unsafe { self.fill(s, tiles, slot, [row, first / GROUP], x.len().div_ceil(GROUP), x) }
    }

    /// # Safety
    /// No other task may fill these blocks of the slot.
    unsafe fn fill<S: Simd>(&self, s: S, tiles: &Tiles, slot: Slot, [row, group]: [usize; 2], len: usize, x: &[f32]) {
        if let Some((squares, start)) = slot.squares {
            // SAFETY: slots do not overlap, and the rest is the caller's promise.
            return unsafe { squares.fill(s, (&self.2, start), [row, group], x, tiles.col_factors()) };
        }
        let first = row * slot.stride + group;
        // SAFETY: slots do not overlap, and the caller has these blocks of this one to itself.
        let blocks = unsafe { self.0.part(slot.blocks + first, len) };
        tiles.quantize(s, x, blocks);
        if let Some(tables) = slot.tables {
            // SAFETY: as for the blocks.
            tabulate(s, blocks, unsafe { self.1.part(tables + first, len) });
        }
    }
}
