//! Arranges the matrices of fused projections in *passes*, each of which multiplies one input.
//!
//! Most stages are one pass: Q, K and V are three *parts* of it, and the gate and the up of SwiGLU are one part, a
//! *pair*. There are three exceptions:
//!
//! - blr takes two passes. The first multiplies the stage's input by every inner factor, and the second multiplies
//!   those results by the outer factors.
//! - An up that cannot pair with its gate, as when their codecs differ, is computed beforehand by passes of its own.
//! - Matrices that are stored in different bases take different inputs, and so have passes of their own.

use super::memory::bank_of;
use super::transform::DeviceTransform;
use super::weights::{DeviceMatrix, Factors, Uploader};
use crate::kernel::{CHUNK_COLUMNS, Layout};
use lowbeam_plan::stage::FusedProjections;
use lowbeam_plan::{Activation, Result, Value};

/// Activations that a pass reads or writes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Buffer {
    Value(Value),
    /// Scratch memory for the results of all blr's inner factors, side by side.
    LowRank,
    /// Scratch memory for the unpaired up of the projection with this index.
    Up(usize),
}

/// Matmuls of one input.
#[derive(Clone)]
pub struct Pass {
    /// This is the stage's own input, to which its norm applies, or [`Buffer::LowRank`].
    pub input: Buffer,
    /// This takes the stage's input to the stored basis of the matrices, after the norm.
    pub transform: Option<DeviceTransform>,
    /// The numbers in a row of the input.
    pub width: usize,
    /// The numbers in a row of [`Buffer::LowRank`], if the pass writes there.
    pub low_rank_width: usize,
    /// The distinct layouts of its matrices.
    pub layouts: Vec<Layout>,
    pub parts: Vec<Part>,
}

/// One matrix of a pass, or a pair of them. A matrix that is cut to fit the banks makes a part for each piece.
#[derive(Clone)]
pub struct Part {
    /// The handle of each matrix: its address, with an index into [`Pass::layouts`] in the low byte. In a MoE layer
    /// each is the address of a table with a handle for each expert. The second is 0 unless the part is a pair.
    pub matrices: [u64; 2],
    /// It has several if its experts differ.
    pub variants: Vec<Variant>,
    pub rows: usize,
    pub cols: usize,
    /// The chunk of the pass's input at which its own columns begin.
    pub first_chunk: usize,
    pub epilogue: Epilogue,
}

/// What matrices must have in common to share a launch of a GEMM, or of a GEMV that is compiled for one layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Variant {
    /// An index into [`Pass::layouts`].
    pub layout: usize,
    pub paired: bool,
    /// The bank of each matrix of a pair. A single matrix gives its bank twice. Both are 0 if there are no banks.
    pub banks: [usize; 2],
}

/// What becomes of a part's result `y`: `out = activation(y + bias) · times + plus`. In a pair, the second matrix's
/// result takes the place of `times`.
#[derive(Clone, Copy)]
pub struct Epilogue {
    /// The index among the stage's [weight lists](FusedProjections::weight_lists) whose LoRA adapters add to `y`. Those
    /// of the next list add to the second matrix's result. blr's inner factors have none.
    pub lora_side: Option<usize>,
    pub bias: u64,
    pub activation: Option<Activation>,
    pub times: Option<Buffer>,
    pub plus: Option<Value>,
    pub out: Buffer,
    /// Where the part's results begin within a row of `out`, `times` and `plus`.
    pub first_column: usize,
    /// The numbers in a row of those. For [`Buffer::LowRank`], [`Pass::low_rank_width`] holds in its place.
    pub stride: usize,
}

impl Pass {
    fn new(input: Buffer, width: usize) -> Self {
        Self { input, transform: None, width, low_rank_width: 0, layouts: Vec::new(), parts: Vec::new() }
    }

    /// The index of a layout, which is added if it is new.
    fn layout_index(&mut self, layout: Layout) -> usize {
        self.layouts.iter().position(|&known| known == layout).unwrap_or_else(|| {
            self.layouts.push(layout);
            self.layouts.len() - 1
        })
    }
}

impl Part {
    pub fn is_pair(&self) -> bool {
        self.matrices[1] != 0
    }
}

impl Epilogue {
    /// One that only stores the result.
    fn store(out: Buffer, first_column: usize, stride: usize) -> Self {
        Self { lora_side: None, bias: 0, activation: None, times: None, plus: None, out, first_column, stride }
    }
}

/// A piece of a projection that is on the device, and not yet in a pass.
struct Matmul {
    /// The factors of one matrix, or of each of a pair.
    sides: Vec<Factors>,
    epilogue: Epilogue,
}

