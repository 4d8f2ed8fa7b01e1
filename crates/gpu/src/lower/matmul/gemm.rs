//! Lowers a pass to GEMMs on the tensor cores, or on WGSL's cooperative matrices.
//!
//! `prepare` first normalises the input and writes it in f16, each row to a *slot*. A block of the GEMM takes a block
//! of slots. In a MoE layer the rows are sorted so that each such block has one expert.

use super::lora::Lora;
use super::pass::{Group, PassLowering, launch_name, weight_blocks};
use crate::kernel::args::{GemmArgs, PrepareArgs};
use crate::kernel::{CHUNK_COLUMNS, MatmulSpec, Spec, TILE_ROWS};
use crate::lower::context::Lowering;
use crate::lower::launch::Scratch;
use crate::lower::moe::{self, SortedRows};
use half::f16;
use lowbeam_plan::Result;

/// The size of a slot's scale and output row.
const SLOT_BYTES: usize = 8;

/// The prepared input, which all GEMMs of a pass share.
struct Operand {
    /// The address of the rows.
    rows: u64,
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

fn prepare(lowering: &mut Lowering, pass: &PassLowering) -> Result<Operand> {
    let block_slots = pass.common.slots_per_block(lowering.target);
    let blocks = pass.common.slot_blocks(block_slots);
    let sorted = match pass.route.zip(pass.common.routing) {
        Some((route, routing)) => moe::sort(lowering, route, routing, blocks, block_slots)?,
        None => SortedRows::default(),
    };
    let slot_count = blocks * block_slots;
    let width = pass.pass.width;
    let row_bytes = size_of::<f16>() * width.next_multiple_of(CHUNK_COLUMNS);
    let rows = lowering.scratch(Scratch::GemmOperand, slot_count * row_bytes);
    let slots = lowering.scratch(Scratch::GemmSlots, slot_count * SLOT_BYTES);
    let args = PrepareArgs {
        batch: lowering.batch(),
        x: pass.x,
        sorted: sorted.rows,
        operand: rows,
        slots,
        width,
        count_index: pass.count_index,
        copies: pass.copies,
        norm: pass.norm,
        after_shrink: matches!(lowering.last_spec(), Some(Spec::Shrink { .. })),
    };
    let spec = Spec::Prepare { width, norm: pass.common.norm, deterministic: lowering.deterministic };
    lowering.launch(format!("prepare {width}"), spec, args, |_| [slot_count, 1, 1])?;
    Ok(Operand { rows, slots, sorted, blocks, block_slots })
}

fn launch_gemm(
    lowering: &mut Lowering,
    pass: &PassLowering,
    lora: &Lora,
    operand: &Operand,
    group: &Group,
) -> Result<()> {
    let variant = group.variant;
    // `prepare` has applied the norm.
    let spec = MatmulSpec { norm: None, ..pass.spec(&group.parts, vec![pass.pass.layouts[variant.layout]]) };
    let schedule = lowering.schedule(&Spec::Gemm(spec.clone()))?;

    // With split-K, several blocks share each block of the result. They leave their sums in scratch memory, and the
    // last to finish adds those up.
    let result_blocks = operand.blocks * weight_blocks(&schedule);
    let block_sums = schedule.warps() * schedule.warp_tiles * TILE_ROWS * operand.block_slots;
    let partial_sums = if schedule.splits > 1 || lowering.profile().gemm_sums_in_scratch {
        result_blocks * schedule.splits * schedule.block_segments(&spec) * block_sums
    } else {
        0
    };
    let args = GemmArgs {
        batch: lowering.batch(),
        operand: operand.rows,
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
    let grid = [operand.blocks, weight_blocks(&schedule), schedule.splits];
    lowering.banks = variant.banks;
    lowering.launch(launch_name("gemm", &spec), Spec::Gemm(spec), args, |_| grid)
}
