//! Lowers what a MoE layer does around its experts' matmuls: routing, sorting rows by expert, and the weighted sum.

use super::context::Lowering;
use super::launch::Scratch;
use crate::kernel::args::{CombineArgs, RouteArgs, SortArgs};
use crate::kernel::{Routing, Spec};
use crate::load::LoadedStage;
use lowbeam_plan::{Result, Route, Value};

/// Chooses each token's top-k experts.
pub fn route(lowering: &mut Lowering, loaded: &LoadedStage, scores: Value, route: &Route, out: Value) -> Result<()> {
    let tokens = lowering.tokens(out);
    let args = RouteArgs {
        batch: lowering.batch(),
        scores: lowering.address(scores),
        bias: loaded.bias,
        expert_scales: loaded.expert_scales,
        out: lowering.address(out),
        top_k: route.top_k,
        count_index: lowering.count_index(out),
        sigmoid: route.sigmoid,
        renormalize: route.normalize,
        scale: route.scale,
    };
    let spec = Spec::Route { experts: lowering.model.plan.shape(scores).width, groups: route.groups };
    lowering.launch("route", spec, args, |schedule| [tokens.div_ceil(schedule.tokens), 1, 1])
}

/// The addresses of what [`sort`] writes. Both are null outside a MoE layer.
#[derive(Clone, Copy, Default)]
pub struct SortedRows {
    /// The output row of each slot.
    pub rows: u64,
    /// The expert of each block of slots.
    pub experts: u64,
}

/// Groups the rows by expert in `blocks` blocks of `block_slots` slots, for a grouped GEMM. The later GEMMs of a layer
/// find the rows sorted already, and launch nothing.
pub fn sort(
    lowering: &mut Lowering,
    route: Value,
    routing: Routing,
    blocks: usize,
    block_slots: usize,
) -> Result<SortedRows> {
    let sorted = SortedRows {
        rows: lowering.scratch_numbers(Scratch::SortedRows, blocks * block_slots),
        experts: lowering.scratch_numbers(Scratch::BlockExperts, blocks),
    };
    if lowering.sorted_for == Some((route, block_slots)) {
        return Ok(sorted);
    }
    lowering.sorted_for = Some((route, block_slots));
    let args = SortArgs {
        batch: lowering.batch(),
        route: lowering.address(route),
        sorted: sorted.rows,
        experts: sorted.experts,
        top_k: routing.top_k,
        count_index: lowering.count_index(route),
        expert_count: routing.experts,
        block_slots,
        blocks,
    };
    lowering.launch("sort", Spec::Sort { experts: routing.experts }, args, |schedule| [schedule.splits, 1, 1])?;
    Ok(sorted)
}

/// Sums the results of each token's experts by their weights, and adds the residual.
pub fn combine(lowering: &mut Lowering, x: Value, route: Value, plus: Option<Value>, out: Value) -> Result<()> {
    let tokens = lowering.tokens(out);
    let width = lowering.plan.shape(out).width;
    let args = CombineArgs {
        batch: lowering.batch(),
        x: lowering.address(x),
        route: lowering.address(route),
        plus: lowering.address_or_null(plus),
        out: lowering.address(out),
        width,
        // A row of the route has the experts, and then their weights.
        top_k: lowering.model.plan.shape(route).width / 2,
        count_index: lowering.count_index(out),
    };
    lowering.launch("combine", Spec::Combine, args, |schedule| [tokens, width.div_ceil(schedule.threads), 1])
}
