//! Packs all LoRA adapters of a skill into one buffer, which `adapters.cuh` and `adapters.wgsl` read.
//!
//! The buffer is made of 16-byte units. It begins with an *entry* for each matrix of the model's projections, stage by
//! stage, and the adapters' matrices follow in f16. An entry has four words: the unit at which `down` begins, that of
//! `up`, the rank, and an f32 that multiplies the result. It is all zeros if the matrix has no adapter.

use super::stage::LoadedStage;
use half::f16;
use lowbeam_plan::stage::Stage;
use lowbeam_plan::{Adapter, Result, Skill};
use rayon::prelude::*;
use std::collections::BTreeMap;

/// What a kernel loads at once.
type Unit = [u32; 4];

/// The f16 numbers in a unit. Ranks and rows are padded to a multiple of it.
const UNIT_LEN: usize = 8;

/// The greatest padded rank in each weight list that has an adapter, by the list's first entry.
pub type LoraRanks = BTreeMap<usize, usize>;

/// Both fields are empty if the skill has no adapters.
#[derive(Default)]
pub struct PackedLora {
    pub units: Vec<Unit>,
    pub ranks: LoraRanks,
}

struct PackedAdapter {
    /// The padded rank.
    rank: usize,
    /// This undoes the scaling of both matrices to the middle of f16's range.
    factor: f32,
    /// As `[rank][padded columns]`.
    down: Vec<Unit>,
    /// As `[rank / 8][rows][8]`.
    up: Vec<Unit>,
}

pub fn pack_lora(skill: &Skill, stages: &[LoadedStage]) -> Result<PackedLora> {
    let mut ranks = LoraRanks::new();
    let mut entries: Vec<Option<&Adapter>> = Vec::new();
    for loaded in stages {
        let Stage::Projections(fused) = &loaded.stage else { continue };
        for ids in fused.weight_lists() {
            let adapters = ids.iter().map(|id| skill.adapters().get(id));
            if let Some(rank) = adapters.clone().flatten().map(Adapter::rank).max() {
                ranks.insert(entries.len(), rank.next_multiple_of(UNIT_LEN));
            }
            entries.extend(adapters);
        }
    }
    if ranks.is_empty() {
        return Ok(PackedLora::default());
    }

    let adapters = entries.par_iter().map(|entry| entry.map(pack_adapter).transpose()).collect::<Result<Vec<_>>>()?;
    let mut units = vec![Unit::default(); entries.len()];
    for (entry, adapter) in adapters.into_iter().enumerate() {
        let Some(adapter) = adapter else { continue };
        let down_start = units.len();
        let up_start = down_start + adapter.down.len();
        units[entry] = [down_start as u32, up_start as u32, adapter.rank as u32, adapter.factor.to_bits()];
        units.extend(adapter.down);
        units.extend(adapter.up);
    }
    Ok(PackedLora { units, ranks })
}

fn pack_adapter(adapter: &Adapter) -> Result<PackedAdapter> {
    let [down_values, up_values] = adapter.values()?;
    let cols = adapter.down.cols();
    let rank = adapter.rank().next_multiple_of(UNIT_LEN);

    let down_scale = scale_of(&down_values);
    let mut down = Vec::new();
    for row in down_values.chunks(cols) {
        down.extend(row.chunks(UNIT_LEN).map(|values| pack_unit(values, down_scale)));
    }
    down.resize(rank * cols.div_ceil(UNIT_LEN), Unit::default());

    let up_scale = scale_of(&up_values);
    let mut up = Vec::new();
    for first in (0..rank).step_by(UNIT_LEN) {
        up.extend(up_values.chunks(adapter.rank()).map(|row| pack_unit(&row[first..], up_scale)));
    }
    Ok(PackedAdapter { rank, factor: down_scale * up_scale, down, up })
}

/// The power of two by which the largest magnitude divides to between 1 and 2.
fn scale_of(values: &[f32]) -> f32 {
    let peak = values.iter().fold(1e-15, |peak: f32, value| peak.max(value.abs()));
    peak.log2().floor().exp2()
}

/// Packs the first of the values, and zeros if they are too few.
fn pack_unit(values: &[f32], scale: f32) -> Unit {
    let halves: [f16; UNIT_LEN] = std::array::from_fn(|i| f16::from_f32(values.get(i).unwrap_or(&0.0) / scale));
    bytemuck::cast(halves)
}
