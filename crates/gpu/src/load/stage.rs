//! Uploads the constants of one stage.

use super::memory::DeviceMemory;
use super::passes::{Pass, load_passes};
use super::transform::DeviceTransform;
use super::weights::{TablePiece, Uploader};
use crate::kernel::args::NormArgs;
use lowbeam_plan::stage::Stage;
use lowbeam_plan::{CacheRegion, Norm, NormKind, Result, StreamNorm};

/// A stage with the addresses of its constants. Those that it lacks are empty or null, and so are all if another device
/// runs the stage.
pub struct LoadedStage {
    pub stage: Stage,
    /// Its share of each page of the KV cache, or of each sequence's recurrent state.
    pub cache_region: Option<CacheRegion>,
    /// Where its matrices begin in a skill's table of LoRA adapters: the number of matrices in the projections before.
    pub first_lora_entry: usize,
    /// The matrices of fused projections.
    pub passes: Vec<Pass>,
    /// An embedding table.
    pub table: Vec<TablePiece>,
    /// The transform of a table that is stored in another basis.
    pub table_transform: Option<DeviceTransform>,
    /// The stage's norm. In attention this is the QK-norm of the queries.
    pub norm: NormArgs,
    /// Attention's QK-norm of the keys.
    pub key_norm: NormArgs,
    /// Attention's norm of the values.
    pub value_norm: NormArgs,
    /// Attention's sinks.
    pub sinks: u64,
    /// The experts' biases of the two inputs of their epilogue.
    pub expert_biases: [u64; 2],
    /// A MoE router's scale for each expert.
    pub expert_scales: u64,
    /// A convolution's weights.
    pub conv_weights: u64,
    /// The factor of each residual stream.
    pub stream_scales: u64,
    /// The delta rule's decay of each head.
    pub decay: u64,
    /// Mamba-2's skip factor of each head.
    pub skip: u64,
    /// A MoE router's or a convolution's bias, or the delta rule's `dt_bias`.
    pub bias: u64,
}

impl LoadedStage {
    pub(super) fn load(
        uploader: &mut Uploader,
        stage: &Stage,
        cache_region: Option<CacheRegion>,
        first_lora_entry: usize,
    ) -> Result<Self> {
        let mut loaded = Self {
            stage: stage.clone(),
            cache_region,
            first_lora_entry,
            passes: Vec::new(),
            table: Vec::new(),
            table_transform: None,
            norm: NormArgs::default(),
            key_norm: NormArgs::default(),
            value_norm: NormArgs::default(),
            sinks: 0,
            expert_biases: [0; 2],
            expert_scales: 0,
            conv_weights: 0,
            stream_scales: 0,
            decay: 0,
            skip: 0,
            bias: 0,
        };
        if !uploader.plan.holds(stage.outputs()[0]) {
            return Ok(loaded);
        }
        match stage {
            Stage::Embed { table, .. } => {
                loaded.table = uploader.table(*table)?;
                loaded.table_transform = uploader.input_transform(&[*table])?;
            }
            Stage::Projections(fused) => {
                loaded.passes = load_passes(uploader, fused)?;
                loaded.norm = upload_norm(uploader.memory, &fused.norm)?;
            }
            Stage::Elementwise(elementwise) => loaded.norm = upload_norm(uploader.memory, &elementwise.norm)?,
            Stage::Route { route, .. } => {
                loaded.bias = uploader.memory.upload_floats(route.bias.as_deref())?;
                loaded.expert_scales = uploader.memory.upload_floats(route.expert_scales.as_deref())?;
            }
            Stage::Attention(fused) => {
                loaded.norm = upload_norm(uploader.memory, &fused.q.norm)?;
                loaded.key_norm = upload_norm(uploader.memory, &fused.k.norm)?;
                loaded.value_norm = upload_norm(uploader.memory, &fused.v_norm)?;
                loaded.sinks = uploader.memory.upload_floats(fused.sinks.as_deref())?;
            }
            Stage::ExpertEpilogue(epilogue) => {
                let up_bias = epilogue.up.as_ref().and_then(|(up, _)| up.bias.as_deref());
                loaded.expert_biases[0] = uploader.memory.upload_floats(epilogue.x.bias.as_deref())?;
                loaded.expert_biases[1] = uploader.memory.upload_floats(up_bias)?;
            }
            Stage::Conv { conv, .. } => {
                loaded.conv_weights = uploader.memory.upload_floats(Some(&conv.weights))?;
                loaded.bias = uploader.memory.upload_floats(conv.bias.as_deref())?;
            }
            Stage::Delta(fused) => {
                loaded.norm = upload_norm(uploader.memory, &fused.norm)?;
                loaded.decay = uploader.memory.upload_floats(Some(&fused.delta.decay))?;
                loaded.bias = uploader.memory.upload_floats(Some(&fused.delta.dt_bias))?;
                loaded.skip = uploader.memory.upload_floats(fused.delta.skip())?;
            }
            Stage::SelectBlocks { indexer, .. } => {
                loaded.norm = upload_norm(uploader.memory, &Some(indexer.query_norm.clone()))?;
                loaded.key_norm = upload_norm(uploader.memory, &Some(indexer.key_norm.clone()))?;
            }
            Stage::Spread(fused) => {
                loaded.stream_scales = uploader.memory.upload_floats(Some(&fused.scales))?;
                loaded.norm = upload_norm(uploader.memory, &fused.normed.as_ref().map(|(norm, _)| as_norm(norm)))?;
            }
            Stage::Mix { scales, .. } => loaded.stream_scales = uploader.memory.upload_floats(Some(scales))?,
            Stage::StreamNorm { norm, .. } => loaded.norm = upload_norm(uploader.memory, &Some(as_norm(norm)))?,
            Stage::Input { .. }
            | Stage::NgramEmbed { .. }
            | Stage::ImageFeatures { .. }
            | Stage::StreamGate { .. }
            | Stage::Rope { .. }
            | Stage::Slice { .. }
            | Stage::Regroup { .. }
            | Stage::HeadRoute { .. }
            | Stage::Combine { .. }
            | Stage::Gather { .. }
            | Stage::MtpHidden { .. } => {}
        }
        Ok(loaded)
    }
}

fn as_norm(norm: &StreamNorm) -> Norm {
    Norm { kind: NormKind::Rms, weight: norm.weight.clone(), bias: None, epsilon: norm.epsilon }
}

fn upload_norm(memory: &mut dyn DeviceMemory, norm: &Option<Norm>) -> Result<NormArgs> {
    let Some(norm) = norm else { return Ok(NormArgs::default()) };
    Ok(NormArgs {
        kind: norm.kind.into(),
        weight: memory.upload_floats(Some(&norm.weight))?,
        bias: memory.upload_floats(norm.bias.as_deref())?,
        epsilon: norm.epsilon,
    })
}
