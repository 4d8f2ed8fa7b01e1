//! Lowers plans for imagined GPUs, and names the kernels that they launch.

use lowbeam_codec::{Codec, Matrix, Tensor};
use lowbeam_gpu::kernel::{CooperativeMatrices, Spec, Target, WgslFeatures, generate};
use lowbeam_gpu::{DeviceModel, GraphKey, Launch, NullMemory, Schedules, StepAddresses, lower};
use lowbeam_plan::{Capacity, Plan, SampleParams, Section, Skill, Step, WeightRole, fuse};

/// An H100.
pub const CUDA: Target = Target::cuda(90, 132, 227 << 10);

/// A discrete GPU with every optional feature.
pub const WGSL: Target = Target::wgsl(EVERY_FEATURE, 128, 48 << 10);

/// The same without cooperative matrices.
pub const WGSL_WITHOUT_MATRICES: Target =
    Target::wgsl(WgslFeatures { cooperative_matrices: None, ..EVERY_FEATURE }, 128, 48 << 10);

/// An Apple GPU, which reports a range of subgroup sizes.
pub const WGSL_APPLE: Target = Target::wgsl(
    WgslFeatures { integer_dots: false, cooperative_matrices: Some(CooperativeMatrices::APPLE), ..EVERY_FEATURE },
    16,
    32 << 10,
);

const EVERY_FEATURE: WgslFeatures = WgslFeatures {
    max_threads: 1024,
    subgroups: true,
    integer_dots: true,
    cooperative_matrices: Some(CooperativeMatrices::NVIDIA),
    emulated: false,
};

pub const CAPACITY: Capacity = Capacity { rows: 512, outputs: 16, context: 4096, pages: 8, window_pages: 8, slots: 16 };

pub fn tiny(family: &str) -> Plan {
    lowbeam_models::random_tiny(family, Codec::Q4_0).unwrap().plan
}

/// Gives a codec to the matrices that have a role.
pub fn with_codec(mut plan: Plan, role: WeightRole, codec: Codec) -> Plan {
    let replace = |matrix: &Matrix, matrix_role: WeightRole| {
        if matrix_role == role { Ok(random_matrix(codec, matrix.rows(), matrix.cols())) } else { Ok(matrix.clone()) }
    };
    plan.map_weights(replace).unwrap();
    plan
}

pub fn random_matrix(codec: Codec, rows: usize, cols: usize) -> Matrix {
    Tensor::random("random", codec, rows, cols, 1).unwrap().matrix().unwrap()
}

/// The plan for a device that runs only one layer. Loading it packs no other weights.
pub fn layer(plan: &Plan, layer: usize) -> Plan {
    let stages = fuse(plan);
    plan.holding(stages.iter().filter(|stage| plan.section(stage.outputs()[0]) == Section::Layer(layer)))
}

/// A step in which each of `batch` sequences runs `tokens` tokens after `depth` others, and wants its last logits.
/// Lowering reads no block tables, so it has none.
pub fn step(batch: usize, tokens: usize, depth: usize) -> Step {
    let mut step = Step::default();
    for slot in 0..batch {
        step.push(&vec![0; tokens], depth, [&[]; 2], slot as u32, 1);
    }
    step
}

/// One token of one sequence, early in its context.
pub fn decode() -> Step {
    step(1, 1, 20)
}

pub fn prefill() -> Step {
    step(1, 256, 0)
}

/// The same step, with greedy sampling of each output.
pub fn sampled(step: Step) -> Step {
    Step { samples: vec![SampleParams::GREEDY; step.outputs.len()], ..step }
}

/// A model on a GPU that does not exist.
pub struct Loaded {
    model: DeviceModel,
    schedules: Schedules,
    pub deterministic: bool,
}

impl Loaded {
    pub fn new(plan: &Plan, target: Target) -> Self {
        let model = DeviceModel::load(plan, CAPACITY, &target, &mut NullMemory).unwrap();
        Self { model, schedules: Schedules::new(target), deterministic: false }
    }

    pub fn add_skill(&mut self, slot: u32, skill: &Skill) {
        self.model.add_skill(slot, skill, &self.schedules.target, &mut NullMemory).unwrap();
    }

    pub fn key(&self, step: &Step) -> GraphKey {
        GraphKey::of(step, &self.model, &self.schedules.target)
    }

    pub fn launches(&self, step: &Step) -> Vec<Launch> {
        let key = self.key(step);
        lower(&self.model, &self.schedules, self.deterministic, &key, StepAddresses::default()).unwrap().launches
    }

    /// The kernel of each launch of a step.
    pub fn kernels(&self, step: &Step) -> Vec<&'static str> {
        self.launches(step).iter().map(|launch| kernel_name(&launch.spec)).collect()
    }

    /// The distinct templates from which a step's matmuls and their inputs are made, in the order of their first use.
    pub fn matmul_templates(&self, step: &Step) -> String {
        let mut templates = Vec::new();
        for Launch { spec, schedule, .. } in self.launches(step) {
            let template = generate(&spec, &schedule, &self.schedules.target).name;
            if matches!(spec, Spec::Gemv(_) | Spec::Gemm(_) | Spec::Prepare { .. }) && !templates.contains(&template) {
                templates.push(template);
            }
        }
        templates.join(" ")
    }

    /// The kernels with spaces between them, and without the RoPE table, which belongs to the step and not to a layer.
    pub fn layer_kernels(&self, step: &Step) -> String {
        let mut kernels = self.kernels(step);
        kernels.retain(|&kernel| kernel != "rope_table");
        kernels.join(" ")
    }
}

/// The name of a spec's template, and of any other kernel's work that it has taken over.
fn kernel_name(spec: &Spec) -> &'static str {
    match spec {
        Spec::Gemv(matmul) if matmul.conv_taps > 0 => "gemv+conv",
        Spec::Gemv(_) => "gemv",
        Spec::Gemm(_) => "gemm",
        Spec::Prepare { .. } => "prepare",
        Spec::Shrink { .. } => "shrink",
        Spec::Expand => "expand",
        Spec::Attention(_) => "attention",
        Spec::StoreKv(_) => "store_kv",
        Spec::Merge { .. } => "merge",
        Spec::IndexKeys(_) => "index_keys",
        Spec::ScoreBlocks(_) => "score_blocks",
        Spec::SelectBlocks(_) => "select_blocks",
        Spec::Spread { .. } => "spread",
        Spec::Mix => "mix",
        Spec::StreamGate => "stream_gate",
        Spec::RopeTable => "rope_table",
        Spec::Rope => "rope",
        Spec::Conv { .. } => "conv",
        Spec::Delta { .. } => "delta",
        Spec::DeltaChunks { .. } => "delta_chunks",
        Spec::DeltaScan { .. } => "delta_scan",
        Spec::Embed(_) => "embed",
        Spec::Elementwise { .. } => "elementwise",
        Spec::Route { .. } => "route",
        Spec::Sort { .. } => "sort",
        Spec::Transform { .. } => "transform",
        Spec::ImageFeatures => "image_features",
        Spec::Regroup => "regroup",
        Spec::ExpertEpilogue => "expert_epilogue",
        Spec::Combine => "combine",
        Spec::Sample => "sample",
        Spec::Timestamp => "timestamp",
        Spec::Bandwidth => "bandwidth",
    }
}
