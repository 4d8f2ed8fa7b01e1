//! Uploads a stack's matrices and arranges them in passes, each of which multiplies one input.
//!
//! Most stacks are one pass. blr takes two: every inner factor with the stack's input, then every outer one. An `up`
//! that cannot share a block with its gate is made by passes of its own beforehand.

use crate::memory::Memory;
use lowbeam_codec::{Codec, Form, Matrix};
use lowbeam_kernels::pack::{self, Packed};
use lowbeam_kernels::{CHUNK_COLUMNS, Layout};
use lowbeam_plan::stage::{Projection, Stack};
use lowbeam_plan::{Activation, Plan, Result, Value, WeightId, ensure};
use rayon::prelude::*;
use std::collections::HashMap;

/// The experts that are repacked side by side.
const EXPERTS_AT_ONCE: usize = 32;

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

#[derive(Clone)]
pub struct Part {
    /// Handles or, with a route, the addresses of tables of them. The second is 0 unless the part is a pair.
    pub matrices: [u64; 2],
    /// Indices into the pass's layouts: several if the experts differ.
    pub layouts: Vec<usize>,
    pub rows: usize,
    pub cols: usize,
    pub first_chunk: usize,
    pub epilogue: Epilogue,
}

#[derive(Clone, Copy)]
pub struct Epilogue {
    pub bias: u64,
    pub activation: Option<Activation>,
    pub times: Option<Place>,
    pub plus: Option<Value>,
    pub out: Place,
    /// The first of the part's columns there.
    pub column: usize,
}

impl Epilogue {
    fn plain(out: Place, column: usize) -> Self {
        Self { bias: 0, activation: None, times: None, plus: None, out, column }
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
    plan: &'a Plan,
    pub memory: &'a mut dyn Memory,
    /// Embeddings, which a tied head shares.
    tables: HashMap<WeightId, Stored>,
}

impl<'a> Uploader<'a> {
    pub fn new(plan: &'a Plan, memory: &'a mut dyn Memory) -> Self {
        Self { plan, memory, tables: HashMap::new() }
    }

    /// A table stays f32, with no layout, where repacking would round it.
    pub fn table(&mut self, id: WeightId) -> Result<(u64, Option<Layout>)> {
        let matrix = self.plan.weights()[id.0].open()?;
        let packed = (!matches!(matrix.form(), Form::Float(Codec::F32))).then(|| pack::whole(&matrix));
        if let Some(packed) =
            packed.filter(|packed| packed.layout != Layout::FLOATS || matches!(matrix.form(), Form::Float(_)))
        {
            let stored = self.store(packed)?;
            self.tables.insert(id, stored);
            return Ok((stored.address, Some(stored.layout)));
        }
        let mut values = vec![0.0; matrix.rows() * matrix.cols()];
        values.par_chunks_mut(matrix.cols()).enumerate().for_each(|(row, out)| matrix.decode_row(row, out));
        Ok((self.memory.floats(Some(&values))?, None))
    }

    pub fn passes(&mut self, stack: &Stack) -> Result<Vec<Pass>> {
        let (mut early, mut main) = (Vec::new(), Vec::new());
        for (index, Projection { weights, bias, activation, up, plus, out }) in stack.projections.iter().enumerate() {
            let bias = self.memory.floats(bias.as_deref())?;
            let mut epilogue =
                Epilogue { bias, activation: *activation, plus: *plus, ..Epilogue::plain(Place::Value(*out), 0) };
            let mut matrices = vec![self.factors(weights)?];
            match up.as_ref().map(|up| self.factors(up)).transpose()? {
                Some(up) if up.pairs_with(&matrices[0]) => matrices.push(up),
                Some(up) => {
                    epilogue.times = Some(Place::Up(index));
                    early.push((vec![up], Epilogue::plain(Place::Up(index), 0)));
                }
                None => {}
            }
            main.push((matrices, epilogue));
        }
        let mut passes = Vec::new();
        for projections in [early, main] {
            passes.extend(self.arrange(stack, projections)?.into_iter().filter(|pass| !pass.parts.is_empty()));
        }
        Ok(passes)
    }

    fn arrange(&mut self, stack: &Stack, projections: Vec<(Vec<Factors>, Epilogue)>) -> Result<[Pass; 2]> {
        let pass = |input, width| Pass { input, width, middle_width: 0, layouts: Vec::new(), parts: Vec::new() };
        let (mut first, mut second) =
            (pass(Place::Value(stack.x), self.plan.shape(stack.x).width), pass(Place::Middle, 0));
        let routed = stack.route.is_some();
        for (matrices, epilogue) in projections {
            let first_chunk = second.width / CHUNK_COLUMNS;
            for inner in matrices.iter().flat_map(|factors| &factors.inner) {
                self.add(&mut first, routed, &[inner], 0, Epilogue::plain(Place::Middle, second.width))?;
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
        let Stored { rows, cols, .. } = sides[0][0];
        let mut part = Part { matrices: [0; 2], layouts: Vec::new(), rows, cols, first_chunk, epilogue };
        for (side, experts) in sides.iter().enumerate() {
            let mut handles = Vec::new();
            for stored in *experts {
                let index =
                    pass.layouts.iter().position(|&layout| layout == stored.layout).unwrap_or(pass.layouts.len());
                pass.layouts.resize(pass.layouts.len().max(index + 1), stored.layout);
                part.layouts.push(index);
                handles.push(stored.address + index as u64);
            }
            part.matrices[side] = if routed { self.memory.upload(bytemuck::cast_slice(&handles))? } else { handles[0] };
        }
        part.layouts.sort_unstable();
        part.layouts.dedup();
        pass.parts.push(part);
        Ok(())
    }

    fn factors(&mut self, ids: &[WeightId]) -> Result<Factors> {
        if let Some(&stored) = self.tables.get(&ids[0]).filter(|_| ids.len() == 1) {
            return Ok(Factors { inner: Vec::new(), outer: vec![stored] });
        }
        let matrices: Vec<&Matrix> = ids.iter().map(|id| &self.plan.weights()[id.0]).collect();
        let mut experts: Vec<Vec<Stored>> = Vec::new();
        for matrices in matrices.chunks(EXPERTS_AT_ONCE) {
            let repack = |matrix: &&Matrix| {
                let matrix = matrix.open()?;
                Ok(pack::low_rank(&matrix).map_or_else(
                    || vec![pack::whole(&matrix)],
                    |blr| blr.inner.into_iter().chain([blr.outer]).collect(),
                ))
            };
            for packed in matrices.par_iter().map(repack).collect::<Result<Vec<_>>>()? {
                experts.push(packed.into_iter().map(|packed| self.store(packed)).collect::<Result<_>>()?);
            }
        }
        let shapes = |factors: &[Stored]| factors.iter().map(|stored| (stored.rows, stored.cols)).collect::<Vec<_>>();
        let alike = experts.iter().all(|factors| shapes(factors) == shapes(&experts[0]));
        ensure!(
            alike,
            "{} and the experts beside it are not all blr of one rank, as CUDA needs: use --device cpu",
            matrices[0].name()
        );
        let mut inner: Vec<Vec<Stored>> =
            (0..experts[0].len()).map(|i| experts.iter().map(|factors| factors[i]).collect()).collect();
        Ok(Factors { outer: inner.pop().unwrap_or_default(), inner })
    }

    fn store(&mut self, Packed { layout, rows, cols, bytes }: Packed) -> Result<Stored> {
        Ok(Stored { address: self.memory.upload(&bytes)?, layout, rows, cols })
    }
}
