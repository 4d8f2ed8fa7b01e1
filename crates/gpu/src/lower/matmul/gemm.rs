//! Lowers a pass to GEMMs.
//!
//! `prepare` first normalises the input and writes each row to a *slot*: in f16 for the tensor cores and cooperative
//! matrices, and *plain*, as f32 or integers, for WGSL's other GEMMs. A block of the GEMM takes a block of slots. In a
//! MoE layer the rows are sorted so that each such block has one expert.

use super::lora::Lora;
use super::pass::{Group, PassLowering, launch_name, weight_blocks};
use crate::kernel::args::{GemmArgs, PrepareArgs};
use crate::kernel::{CHUNK_COLUMNS, Layout, MatmulSpec, OperandFormat, Spec, TILE_ROWS, WgslGemm};
use crate::lower::context::Lowering;
use crate::lower::launch::{Scratch, folded_grid};
use crate::lower::moe::{self, SortedRows};
use half::f16;
use lowbeam_plan::Result;

/// The size of a slot's scale and output row.
const SLOT_BYTES: usize = 8;
/// The size of a chunk of activations as 16-bit integers, with a vector of scale and sums for each 32.
const INTEGER_CHUNK_BYTES: usize = 2 * CHUNK_COLUMNS + 4 * 16;

/// The prepared input, which all GEMMs of a pass share.
struct Operand {
    /// The addresses of the rows as floats and as integers. Each is null if no GEMM reads it.
    floats: u64,
    integers: u64,
    /// The address of their scales and output rows.
    slots: u64,
    sorted: SortedRows,
    blocks: usize,
    block_slots: usize,
}

pub fn gemm(lowering: &mut Lowering, pass: &PassLowering, lora: &mut Lora) -> Result<()> {
    let operand = prepare(lowering, pass)?;
    // `prepare` comes between `shrink` and `expand`, so that it can run beside the first.
    lora.expand(lowering)?;
    for group in pass.groups() {
        launch_gemm(lowering, pass, lora, &operand, &group)?;
    }
    Ok(())
}

/// The template of the pass's GEMMs, if they are WGSL.
fn wgsl_gemm(lowering: &Lowering, pass: &PassLowering) -> Option<WgslGemm> {
    lowering.target.wgsl_features().map(|features| pass.common.wgsl_gemm(features))
}

fn operand_format(lowering: &Lowering, pass: &PassLowering) -> OperandFormat {
    wgsl_gemm(lowering, pass).map_or(OperandFormat::Halves, WgslGemm::operand_format)
}

/// Whether the pass's GEMMs of a layout read their operand as integers.
fn reads_integers(lowering: &Lowering, pass: &PassLowering, layout: Layout) -> bool {
    let features = lowering.target.wgsl_features();
    operand_format(lowering, pass) == OperandFormat::Plain
        && features.is_some_and(|features| features.multiplies_integers(layout))
}

fn prepare(lowering: &mut Lowering, pass: &PassLowering) -> Result<Operand> {
    let block_slots = pass.common.slots_per_block(lowering.target);
    let blocks = pass.common.slot_blocks(block_slots);
    let sorted = match pass.route.zip(pass.common.routing) {
        Some((route, routing)) => moe::sort(lowering, route, routing, blocks, block_slots)?,
        None => SortedRows::default(),
    };
    let slot_count = blocks * block_slots;
    let width = pass.pass.width;
    let format = operand_format(lowering, pass);
    let chunks = slot_count * width.div_ceil(CHUNK_COLUMNS);
    let float_bytes = if format == OperandFormat::Plain { size_of::<f32>() } else { size_of::<f16>() };
    let mut floats = 0;
    let mut integers = 0;
    for &layout in &pass.pass.layouts {
        if reads_integers(lowering, pass, layout) {
            integers = lowering.scratch(Scratch::GemmIntegers, chunks * INTEGER_CHUNK_BYTES);
        } else {
            floats = lowering.scratch(Scratch::GemmOperand, chunks * CHUNK_COLUMNS * float_bytes);
        }
    }
    let slots = lowering.scratch(Scratch::GemmSlots, slot_count * SLOT_BYTES);
    let args = PrepareArgs {
        batch: lowering.batch(),
        x: pass.x,
        sorted: sorted.rows,
        operand: floats,
        integers,
        slots,
        slot_count,
        width,
        x_stride: pass.x_stride,
        count_index: pass.count_index,
        copies: pass.copies,
        norm: pass.norm,
        after_shrink: matches!(lowering.last_spec(), Some(Spec::Shrink { .. })),
        signs: pass.signs,
    };
    let MatmulSpec { norm, deterministic, hadamard_len, .. } = pass.common;
    let spec = Spec::Prepare { width, norm, deterministic, format, hadamard_len };
    lowering.launch(format!("prepare {width}"), spec, args, |schedule| folded_grid(slot_count / schedule.teams()))?;
    Ok(Operand { floats, integers, slots, sorted, blocks, block_slots })
}

fn launch_gemm(
    lowering: &mut Lowering,
    pass: &PassLowering,
    lora: &Lora,
    operand: &Operand,
    group: &Group,
) -> Result<()> {
    let variant = group.variant;
    let layout = pass.pass.layouts[variant.layout];
    // `prepare` has applied the norm, and any Hadamard transform.
    let spec = MatmulSpec { norm: None, hadamard_len: 0, ..pass.spec(&group.parts, vec![layout]) };
    let schedule = lowering.schedule(&Spec::Gemm(spec.clone()))?;

    // With CUDA's split-K, several blocks share each block of the result. They leave their sums in scratch memory, and
    // the last to finish adds those up. The sums of WGSL's wide GEMM on cooperative matrices always pass through there.
    let (has_partial_sums, split_blocks) = match wgsl_gemm(lowering, pass) {
        Some(template) => (template == WgslGemm::Matrices, 1),
        None => (schedule.splits > 1, schedule.splits),
    };
    let result_blocks = operand.blocks * weight_blocks(&schedule);
    let block_sums = schedule.warps() * schedule.warp_tiles * TILE_ROWS * operand.block_slots;
    let partial_sums =
        if has_partial_sums { result_blocks * split_blocks * schedule.block_segments(&spec) * block_sums } else { 0 };
    let args = GemmArgs {
        batch: lowering.batch(),
        operand: if reads_integers(lowering, pass, layout) { operand.integers } else { operand.floats },
        slots: operand.slots,
        experts: operand.sorted.experts,
        partials: lowering.scratch_numbers(Scratch::Partials, partial_sums),
        counters: lowering.scratch_numbers(Scratch::Counters, result_blocks),
        slot_count: operand.blocks * operand.block_slots,
        count_index: pass.count_index,
        layout_index: variant.layout,
        first_bank: variant.banks[0],
        second_bank: variant.banks[1],
        width: pass.pass.width,
        parts: pass.part_args(lowering, lora, &group.parts, &schedule),
    };
    let grid = [operand.blocks, weight_blocks(&schedule), split_blocks];
    lowering.banks = variant.banks;
    lowering.launch(launch_name("gemm", &spec), Spec::Gemm(spec), args, |_| grid)
}
