//! A plan's matrices, repacked for the kernels.

mod blocks;
mod codes;
mod narrow;
mod outliers;
mod products;
mod rounded;
mod scales;
mod squares;
mod tiles;

pub use rounded::{Input, Rounded, Slot};
pub use tiles::{TileScratch, Tiles};

use crate::memory::Region;
use crate::simd::{Lanes, Simd, amx::Amx};
use lowbeam_codec::{Form, Matrix, OpenMatrix};
use lowbeam_plan::{Op, Plan, Result, WeightId, WeightRole};
use std::{ops::Range, sync::Arc};

/// How far ahead of a kernel its stream of weights is asked for: several times the memory's latency times its speed.
pub const PREFETCH_BYTES: usize = 8192;

/// Asks for the stream of weights at a steady pace, so that memory stays busy through every phase of a tile's work.
#[derive(Clone, Copy)]
struct Ahead {
    next: *const u8,
    /// Bytes for each turn of the loop.
    pace: usize,
}

impl Ahead {
    /// For any pace.
    #[inline(always)]
    fn advance_freely(&mut self, s: impl Simd) {
        for line in 0..self.pace.div_ceil(64) {
            s.prefetch(self.next.wrapping_add(64 * line));
        }
        self.next = self.next.wrapping_add(self.pace);
    }

    /// `LINES` cache lines must cover the pace.
    #[inline(always)]
    fn advance<const LINES: usize>(&mut self, s: impl Simd) {
        for line in 0..LINES {
            s.prefetch(self.next.wrapping_add(64 * line));
        }
        self.next = self.next.wrapping_add(self.pace);
    }
}

pub struct Weights {
    pub arena: Arena,
    /// A skill's ids begin with those of its base.
    base: Option<Arc<Weights>>,
    /// Those that the plan holds.
    matrices: Vec<Option<Weight>>,
}

/// `source` is kept only for an embedding.
pub enum Weight {
    Tiled(Tiles),
    LowRank { paths: Vec<Path>, source: Option<OpenMatrix> },
    Sum { terms: Vec<Term>, source: Option<OpenMatrix> },
}

/// `y += outer · (inner · x)`.
pub struct Path {
    pub inner: Tiles,
    pub outer: Tiles,
}

/// `y[rows] += tiles · x`.
pub struct Term {
    pub tiles: Tiles,
    pub rows: Option<Vec<u32>>,
}

impl Weights {
    /// One matrix at a time, each in parallel, so that at most one is ever in memory twice.
    pub fn load(plan: &Plan, base: Option<Arc<Weights>>, amx: Option<Amx>) -> Result<Self> {
        let shared = base.as_ref().map_or(0, |base| base.matrices.len());
        let mut order: Vec<(WeightId, &Matrix)> = plan.held_weights().filter(|(id, _)| id.0 >= shared).collect();
        let expected = order.iter().map(|(_, matrix)| matrix.stored_bytes()).sum();
        let mut arena = Arena { regions: Vec::new(), expected, amx };
        let table = |op: &Op| if let Op::Embed { table, .. } = op { Some(*table) } else { None };
        let tables: Vec<WeightId> = plan.nodes().iter().filter_map(|node| table(&node.op)).collect();
        // The largest go first, while there is the most room beside them.
        order.sort_by_key(|(_, matrix)| std::cmp::Reverse(matrix.stored_bytes() >> 26));
        let mut matrices: Vec<Option<Weight>> = plan.weights()[shared..].iter().map(|_| None).collect();
        for (id, matrix) in order {
            matrices[id.0 - shared] = Some(Weight::new(&mut arena, matrix.open()?, tables.contains(&id))?);
        }
        // The delta rule's results are normalised head by head, which magnifies the rounding of its queries and keys
        // wherever they are nearly orthogonal; and its state keeps the error.
        for (index, matrix) in matrices.iter_mut().enumerate() {
            if plan.role(WeightId(shared + index)) == WeightRole::RecurrentInput
                && let Some(Weight::Tiled(tiles)) = matrix
            {
                tiles.refine();
            }
        }
        Ok(Self { arena, base, matrices })
    }

    pub fn get(&self, id: WeightId) -> &Weight {
        let (owner, index) = self.find(id);
        owner.matrices[index].as_ref().expect("only stages that the plan holds are run")
    }

