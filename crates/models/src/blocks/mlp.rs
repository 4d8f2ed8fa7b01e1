//! The dense feed-forward network. With a gate it is SwiGLU or GeGLU, by its activation.

use crate::Result;
use crate::builder::ModelBuilder;
use crate::limits::MAX_WIDTH;
use crate::weights::{MatrixSpec, Name};
use lowbeam_plan::{Activation, Value};

pub const GATE_PROJ: Name = Name::new("{layer}.mlp.gate_proj.weight", "{layer}.ffn_gate.weight");
pub const UP_PROJ: Name = Name::new("{layer}.mlp.up_proj.weight", "{layer}.ffn_up.weight");
pub const DOWN_PROJ: Name = Name::new("{layer}.mlp.down_proj.weight", "{layer}.ffn_down.weight");

#[derive(Clone, Copy)]
pub struct MlpArgs {
    /// The intermediate size. Without it, each layer has that of its tensors.
    pub width: Option<usize>,
    pub activation: Activation,
    pub bias: bool,
    /// With a gate, the result is `down(activation(gate(x)) · up(x))`. Without one, it is `down(activation(up(x)))`.
    pub gate: Option<Name>,
    pub up: Name,
    pub down: Name,
    /// A tensor that may hold the gate's rows and then those of `up`.
    pub gate_up: Option<Name>,
}

impl MlpArgs {
    /// Llama's network, as wide as its tensors.
    pub const SWIGLU: Self = Self {
        width: None,
        activation: Activation::Silu,
        bias: false,
        gate: Some(GATE_PROJ),
        up: UP_PROJ,
        down: DOWN_PROJ,
        gate_up: None,
    };
}

pub fn mlp(model: &mut ModelBuilder, x: Value, args: &MlpArgs) -> Result<Value> {
    let hidden = model.dimensions.hidden;
    let width = model.weights.given_or_columns(args.width, args.down, MAX_WIDTH)?;
    let spec = |name, rows, columns| MatrixSpec::new(name, rows, columns).bias(args.bias);
    let gate_spec = args.gate.map(|name| spec(name, width, hidden));
    let up_spec = spec(args.up, width, hidden);
    let (gate_proj, up_proj) = if let (Some(gate_spec), Some(fused)) = (gate_spec, args.gate_up) {
        let [gate_proj, up_proj] = model.weights.fusable_projections(fused, [gate_spec, up_spec])?;
        (Some(gate_proj), up_proj)
    } else {
        let gate_proj = gate_spec.map(|spec| model.weights.projection(spec)).transpose()?;
        (gate_proj, model.weights.projection(up_spec)?)
    };
    let down_proj = model.weights.projection(spec(args.down, hidden, width))?;

    let y = match gate_proj {
        Some(gate_proj) => {
            let gate = model.linear(x, &gate_proj)?;
            let up = model.linear(x, &up_proj)?;
            let gate = model.plan.activate(gate, args.activation)?;
            model.plan.mul(gate, up)?
        }
        None => {
            let up = model.linear(x, &up_proj)?;
            model.plan.activate(up, args.activation)?
        }
    };
    model.linear(y, &down_proj)
}
