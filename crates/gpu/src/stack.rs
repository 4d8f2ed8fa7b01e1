//! Uploads a stack's matrices and arranges them in passes, each of which multiplies one input.
//!
//! Most stacks are one pass. blr takes two: every inner factor with the stack's input, then every outer one. An `up`
//! that cannot share a block with its gate is made by passes of its own beforehand.

use crate::kernel::pack::{self, Packed};
use crate::kernel::{CHUNK_COLUMNS, Layout, TILE_ROWS, Target};
use crate::memory::DeviceMemory;
use lowbeam_codec::Codec;
use lowbeam_plan::stage::{FusedProjections, Projection};
use lowbeam_plan::{Activation, Plan, Remedy, Result, Value, WeightId, ensure};
use rayon::prelude::*;
use std::collections::HashMap;
use std::ops::Range;

/// The experts that are repacked side by side.
const EXPERTS_AT_ONCE: usize = 32;
/// See [`Pass::slices`].
const SLICES: usize = 4;
const SLICED_COLUMNS: usize = 8192;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    Value(Value),
    /// Scratch memory for the products with blr's inner factors.
    Middle,
    /// Scratch memory for the `up` of this projection.
    Up(usize),
}

pub struct Pass {
    /// The stack's own input, which its norm applies to, or [`Place::Middle`].
    pub input: Place,
    pub width: usize,
    /// The width of [`Place::Middle`], if the pass writes there.
    pub middle_width: usize,
    /// The low byte of a matrix's handle is an index into these.
    pub layouts: Vec<Layout>,
    pub parts: Vec<Part>,
}

impl Pass {
    /// Into how many slices one row's product may cut the columns, for the next pass to add up. blr's inner factors
    /// have few rows, so for a wide input each block would otherwise read more of that than of the weights.
    pub fn slices(&self) -> usize {
        let inner = self.parts.iter().all(|part| part.epilogue.out == Place::Middle);
        if inner && self.width >= SLICED_COLUMNS && self.width.is_multiple_of(SLICES * CHUNK_COLUMNS) {
            SLICES
        } else {
            1
        }
    }
}

#[derive(Clone)]
pub struct Part {
    /// Handles or, with a route, the addresses of tables of them. The second is 0 unless the part is a pair.
    pub matrices: [u64; 2],
    /// Several if the experts differ.
    pub variants: Vec<Variant>,
    pub rows: usize,
    pub cols: usize,
    pub first_chunk: usize,
    pub epilogue: Epilogue,
}

/// What one launch can read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Variant {
    /// An index into the pass's layouts.
    pub layout: usize,
    pub paired: bool,
    pub banks: [usize; 2],
}

/// Some rows of an embedding. They are plain f32, with no layout, where repacking would round them.
#[derive(Clone)]
pub struct TablePiece {
    pub address: u64,
    pub layout: Option<Layout>,
    pub rows: Range<usize>,
}

#[derive(Clone, Copy)]
pub struct Epilogue {
    /// The side of the stack whose addends go to the first matrix's product; those of the next go to a second's.
    pub side: Option<usize>,
    pub bias: u64,
    pub activation: Option<Activation>,
    pub times: Option<Place>,
    pub plus: Option<Value>,
    pub out: Place,
    /// The first of the part's columns there, and in `times` and `plus`; and the width of those, unless it is the middle.
    pub column: usize,
    pub stride: usize,
}