    pub fn arena_of(&self, id: WeightId) -> &Arena {
        &self.find(id).0.arena
    }

    fn find(&self, id: WeightId) -> (&Weights, usize) {
        let Some(base) = &self.base else { return (self, id.0) };
        id.0.checked_sub(base.matrices.len()).map_or((base, id.0), |own| (self, own))
    }

    pub fn decode_row<S: Simd>(&self, s: S, table: WeightId, row: usize, scratch: &mut TileScratch, out: &mut [f32]) {
        match self.get(table) {
            Weight::Tiled(tiles) => tiles.decode_row(s, self.arena_of(table), row, scratch, out),
            Weight::LowRank { source, .. } | Weight::Sum { source, .. } => {
                source.as_ref().expect("kept for every embedding").decode_row(row, out)
            }
        }
    }
}

impl Weight {
    /// What the main pass of a stack reads for 16 outputs.
    pub fn tile_bytes(&self) -> usize {
        match self {
            Self::Tiled(tiles) => tiles.tile_bytes,
            Self::LowRank { paths, .. } => paths.iter().map(|path| path.outer.tile_bytes).sum(),
            Self::Sum { .. } => size_of::<Lanes>(),
        }
    }

    fn new(arena: &mut Arena, matrix: OpenMatrix, is_table: bool) -> Result<Self> {
        let terms = match matrix.form() {
            Form::Float(codec) => return Ok(Self::Tiled(Tiles::from_floats(arena, &matrix, codec)?)),
            Form::Plane(plane) => return Ok(Self::Tiled(Tiles::from_plane(arena, &plane, Some(&matrix))?)),
            Form::Sum(terms) => terms,
        };
        let (mut paths, mut plain) = (Vec::new(), Vec::new());
        for term in terms {
            let inner = term.inner.map(|inner| Tiles::from_plane(arena, &inner, None)).transpose()?;
            let outer = Tiles::from_plane(arena, &term.outer, None)?;
            match inner {
                Some(inner) => paths.push(Path { inner, outer }),
                None => plain.push(Term { tiles: outer, rows: term.rows }),
            }
        }
        assert!(paths.is_empty() || plain.is_empty(), "no codec has terms of both kinds");
        let source = is_table.then_some(matrix);
        Ok(if paths.is_empty() { Self::Sum { terms: plain, source } } else { Self::LowRank { paths, source } })
    }
}

/// Holds the matrices one after another, so that small ones too lie in huge pages.
pub struct Arena {
    /// Each with the bytes taken of it.
    regions: Vec<(Region, usize)>,
    /// About the bytes still to come.
    expected: usize,
    /// What its tiles may use.
    pub amx: Option<Amx>,
}

#[derive(Clone, Copy)]
struct Place {
    region: usize,
    start: usize,
}

impl Arena {
    /// All that the matrices take.
    pub fn contents(&self) -> impl Iterator<Item = &[u8]> {
        self.regions.iter().map(|(region, used)| region.get(0..*used))
    }

    /// How many of `count` tiles make a task. Light ones go together, until their work outweighs the handing out of tasks.
    pub fn tiles_a_task(&self, [count, tile_bytes]: [usize; 2], rows: usize, threads: usize) -> usize {
        const TASK_BYTES: usize = 12 << 10;
        if self.amx.is_some() && rows >= squares::LEAST_ROWS {
            return (count / (2 * threads) / 2 * 2).clamp(2, squares::MOST_TILES);
        }
        (TASK_BYTES / (tile_bytes * rows)).clamp(1, 16)
    }

    fn allocate(&mut self, bytes: usize) -> Result<(Place, &mut [u8])> {
        if self.regions.last().is_none_or(|(region, used)| used + bytes > region.len()) {
            let size = (self.expected + self.expected / 16).max(bytes).max(64 << 20);
            self.regions.push((Region::new(size.next_multiple_of(64))?, 0));
        }
        let region = self.regions.len() - 1;
        let place = Place { region, start: self.regions[region].1 };
        self.regions[region].1 += bytes.next_multiple_of(64);
        self.expected = self.expected.saturating_sub(bytes);
        Ok((place, self.regions[place.region].0.get_mut(place.start..place.start + bytes)))
    }

    fn get(&self, place: Place, range: Range<usize>) -> &[u8] {
        self.regions[place.region].0.get(place.start + range.start..place.start + range.end)
    }
}
