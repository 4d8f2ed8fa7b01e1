//! Mixed-precision quantisation: chooses the codecs that make the best model of a given size.
//!
//! A matrix's loss in some codec is taken to be its sensitivity, which was measured in q4tp, times that codec's squared
//! error relative to q4tp's. The losses of the matrices are taken to add up.

use crate::{
    Error, Options, Result,
    encode::{self, vbit},
    knapsack::{self, Candidate},
    pending::{Pending, PendingMatrix},
    target::Target,
};
use lowbeam_codec::Codec;
use lowbeam_error::ensure;
use lowbeam_format::CmfWriter;
use lowbeam_plan::Plan;
use std::collections::{BTreeMap, BTreeSet};

/// The squared error of a vbit row of 4 bits, over that of q4tp.
const VBIT_4_ERROR: f64 = 0.93;
/// The squared error of q8_2f, over that of q4tp.
const Q8_ERROR: f64 = 0.03;

/// The targets that a matrix may get. The first is the smallest.
fn possible_targets() -> Vec<Target> {
    // These go from 3.5 to 8.5 bits.
    let vbit = (7..=17).map(|half_bits| Target::Vbit { bits: f64::from(half_bits) / 2.0 });
    vbit.chain([Codec::Q4tp, Codec::Q8TwoField, Codec::F16].map(Target::Fixed)).collect()
}

/// Whether a matrix's codec is still open. It is not if the user chose it, or if its width fits no blocks.
fn is_open(matrix: &PendingMatrix, options: &Options) -> bool {
    matrix.target.codec() == Codec::Q4tp && options.kept_codec(matrix.source.name()).is_none()
}

/// The most bytes that a matrix adds to the file with this target.
fn bytes_in_file(matrix: &PendingMatrix, target: Target) -> u64 {
    CmfWriter::room(encode::max_payload_len(&matrix.source, target))
}

/// The matrices that get a sensitivity. One of a single head does not, nor one outside the plan as an MTP head's are.
/// Those keep their targets.
pub fn measured_matrices(plan: &Plan) -> BTreeSet<&str> {
    let measured_ops = plan.nodes().iter().map(|node| &node.op).filter(|op| !plan.is_matmul_by_head(op));
    measured_ops.flat_map(|op| op.weights()).map(|id| plan.weights()[id.0].name()).collect()
}

/// The bytes that the size in the options, if there is one, leaves for the pending matrices. Fails if they cannot fit.
pub fn budget(size_so_far: u64, pending: &Pending, plan: &Plan, options: &Options) -> Result<Option<u64>> {
    let Some(size) = options.size else { return Ok(None) };
    let smallest_target = possible_targets()[0];
    let mut least_size = size_so_far;
    let measured = measured_matrices(plan);
    for (name, matrix) in &pending.matrices {
        let is_measured = measured.contains(name.as_str());
        let target = if is_open(matrix, options) && is_measured { smallest_target } else { matrix.target };
        least_size += bytes_in_file(matrix, target);
    }
    ensure!(
        least_size <= size,
        Error::Option(format!(
            "this model needs at least {least_size} bytes, not {size}; raise the size, or choose blr"
        ))
    );
    Ok(Some(size - size_so_far))
}

/// Changes the targets of the pending matrices to those that lose least within the budget.
pub fn choose_targets(
    budget: u64,
    sensitivities: &BTreeMap<String, f64>,
    pending: &mut Pending,
    options: &Options,
) -> Result<()> {
    // For each matrix in turn, these list its possible targets and what each of them takes and loses.
    let mut all_targets = Vec::new();
    let mut all_candidates = Vec::new();
    for (name, matrix) in &pending.matrices {
        match sensitivities.get(name) {
            Some(sensitivity) if is_open(matrix, options) => {
                let row_energies = vbit::row_energies(&matrix.source.matrix()?.open()?, pending.row_importance(matrix));
                let candidate = |&target: &Target| Candidate {
                    size: bytes_in_file(matrix, target),
                    loss: sensitivity * error_relative_to_q4tp(target, &row_energies),
                };
                let targets = possible_targets();
                all_candidates.push(targets.iter().map(candidate).collect());
                all_targets.push(targets);
            }
            _ => {
                all_candidates.push(vec![Candidate { size: bytes_in_file(matrix, matrix.target), loss: 0.0 }]);
                all_targets.push(vec![matrix.target]);
            }
        }
    }
    let chosen = knapsack::allocate(&all_candidates, budget);
    for (index, matrix) in pending.matrices.values_mut().enumerate() {
        matrix.target = all_targets[index][chosen[index]];
    }
    Ok(())
}

/// Estimates a matrix's squared error with one of [`possible_targets`], over that in q4tp.
fn error_relative_to_q4tp(target: Target, row_energies: &[f64]) -> f64 {
    match target {
        Target::Vbit { bits } => {
            let rows = vbit::choose_widths(row_energies, bits).into_iter().zip(row_energies);
            let error: f64 = rows.map(|(width, energy)| energy * vbit::ERROR_PER_BIT.powi(i32::from(width) - 4)).sum();
            let total_energy = row_energies.iter().sum::<f64>().max(f64::MIN_POSITIVE);
            VBIT_4_ERROR * error / total_energy
        }
        Target::Fixed(Codec::Q4tp) => 1.0,
        Target::Fixed(Codec::Q8TwoField) => Q8_ERROR,
        Target::Fixed(Codec::F16) => 0.0,
        _ => unreachable!("{target:?} is not chosen by size"),
    }
}
