//! The mixture of experts (MoE): a router, gated experts, and perhaps a shared expert that every token uses.

use super::mlp::{MlpArgs, mlp};
use crate::Result;
use crate::builder::ModelBuilder;
use crate::limits::{MAX_EXPERTS, MAX_WIDTH};
use crate::weights::{Channels, ExpertNames, MatrixSpec, Name, Projection, VectorKind};
use lowbeam_plan::{Activation, Route, Value, WeightRole};

pub const ROUTER: Name = Name::new("{layer}.mlp.gate.weight", "{layer}.ffn_gate_inp.weight");
pub const ROUTER_BIAS: Name = Name::new("{layer}.mlp.expert_bias", "{layer}.exp_probs_b.bias");

// GGUF always packs its experts, so a single expert's name there only says what a file without them lacks. The
// `switch_mlp` names are MLX's.
pub const GATE_EXPERTS: ExpertNames = ExpertNames {
    single: Name::new("{layer}.mlp.experts.{expert}.gate_proj.weight", "{layer}.ffn_gate_exps.weight"),
    packed: &[Name::new("{layer}.mlp.switch_mlp.gate_proj.weight", "{layer}.ffn_gate_exps.weight")],
};
pub const UP_EXPERTS: ExpertNames = ExpertNames {
    single: Name::new("{layer}.mlp.experts.{expert}.up_proj.weight", "{layer}.ffn_up_exps.weight"),
    packed: &[Name::new("{layer}.mlp.switch_mlp.up_proj.weight", "{layer}.ffn_up_exps.weight")],
};
pub const DOWN_EXPERTS: ExpertNames = ExpertNames {
    single: Name::new("{layer}.mlp.experts.{expert}.down_proj.weight", "{layer}.ffn_down_exps.weight"),
    packed: &[
        Name::new("{layer}.mlp.experts.down_proj", "{layer}.ffn_down_exps.weight"),
        Name::hf_only("{layer}.mlp.switch_mlp.down_proj.weight"),
    ],
};
const GATE_UP_EXPERTS: Name = Name::new("{layer}.mlp.experts.gate_up_proj", "{layer}.ffn_gate_up_exps.weight");

const SHARED_GATE_PROJ: Name = Name::new("{layer}.mlp.shared_expert.gate_proj.weight", "{layer}.ffn_gate_shexp.weight");
pub const SHARED_UP_PROJ: Name = Name::new("{layer}.mlp.shared_expert.up_proj.weight", "{layer}.ffn_up_shexp.weight");
pub const SHARED_DOWN_PROJ: Name =
    Name::new("{layer}.mlp.shared_expert.down_proj.weight", "{layer}.ffn_down_shexp.weight");
pub const SHARED_EXPERT_GATE: Name =
    Name::new("{layer}.mlp.shared_expert_gate.weight", "{layer}.ffn_gate_inp_shexp.weight");

#[derive(Clone)]
pub struct MoeArgs {
    /// The number of experts. Without it, each layer has as many as its router scores.
    pub experts: Option<usize>,
    /// An expert's intermediate size. Without it, each layer has that of its tensors.
    pub width: Option<usize>,
    pub activation: Activation,
    /// The routing, less its bias, which is a tensor.
    pub route: Route,
    pub has_router_bias: bool,
    pub shared_expert: Option<SharedExpertArgs>,
}

#[derive(Clone, Copy)]
pub struct SharedExpertArgs {
    /// Its intermediate size. Without it, each layer has that of its tensors.
    pub width: Option<usize>,
    pub bias: bool,
    /// Whether its result is weighted by the sigmoid of a projection to one number.
    pub is_gated: bool,
}

impl MoeArgs {
    /// A softmax router over SwiGLU experts, whose number and width the tensors give.
    pub fn new(top_k: usize, normalize: bool) -> Self {
        Self {
            experts: None,
            width: None,
            activation: Activation::Silu,
            route: Route { normalize, ..Route::softmax(top_k) },
            has_router_bias: false,
            shared_expert: None,
        }
    }

    /// Makes the experts' weights the sigmoids of their scores, and chooses by those plus a stored bias.
    pub fn with_sigmoid_router(self) -> Self {
        Self { route: Route { sigmoid: true, ..self.route }, has_router_bias: true, ..self }
    }
}