impl Epilogue {
    fn plain(out: Place, column: usize, stride: usize) -> Self {
        Self { side: None, bias: 0, activation: None, times: None, plus: None, out, column, stride }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Stored {
    address: u64,
    layout: Layout,
    rows: usize,
    cols: usize,
}

/// A projection's matrices, one for each expert; for blr, those of each inner factor come before the outer one's.
struct Factors {
    inner: Vec<Vec<Stored>>,
    outer: Vec<Stored>,
}

impl Factors {
    fn pairs_with(&self, other: &Factors) -> bool {
        let alike = |(a, b): (&Stored, &Stored)| (a.layout, a.cols) == (b.layout, b.cols);
        self.inner.is_empty() == other.inner.is_empty() && self.outer.iter().zip(&other.outer).all(alike)
    }
}

pub struct Uploader<'a> {
    pub plan: &'a Plan,
    pub target: &'a Target,
    pub memory: &'a mut dyn DeviceMemory,
    pub done: Uploaded,
}

/// What is on the device already, for a tied head, a draft head or a skill to share.
#[derive(Clone, Default)]
pub struct Uploaded {
    /// The factors of each piece of a matrix, by its first row.
    pieces: HashMap<(WeightId, usize), Vec<Stored>>,
    tables: HashMap<WeightId, Vec<TablePiece>>,
}

impl Uploader<'_> {
    /// Runs of a matrix's rows that fit a bank, even at `size` bytes a weight.
    fn pieces(&self, id: WeightId, size: usize) -> Vec<Range<usize>> {
        let matrix = &self.plan.weights()[id.0];
        let tile_bytes = TILE_ROWS * (size * matrix.cols().next_multiple_of(CHUNK_COLUMNS) + 32);
        let most = self
            .memory
            .bank_bytes()
            .map_or(matrix.rows(), |bytes| (bytes / tile_bytes).saturating_sub(1).max(1) * TILE_ROWS);
        (0..matrix.rows()).step_by(most).map(|first| first..matrix.rows().min(first + most)).collect()
    }

    pub fn table(&mut self, id: WeightId) -> Result<Vec<TablePiece>> {
        if let Some(pieces) = self.done.tables.get(&id) {
            return Ok(pieces.clone());
        }
        let whole = &self.plan.weights()[id.0];
        let straddles = whole.codec() == Codec::Q4Block && !whole.cols().is_multiple_of(32);
        let plain = straddles || matches!(whole.codec(), Codec::F32 | Codec::Blr);
        let mut pieces = Vec::new();
        for rows in self.pieces(id, if plain { 4 } else { 2 }) {
            let matrix = whole.slice_rows(rows.clone())?.open()?;
            if plain {
                let mut values = vec![0.0; matrix.rows() * matrix.cols()];
                values.par_chunks_mut(matrix.cols()).enumerate().for_each(|(row, out)| matrix.decode_row(row, out));
                pieces.push(TablePiece {
                    address: self.memory.upload_matrix(bytemuck::cast_slice(&values))?,
                    layout: None,
                    rows,
                });
            } else {
                let stored = self.store(pack::whole(&matrix, whole.codec(), self.target)?)?;
                self.done.pieces.insert((id, rows.start), vec![stored]);
                pieces.push(TablePiece { address: stored.address, layout: Some(stored.layout), rows });
            }
        }
        self.done.tables.insert(id, pieces.clone());
        Ok(pieces)
    }

    pub fn passes(&mut self, stack: &FusedProjections) -> Result<Vec<Pass>> {
        let (mut early, mut main) = (Vec::new(), Vec::new());
        for (index, Projection { weights, bias, activation, up, plus, out }) in stack.projections.iter().enumerate() {
            for rows in self.pieces(weights[0], 2) {
                let plain = |place| Epilogue::plain(place, rows.start, self.plan.shape(*out).width);
                let plain_up = Epilogue { side: Some(2 * index + 1), ..plain(Place::Up(index)) };
                let plain = Epilogue { side: Some(2 * index), ..plain(Place::Value(*out)) };
                let bias = self.memory.floats(bias.as_ref().map(|bias| &bias[rows.clone()]))?;
                let mut epilogue = Epilogue { bias, activation: *activation, plus: *plus, ..plain };
                let mut matrices = vec![self.factors(weights, rows.clone())?];
                match up.as_ref().map(|up| self.factors(up, rows)).transpose()? {
                    Some(up) if up.pairs_with(&matrices[0]) => matrices.push(up),
                    Some(up) => {
                        epilogue.times = Some(Place::Up(index));
                        early.push((vec![up], plain_up));
                    }
                    None => {}
                }
                main.push((matrices, epilogue));
            }
        }
        let mut passes = Vec::new();
        for projections in [early, main] {
            passes.extend(self.arrange(stack, projections)?.into_iter().filter(|pass| !pass.parts.is_empty()));
        }
        Ok(passes)
    }

