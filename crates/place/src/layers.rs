//! A plan's stages in the units that are placed: the embedding, each layer, and the head with any draft head.

use crate::flow::Flow;
use lowbeam_plan::stage::Stage;
use lowbeam_plan::{Backend, Plan, Section, State, WeightId};

/// What a stage belongs to.
#[derive(Clone, Copy, PartialEq)]
pub struct Unit {
    /// 0 for the embedding, then the layers from 1, and last the head.
    pub number: usize,
    /// Whether it is among its layer's routed experts.
    pub experts: bool,
}

pub struct Layers {
    pub count: usize,
    /// By stage.
    pub units: Vec<Unit>,
}

impl Layers {
    pub fn new(plan: &Plan, flow: &Flow) -> Self {
        let count = plan.layer_count();
        let unit = |stage: &Stage| {
            let routed = matches!(stage, Stage::Combine { .. })
                || matches!(stage, Stage::Projections(projections) if projections.route.is_some());
            match plan.section(stage.outputs()[0]) {
                Section::Embedding => Unit { number: 0, experts: false },
                Section::Layer(layer) => Unit { number: layer + 1, experts: routed },
                Section::LmHead | Section::MtpHead => Unit { number: count + 1, experts: false },
            }
        };
        Self { count, units: flow.stages.iter().map(unit).collect() }
    }

    /// For each unit, about the bytes that a device needs for all but its experts, and for those.
    pub fn bytes(&self, plan: &Plan, flow: &Flow, device: &dyn Backend, cache_tokens: usize) -> Vec<[usize; 2]> {
        let mut bytes = vec![[0; 2]; self.count + 2];
        for (stage, unit) in flow.stages.iter().zip(&self.units) {
            let weights = weight_bytes(plan, std::slice::from_ref(stage), device);
            bytes[unit.number][usize::from(unit.experts)] += weights + cache_bytes(plan, stage, cache_tokens);
        }
        bytes
    }

    /// What the stages that pass a test belong to, in words.
    pub fn describe(&self, is_own: impl Fn(usize) -> bool) -> String {
        let numbers = |experts: bool| {
            let own = self.units.iter().enumerate().filter(|&(at, unit)| is_own(at) && unit.experts == experts);
            own.map(|(_, unit)| unit.number).collect::<Vec<_>>()
        };
        let span = |numbers: &[usize]| match numbers {
            [] => None,
            [first, .., last] if first < last => Some(format!("layers {} to {}", first - 1, last - 1)),
            [only, ..] => Some(format!("layer {}", only - 1)),
        };
        let [all, mut experts] = [numbers(false), numbers(true)];
        let layers: Vec<_> = all.iter().copied().filter(|number| (1..=self.count).contains(number)).collect();
        experts.retain(|number| !layers.contains(number));
        let parts = [
            all.contains(&0).then(|| "the embedding".into()),
            span(&layers),
            span(&experts).map(|span| format!("the experts of {span}")),
            all.contains(&(self.count + 1)).then(|| "the head".into()),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }
}

pub fn weights_of(stage: &Stage) -> impl Iterator<Item = WeightId> {
    let ids = match stage {
        Stage::Embed { table, .. } => vec![*table],
        Stage::Projections(stack) => stack.weight_lists().flatten().copied().collect(),
        _ => Vec::new(),
    };
    ids.into_iter()
}

/// A matrix counts for each stage that uses it.
pub fn weight_bytes(plan: &Plan, stages: &[Stage], device: &dyn Backend) -> usize {
    stages.iter().flat_map(weights_of).map(|id| device.weight_bytes(&plan.weights()[id.0])).sum()
}

/// For one sequence of so many tokens and its snapshots, with a quarter more for what else shares that room.
fn cache_bytes(plan: &Plan, stage: &Stage, tokens: usize) -> usize {
    const STATES: usize = 12;
    let bytes = match plan.state_of(stage) {
        Some(state @ State::KvCache(cache)) => {
            let positions = cache.window.map_or(tokens, |window| 4 * window.min(tokens));
            positions * state.number_count() * if plan.has_int8_kv_cache() { 1 } else { 2 }
        }
        Some(state @ (State::ConvHistory { .. } | State::LinearAttention { .. })) => {
            STATES * size_of::<f32>() * state.number_count()
        }
        None => 0,
    };
    bytes + bytes / 4
}