impl SharedExpertArgs {
    /// One whose result is simply added.
    pub fn ungated(width: Option<usize>) -> Self {
        Self { width, bias: false, is_gated: false }
    }
}

/// The MoE if a layer has one, and otherwise the dense network.
pub fn moe_or_mlp(model: &mut ModelBuilder, x: Value, sparse: Option<&MoeArgs>, dense: &MlpArgs) -> Result<Value> {
    match sparse {
        Some(args) => moe(model, x, args),
        None => mlp(model, x, dense),
    }
}

pub fn moe(model: &mut ModelBuilder, x: Value, args: &MoeArgs) -> Result<Value> {
    let scores = router_scores(model, x, args)?;
    let shared = args.shared_expert.map(|shared| shared_expert(model, x, shared, args.activation)).transpose()?;
    let count = model.plan.shape(scores).width;
    let route = route(model, scores, args)?;
    let y = routed_experts(model, x, route, count, args)?;
    match shared {
        Some(shared) => model.plan.add(y, shared),
        None => Ok(y),
    }
}

/// A score for each expert.
pub fn router_scores(model: &mut ModelBuilder, x: Value, args: &MoeArgs) -> Result<Value> {
    let count = model.weights.given_or_rows(args.experts, ROUTER, MAX_EXPERTS)?;
    let spec = MatrixSpec::new(ROUTER, count, model.dimensions.hidden).role(WeightRole::Router);
    let router = model.weights.projection(spec)?;
    model.linear(x, &router)
}

/// Chooses each token's experts by their scores.
pub fn route(model: &mut ModelBuilder, scores: Value, args: &MoeArgs) -> Result<Value> {
    let count = model.plan.shape(scores).width;
    let mut route = args.route.clone();
    if args.has_router_bias {
        route.bias = Some(model.weights.vector(ROUTER_BIAS, VectorKind::Bias, count, Channels::Plain)?);
    }
    model.plan.route(scores, route)
}

/// The weighted sum of those of `count` gated experts that a route has chosen.
pub fn routed_experts(model: &mut ModelBuilder, x: Value, route: Value, count: usize, args: &MoeArgs) -> Result<Value> {
    let hidden = model.dimensions.hidden;
    let weights = &mut model.weights;
    let width = args.width.map_or_else(|| weights.expert_columns(DOWN_EXPERTS, MAX_WIDTH), Ok)?;
    let [gate_projs, up_projs] =
        weights.fusable_experts(GATE_UP_EXPERTS, [GATE_EXPERTS, UP_EXPERTS], count, [width, hidden])?;
    let down_projs = weights.experts(DOWN_EXPERTS, count, [hidden, width])?;

    let gate = routed_linear(model, x, route, &gate_projs)?;
    let up = routed_linear(model, x, route, &up_projs)?;
    let gate = model.plan.activate(gate, args.activation)?;
    let y = model.plan.mul(gate, up)?;
    let y = routed_linear(model, y, route, &down_projs)?;
    model.plan.combine(y, route)
}

pub fn routed_linear(model: &mut ModelBuilder, x: Value, route: Value, experts: &[Projection]) -> Result<Value> {
    let weights = experts.iter().map(|expert| model.register(expert)).collect();
    model.plan.experts(x, route, weights)
}

fn shared_expert(model: &mut ModelBuilder, x: Value, args: SharedExpertArgs, activation: Activation) -> Result<Value> {
    let mut gate = None;
    if args.is_gated {
        let spec = MatrixSpec::new(SHARED_EXPERT_GATE, 1, model.dimensions.hidden).role(WeightRole::ScalarGate);
        let gate_proj = model.weights.projection(spec)?;
        gate = Some(model.linear(x, &gate_proj)?);
    }
    let network = MlpArgs {
        width: args.width,
        activation,
        bias: args.bias,
        gate: Some(SHARED_GATE_PROJ),
        up: SHARED_UP_PROJ,
        down: SHARED_DOWN_PROJ,
        gate_up: None,
    };
    let y = mlp(model, x, &network)?;
    let Some(gate) = gate else { return Ok(y) };
    let gate = model.plan.activate(gate, Activation::Sigmoid)?;
    model.plan.mul(y, gate)
}
