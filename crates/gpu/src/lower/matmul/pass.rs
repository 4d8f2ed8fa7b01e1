//! What all launches of one pass have in common, and the specs and arguments of its parts.

use super::lora::Lora;
use crate::kernel::args::{ActivationArgs, CountIndex, NormArgs, PartArgs, Parts};
use crate::kernel::{CHUNK_COLUMNS, DeviceProfile, Layout, MAX_PARTS, MatmulSpec, PartShape, Routing, Schedule};
use crate::load::{Buffer, Part, Pass, Variant};
use crate::lower::context::Lowering;
use crate::lower::launch::Scratch;
use crate::lower::transform;
use lowbeam_plan::stage::FusedProjections;
use lowbeam_plan::{Plan, Value};
use std::collections::BTreeSet;

/// A pass, in the bucket that is being lowered.
pub struct PassLowering<'a> {
    pub pass: &'a Pass,
    /// The fields that the specs of all its launches share. It has no parts and no layouts.
    pub common: MatmulSpec,
    /// The address of the input.
    pub x: u64,
    /// The numbers from one row of the input to the next.
    pub x_stride: usize,
    /// The norm of the input. blr's second pass has none, and nor has one whose input another launch transforms.
    pub norm: NormArgs,
    /// The address of the signs of a Hadamard transform that its own kernels apply, or null.
    pub signs: u64,
    /// In a MoE layer, the router's result.
    pub route: Option<Value>,
    pub count_index: CountIndex,
    /// The output rows that read one input row: `top_k` where a token's experts share their input, and otherwise 1.
    pub copies: usize,
}

/// Parts that can share a launch of a kernel that reads one variant.
pub struct Group<'a> {
    pub variant: Variant,
    pub parts: Vec<&'a Part>,
}

impl<'a> PassLowering<'a> {
    /// The pass's input is the sum of `input_summands` rows. Unless it `may_slice`, it leaves one row for each token.
    pub fn new(
        lowering: &mut Lowering,
        fused: &FusedProjections,
        stage_norm: NormArgs,
        pass: &'a Pass,
        has_addends: bool,
        input_summands: usize,
        may_slice: bool,
    ) -> Self {
        let profile = lowering.profile();
        let deterministic = lowering.deterministic;
        let tokens = lowering.tokens(fused.x);
        let routing = fused.route.and_then(|route| routing_of(lowering.plan, route));
        let top_k = routing.map_or(1, |routing| routing.top_k);
        let reads_stage_input = pass.input != Buffer::LowRank;
        let norm = if reads_stage_input && pass.transform.is_none() { stage_norm } else { NormArgs::default() };
        let can_slice = tokens == 1 && !deterministic && routing.is_none() && norm.compiled_kind().is_none();
        let common = MatmulSpec {
            layouts: Vec::new(),
            parts: Vec::new(),
            tokens,
            routing,
            two_inputs: false,
            norm: norm.compiled_kind(),
            activation_mask: 0,
            has_times: false,
            has_plus: false,
            // Where the compiler may round two kernels differently, deterministic steps all take the one with LoRA.
            has_lora: has_addends || (deterministic && !profile.kernels_round_alike),
            exclusive_sm: false,
            deterministic,
            k_segments: 1,
            column_slices: if may_slice && can_slice { column_slices(pass, profile) } else { 1 },
            input_summands,
            conv_taps: 0,
            hadamard_len: 0,
        };
        let experts_share_basis = pass.transform.is_none_or(|transform| !transform.differs_by_expert);
        let experts_share_input =
            reads_stage_input && experts_share_basis && lowering.plan.shape(fused.x).choices.is_none();
        let view = lowering.views.get(fused.x).filter(|view| reads_stage_input && !view.is_reshape());
        let x = match (view, pass.transform) {
            (Some(view), _) => lowering.address(view.x) + (size_of::<f32>() * view.regroup.start) as u64,
            (None, Some(_)) => transform::input_address(lowering, fused),
            (None, None) => buffer_address(lowering, pass.input, tokens * top_k * pass.width),
        };
        let mut this = Self {
            pass,
            common,
            x,
            x_stride: view.map_or(pass.width, |view| view.regroup.x_dim),
            norm,
            signs: 0,
            route: fused.route,
            count_index: lowering.count_index(fused.x),
            copies: if experts_share_input { top_k } else { 1 },
        };
        this.common.k_segments = this.spec(&this.all_parts(), Vec::new()).deterministic_segments(lowering.target);
        this
    }

    /// The same pass with its input's norm and Hadamard transform in its own kernels, if the transform allows that.
    pub fn with_own_hadamard(&self, lowering: &Lowering, fused: &FusedProjections, norm: NormArgs) -> Option<Self> {
        let transform = self.pass.transform?;
        let common =
            MatmulSpec { norm: norm.compiled_kind(), hadamard_len: transform.block_len, ..self.common.clone() };
        Some(Self { common, x: lowering.address(fused.x), norm, signs: transform.signs?, ..*self })
    }