/// Uploads a stage's matrices and biases, and returns its passes in the order in which they must run.
pub fn load_passes(uploader: &mut Uploader, fused: &FusedProjections) -> Result<Vec<Pass>> {
    let mut offloaded = uploader.uploaded.offloaded_passes.iter();
    if let Some((_, passes)) = offloaded.find(|(projections, _)| *projections == fused.projections) {
        return Ok(passes.clone());
    }
    let mut unpaired_ups = Vec::new();
    let mut matmuls = Vec::new();
    for (index, projection) in fused.projections.iter().enumerate() {
        let stride = uploader.plan.shape(projection.out).width;
        for rows in uploader.row_pieces(projection.weights[0], size_of::<half::f16>()) {
            let bias = projection.bias.as_ref().map(|bias| &bias[rows.clone()]);
            let mut epilogue = Epilogue {
                lora_side: Some(2 * index),
                bias: uploader.memory.upload_floats(bias)?,
                activation: projection.activation,
                plus: projection.plus,
                ..Epilogue::store(Buffer::Value(projection.out), rows.start, stride)
            };
            let mut sides = vec![uploader.factors(&projection.weights, rows.clone())?];
            if let Some(up) = &projection.up {
                let up = uploader.factors(up, rows.clone())?;
                if up.pairs_with(&sides[0]) {
                    sides.push(up);
                } else {
                    epilogue.times = Some(Buffer::Up(index));
                    let store_up = Epilogue::store(Buffer::Up(index), rows.start, stride);
                    let up_epilogue = Epilogue { lora_side: Some(2 * index + 1), ..store_up };
                    unpaired_ups.push(Matmul { sides: vec![up], epilogue: up_epilogue });
                }
            }
            matmuls.push(Matmul { sides, epilogue });
        }
    }
    let mut passes = Vec::new();
    for matmuls in group_by_transform(unpaired_ups).into_iter().chain(group_by_transform(matmuls)) {
        passes.extend(arrange(uploader, fused, matmuls)?);
    }
    passes.retain(|pass| !pass.parts.is_empty());
    Ok(passes)
}

/// The group of the first matmul comes last, since a convolution of its result may join the last launch.
fn group_by_transform(matmuls: Vec<Matmul>) -> Vec<Vec<Matmul>> {
    let mut groups: Vec<Vec<Matmul>> = Vec::new();
    for matmul in matmuls {
        match groups.iter_mut().find(|group| group[0].sides[0].transform == matmul.sides[0].transform) {
            Some(group) => group.push(matmul),
            None => groups.insert(0, vec![matmul]),
        }
    }
    groups
}

/// For matmuls with one transform, returns the pass over the stage's input and that of blr's outer factors. The second
/// may have no parts.
fn arrange(uploader: &mut Uploader, fused: &FusedProjections, matmuls: Vec<Matmul>) -> Result<[Pass; 2]> {
    let mut first = Pass::new(Buffer::Value(fused.x), uploader.plan.shape(fused.x).width);
    first.transform = matmuls[0].sides[0].transform;
    let mut second = Pass::new(Buffer::LowRank, 0);
    let is_moe = fused.route.is_some();
    for Matmul { sides, epilogue } in matmuls {
        let outer: Vec<&[DeviceMatrix]> = sides.iter().map(|factors| &factors.outer[..]).collect();
        if sides[0].inner.is_empty() {
            add_part(uploader, &mut first, is_moe, &outer, 0, epilogue)?;
            continue;
        }
        let first_chunk = second.width / CHUNK_COLUMNS;
        for inner in sides.iter().flat_map(|factors| &factors.inner) {
            add_part(uploader, &mut first, is_moe, &[inner], 0, Epilogue::store(Buffer::LowRank, second.width, 0))?;
            second.width += inner[0].rows;
        }
        add_part(uploader, &mut second, is_moe, &outer, first_chunk, epilogue)?;
    }
    first.low_rank_width = second.width;
    Ok([first, second])
}

/// `sides` has the experts of one matrix, or of each of a pair. In a MoE layer this uploads their tables of handles.
fn add_part(
    uploader: &mut Uploader,
    pass: &mut Pass,
    is_moe: bool,
    sides: &[&[DeviceMatrix]],
    first_chunk: usize,
    epilogue: Epilogue,
) -> Result<()> {
    let has_banks = uploader.memory.bank_bytes().is_some();
    let bank = |side: usize, expert: usize| if has_banks { bank_of(sides[side][expert].address) } else { 0 };
    let mut matrices = [0; 2];
    let mut variants = Vec::new();
    for (side, experts) in sides.iter().enumerate() {
        let mut handles = Vec::new();
        for (expert, matrix) in experts.iter().enumerate() {
            let layout = pass.layout_index(matrix.layout);
            let banks = [bank(0, expert), bank(sides.len() - 1, expert)];
            variants.push(Variant { layout, paired: sides.len() > 1, banks });
            handles.push(matrix.address + layout as u64);
        }
        matrices[side] = if is_moe { uploader.memory.upload(bytemuck::cast_slice(&handles))? } else { handles[0] };
    }
    variants.sort_unstable();
    variants.dedup();
    let DeviceMatrix { rows, cols, .. } = sides[0][0];
    pass.parts.push(Part { matrices, variants, rows, cols, first_chunk, epilogue });
    Ok(())
}
