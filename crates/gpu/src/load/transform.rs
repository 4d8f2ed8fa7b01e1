//! Uploads the input transforms of matrices that are stored in another basis.

use super::weights::Uploader;
use lowbeam_codec::InputTransform;
use lowbeam_plan::{Remedy, Result, WeightId, ensure};

/// An [`InputTransform`] on the device, or one for each expert of a MoE layer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeviceTransform {
    /// The address of its sources. Those of the experts follow one another.
    pub sources: u64,
    /// If it is one transform that keeps the inputs' order, the address of a bit for each, set where it is negated.
    pub signs: Option<u64>,
    pub differs_by_expert: bool,
    pub block_len: usize,
}

impl Uploader<'_> {
    /// The transform that the input of some experts, or of a single matrix, must take. Equal ones are uploaded once.
    pub fn input_transform(&mut self, experts: &[WeightId]) -> Result<Option<DeviceTransform>> {
        let weights = self.plan.weights();
        let mut by_expert: Vec<_> = experts.iter().map(|id| weights[id.0].input_transform().cloned()).collect();
        let Some(first) = by_expert.iter().flatten().next().cloned() else { return Ok(None) };
        let block_len = first.block_len();
        ensure!(
            by_expert.iter().all(|transform| transform.as_ref().map_or(1, InputTransform::block_len) == block_len),
            [Remedy::UseCpu],
            "{} and the experts beside it do not all have one Hadamard transform, as a GPU needs",
            weights[experts[0].0].name()
        );
        let differs_by_expert = by_expert.iter().any(|transform| transform.as_ref() != Some(&first));
        if !differs_by_expert {
            by_expert.truncate(1);
        }
        if let Some(&known) = self.uploaded.transforms.get(&by_expert) {
            return Ok(Some(known));
        }

        let mut sources = Vec::new();
        for transform in &by_expert {
            match transform {
                Some(transform) => sources.extend_from_slice(transform.sources()),
                None => sources.extend(0..first.width() as u32),
            }
        }
        let signs = if differs_by_expert { None } else { sign_bits(&sources) };
        let signs = signs.map(|words| self.memory.upload(bytemuck::cast_slice(&words))).transpose()?;
        let sources = self.memory.upload(bytemuck::cast_slice(&sources))?;
        let transform = DeviceTransform { sources, signs, differs_by_expert, block_len };
        self.uploaded.transforms.insert(by_expert, transform);
        Ok(Some(transform))
    }
}

/// A bit for each source that is set where it is negated, or `None` if the sources are not in order.
fn sign_bits(sources: &[u32]) -> Option<Vec<u32>> {
    let mut words = vec![0; sources.len().div_ceil(32)];
    for (column, source) in sources.iter().enumerate() {
        if source & !InputTransform::NEGATED != column as u32 {
            return None;
        }
        words[column / 32] |= u32::from(source & InputTransform::NEGATED != 0) << (column % 32);
    }
    Some(words)
}