    pub fn all_parts(&self) -> Vec<&'a Part> {
        self.pass.parts.iter().collect()
    }

    /// Sorts the parts by variant. A part whose experts differ is in several groups.
    pub fn groups(&self) -> Vec<Group<'a>> {
        let variants: BTreeSet<Variant> = self.pass.parts.iter().flat_map(|part| &part.variants).copied().collect();
        let mut groups = Vec::new();
        for variant in variants {
            let parts: Vec<&Part> = self.pass.parts.iter().filter(|part| part.variants.contains(&variant)).collect();
            groups.extend(parts.chunks(MAX_PARTS).map(|parts| Group { variant, parts: parts.to_vec() }));
        }
        groups
    }

    /// The spec of a launch of some parts.
    pub fn spec(&self, parts: &[&Part], layouts: Vec<Layout>) -> MatmulSpec {
        let activation_bit = |part: &Part| 1 << ActivationArgs::from(part.epilogue.activation).kind as u32;
        MatmulSpec {
            layouts,
            parts: parts.iter().map(|part| self.part_shape(part)).collect(),
            two_inputs: self.pass.input == Buffer::LowRank && parts.iter().any(|part| part.is_pair()),
            activation_mask: parts.iter().fold(0, |mask, part| mask | activation_bit(part)),
            has_times: parts.iter().any(|part| part.epilogue.times.is_some()),
            has_plus: parts.iter().any(|part| part.epilogue.plus.is_some()),
            ..self.common.clone()
        }
    }

    fn part_shape(&self, part: &Part) -> PartShape {
        let layouts = part.variants.iter().map(|variant| self.pass.layouts[variant.layout]);
        PartShape {
            rows: part.rows,
            cols: part.cols / self.common.column_slices,
            paired: part.is_pair(),
            chunk_bytes: layouts.map(|layout| layout.chunk_bytes()).max().unwrap_or(0),
        }
    }

    /// The arguments of a launch's parts, which take the blocks that its schedule deals them, one part after another.
    pub fn part_args(&self, lowering: &mut Lowering, lora: &Lora, parts: &[&Part], schedule: &Schedule) -> Parts {
        let out_rows = self.common.tokens * self.common.choices();
        let mut args = Parts::default();
        let mut first_block = 0;
        for (index, (part, &blocks)) in parts.iter().zip(&schedule.part_blocks).enumerate() {
            let epilogue = &part.epilogue;
            let stride = if epilogue.out == Buffer::LowRank { self.pass.low_rank_width } else { epilogue.stride };
            let column_offset = (size_of::<f32>() * epilogue.first_column) as u64;
            let mut address = |buffer| buffer_address(lowering, buffer, out_rows * stride) + column_offset;
            let addends = |matrix: usize| {
                let side = epilogue.lora_side.filter(|_| part.matrices[matrix] != 0);
                side.and_then(|side| lora.addends(side + matrix)).map_or(0, |start| start + column_offset)
            };
            args.0[index] = PartArgs {
                matrices: part.matrices,
                addends: [addends(0), addends(1)],
                bias: epilogue.bias,
                times: epilogue.times.map_or(0, &mut address),
                plus: epilogue.plus.map(Buffer::Value).map_or(0, &mut address),
                out: address(epilogue.out),
                rows: part.rows,
                cols: part.cols,
                stride,
                first_chunk: part.first_chunk,
                first_block,
                blocks,
                activation: epilogue.activation.into(),
            };
            first_block += blocks;
        }
        args
    }
}

/// A name for profiles, with the rows of all the launch's matrices and their columns: `gemv 6144x4096`.
pub fn launch_name(kernel: &str, spec: &MatmulSpec) -> String {
    let rows: usize = spec.parts.iter().map(|part| if part.paired { 2 * part.rows } else { part.rows }).sum();
    format!("{kernel} {rows}x{}", spec.parts[0].cols * spec.column_slices)
}

/// The blocks that a launch's parts take together.
pub fn weight_blocks(schedule: &Schedule) -> usize {
    schedule.part_blocks.iter().sum()
}

fn routing_of(plan: &Plan, route: Value) -> Option<Routing> {
    // A row of the route has the experts, and then their weights.
    Some(Routing { experts: plan.expert_count(route)?, top_k: plan.shape(route).width / 2 })
}

/// Split-K for the GEMV of one row: the slices into which it cuts the columns, for the next pass to add up. blr's inner
/// factors have few rows, so without it each block would read more of a wide input than of the weights.
fn column_slices(pass: &Pass, profile: &DeviceProfile) -> usize {
    let slices = profile.gemv_column_slices;
    let has_only_inner_factors = pass.parts.iter().all(|part| part.epilogue.out == Buffer::LowRank);
    let is_wide = pass.width >= profile.min_sliced_cols;
    if has_only_inner_factors && is_wide && pass.width.is_multiple_of(slices * CHUNK_COLUMNS) { slices } else { 1 }
}

/// The address of a buffer that must hold `len` numbers.
fn buffer_address(lowering: &mut Lowering, buffer: Buffer, len: usize) -> u64 {
    match buffer {
        Buffer::Value(value) => lowering.address(value),
        Buffer::LowRank => lowering.scratch_numbers(Scratch::LowRank, len),
        Buffer::Up(index) => lowering.scratch_numbers(Scratch::Up(index), len),
    }
}