    fn arrange(&mut self, stack: &FusedProjections, projections: Vec<(Vec<Factors>, Epilogue)>) -> Result<[Pass; 2]> {
        let pass = |input, width| Pass { input, width, middle_width: 0, layouts: Vec::new(), parts: Vec::new() };
        let (mut first, mut second) =
            (pass(Place::Value(stack.x), self.plan.shape(stack.x).width), pass(Place::Middle, 0));
        let routed = stack.route.is_some();
        for (matrices, epilogue) in projections {
            let first_chunk = second.width / CHUNK_COLUMNS;
            for inner in matrices.iter().flat_map(|factors| &factors.inner) {
                self.add(&mut first, routed, &[inner], 0, Epilogue::plain(Place::Middle, second.width, 0))?;
                second.width += inner[0].rows;
            }
            let outer: Vec<&[Stored]> = matrices.iter().map(|factors| &factors.outer[..]).collect();
            match matrices[0].inner.is_empty() {
                true => self.add(&mut first, routed, &outer, 0, epilogue)?,
                false => self.add(&mut second, routed, &outer, first_chunk, epilogue)?,
            }
        }
        first.middle_width = second.width;
        Ok([first, second])
    }

    fn add(
        &mut self,
        pass: &mut Pass,
        routed: bool,
        sides: &[&[Stored]],
        first_chunk: usize,
        epilogue: Epilogue,
    ) -> Result<()> {
        let (Stored { rows, cols, .. }, banked) = (sides[0][0], self.memory.bank_bytes().is_some());
        let mut part = Part { matrices: [0; 2], variants: Vec::new(), rows, cols, first_chunk, epilogue };
        for (side, experts) in sides.iter().enumerate() {
            let mut handles = Vec::new();
            for stored in *experts {
                let index =
                    pass.layouts.iter().position(|&layout| layout == stored.layout).unwrap_or(pass.layouts.len());
                pass.layouts.resize(pass.layouts.len().max(index + 1), stored.layout);
                let bank = |side: usize| {
                    sides
                        .get(side)
                        .filter(|_| banked)
                        .map_or(0, |experts| (experts[handles.len()].address >> 32) as usize)
                };
                part.variants.push(Variant {
                    layout: index,
                    paired: sides.len() > 1,
                    banks: [bank(0), bank(sides.len() - 1)],
                });
                handles.push(stored.address + index as u64);
            }
            part.matrices[side] = if routed { self.memory.upload(bytemuck::cast_slice(&handles))? } else { handles[0] };
        }
        part.variants.sort_unstable();
        part.variants.dedup();
        pass.parts.push(part);
        Ok(())
    }

    fn factors(&mut self, ids: &[WeightId], rows: Range<usize>) -> Result<Factors> {
        let missing: Vec<_> = ids.iter().filter(|&&id| !self.done.pieces.contains_key(&(id, rows.start))).collect();
        let (weights, target) = (self.plan.weights(), self.target);
        for ids in missing.chunks(EXPERTS_AT_ONCE) {
            let repack = |id: &&WeightId| {
                let matrix = weights[id.0].slice_rows(rows.clone())?.open()?;
                let codec = weights[id.0].codec();
                Ok(match pack::low_rank(&matrix, codec, target)? {
                    Some(blr) => blr.inner.into_iter().chain([blr.outer]).collect(),
                    None => vec![pack::whole(&matrix, codec, target)?],
                })
            };
            for (&&id, packed) in ids.iter().zip(ids.par_iter().map(repack).collect::<Result<Vec<_>>>()?) {
                let stored = packed.into_iter().map(|packed| self.store(packed)).collect::<Result<_>>()?;
                self.done.pieces.insert((id, rows.start), stored);
            }
        }
        let experts: Vec<&[Stored]> = ids.iter().map(|&id| &self.done.pieces[&(id, rows.start)][..]).collect();
        let shapes = |factors: &[Stored]| factors.iter().map(|stored| (stored.rows, stored.cols)).collect::<Vec<_>>();
        let alike = experts.iter().all(|factors| shapes(factors) == shapes(experts[0]));
        ensure!(
            alike,
            [Remedy::UseCpu],
            "{} and the experts beside it are not all blr of one rank, as a GPU needs",
            weights[ids[0].0].name()
        );
        let mut inner: Vec<Vec<Stored>> =
            (0..experts[0].len()).map(|i| experts.iter().map(|factors| factors[i]).collect()).collect();
        Ok(Factors { outer: inner.pop().unwrap_or_default(), inner })
    }

    fn store(&mut self, Packed { layout, rows, cols, bytes }: Packed) -> Result<Stored> {
        Ok(Stored { address: self.memory.upload_matrix(&bytes)?, layout, rows, cols })
    }
}
