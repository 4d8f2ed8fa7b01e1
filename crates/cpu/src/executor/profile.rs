//! The timing of stages.

use lowbeam_plan::stage::{Projection, Stage};
use lowbeam_plan::{Interval, Plan};
use std::time::Instant;

/// A profile that is being recorded.
pub struct Profile {
    origin: Instant,
    pub intervals: Vec<Interval>,
}

impl Profile {
    pub fn start() -> Self {
        Self { origin: Instant::now(), intervals: Vec::new() }
    }

    /// Notes that a stage has run from `began` until now.
    pub fn record(&mut self, plan: &Plan, stage: &Stage, began: Instant) {
        let seconds = began.elapsed().as_secs_f64();
        let start = (began - self.origin).as_secs_f64();
        self.intervals.push(Interval { name: stage_name(plan, stage), lane: String::new(), start, seconds });
    }
}

/// What a profile calls a stage. Projections are named by the shape of all their matrices together.
fn stage_name(plan: &Plan, stage: &Stage) -> String {
    let name = match stage {
        Stage::Projections(fused) => {
            let matrix_rows = |projection: &Projection| {
                let matrices = if projection.up.is_some() { 2 } else { 1 };
                matrices * plan.shape(projection.out).width
            };
            let rows: usize = fused.projections.iter().map(matrix_rows).sum();
            let kind = if fused.route.is_some() { "experts" } else { "linear" };
            return format!("{kind} {rows}x{}", plan.shape(fused.x).width);
        }
        Stage::Input { .. } => "input",
        Stage::Rope { .. } => "rope",
        Stage::Embed { .. } | Stage::NgramEmbed { .. } | Stage::ImageFeatures { .. } => "embed",
        Stage::Spread(_) | Stage::Mix { .. } | Stage::StreamNorm { .. } | Stage::StreamGate { .. } => "streams",
        Stage::SelectBlocks { .. } => "indexer",
        Stage::Elementwise(_) => "elementwise",
        Stage::Attention(_) => "attention",
        Stage::Conv { .. } => "convolution",
        Stage::Delta(stage) => stage.delta.name(),
        Stage::Slice { .. } => "slice",
        Stage::Regroup { .. } | Stage::HeadRoute { .. } => "heads",
        Stage::Route { .. } => "route",
        Stage::ExpertEpilogue(_) => "expert epilogue",
        Stage::Combine { .. } => "combine",
        Stage::Gather { .. } | Stage::MtpHidden { .. } => "gather",
    };
    name.into()
}
