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
use lowbeam_codec::{Codec, Trellis};
use lowbeam_error::ensure;
use lowbeam_format::CmfWriter;
use lowbeam_plan::{Plan, fuse, stage::Stage};
use std::collections::{BTreeMap, BTreeSet};

/// The squared error of each trellis, over that of q4tp. The narrowest count for more than their errors alone, since
/// the loss then grows faster than those.
const TRELLIS_ERRORS: [f64; 8] = [20.0, 9.0, 4.1, 2.0, 1.03, 0.53, 0.275, 0.14];
/// The squared error of a vbit row of 4 bits, over that of q4tp.
const VBIT_4_ERROR: f64 = 0.93;
/// The squared error of q8_2f, over that of q4tp.
const Q8_ERROR: f64 = 0.03;
/// With none at all, a matrix that no token reached would keep the smallest target at any size.
const LEAST_SENSITIVITY: f64 = 1e-9;

/// The bytes for the pending matrices, and the choices that are open within them.
pub struct Budget {
    bytes: u64,
    groups: Vec<Group>,
}

/// Matrices that get one target, since a GPU multiplies them in one kernel: a gate and its up projection, and all
/// experts of those or of a down projection.
struct Group {
    names: Vec<String>,
    /// The first is the smallest.
    targets: Vec<Target>,
}

impl Budget {
    /// Gives `None` if the options have no size. Fails if the pending matrices cannot fit in what it leaves.
    pub fn new(size_so_far: u64, pending: &Pending, plan: &Plan, options: &Options) -> Result<Option<Self>> {
        let Some(size) = options.size else { return Ok(None) };
        let groups = open_groups(pending, plan, options);
        let grouped: BTreeSet<&String> = groups.iter().flat_map(|group| &group.names).collect();
        let others = pending.matrices.iter().filter(|(name, _)| !grouped.contains(name));
        let settled = size_so_far + others.map(|(_, matrix)| bytes_in_file(matrix, matrix.target)).sum::<u64>();
        let least_size = settled + groups.iter().map(|group| group.bytes(group.targets[0], pending)).sum::<u64>();
        ensure!(
            least_size <= size,
            Error::Option(format!(
                "this model needs at least {least_size} bytes, not {size}; raise the size, or choose blr"
            ))
        );
        Ok(Some(Self { bytes: size - settled, groups }))
    }

    /// Changes the targets of the pending matrices to those that lose least.
    pub fn choose_targets(&self, sensitivities: &BTreeMap<String, f64>, pending: &mut Pending) -> Result<()> {
        let candidates: Vec<_> =
            self.groups.iter().map(|group| group.candidates(sensitivities, pending)).collect::<Result<_>>()?;
        for (group, chosen) in self.groups.iter().zip(knapsack::allocate(&candidates, self.bytes)) {
            for name in &group.names {
                pending.matrices.get_mut(name).expect("groups have pending matrices").target = group.targets[chosen];
            }
        }
        Ok(())
    }
}

impl Group {
    fn bytes(&self, target: Target, pending: &Pending) -> u64 {
        self.names.iter().map(|name| bytes_in_file(&pending.matrices[name], target)).sum()
    }

    /// What each of its targets takes and loses.
    fn candidates(&self, sensitivities: &BTreeMap<String, f64>, pending: &Pending) -> Result<Vec<Candidate>> {
        let mut candidates: Vec<Candidate> =
            self.targets.iter().map(|&target| Candidate { size: self.bytes(target, pending), loss: 0.0 }).collect();
        for name in &self.names {
            let matrix = &pending.matrices[name];
            let sensitivity = sensitivities.get(name).unwrap_or(&0.0).max(LEAST_SENSITIVITY);
            let row_energies = vbit::row_energies(&matrix.source.matrix()?.open()?, pending.row_importance(matrix));
            for (candidate, &target) in candidates.iter_mut().zip(&self.targets) {
                candidate.loss += sensitivity * error_relative_to_q4tp(target, &row_energies);
            }
        }
        Ok(candidates)
    }
}

/// The matrices that get a sensitivity. One of a single head does not, nor one outside the plan as an MTP head's are.
/// Those keep their targets.
pub fn measured_matrices(plan: &Plan) -> BTreeSet<&str> {
    let measured_ops = plan.nodes().iter().map(|node| &node.op).filter(|op| !plan.is_matmul_by_head(op));
    measured_ops.flat_map(|op| op.weights()).map(|id| plan.weights()[id.0].name()).collect()
}

/// Groups the matrices whose codec is still open. It is not if the user chose it, or if the width fits no blocks.
fn open_groups(pending: &Pending, plan: &Plan, options: &Options) -> Vec<Group> {
    let mut ungrouped = measured_matrices(plan);
    ungrouped.retain(|&name| pending.to_measure(name).is_some() && options.kept_codec(name).is_none());
    let mut all_names: Vec<Vec<&str>> = Vec::new();
    for stage in fuse(plan) {
        let Stage::Projections(fused) = stage else { continue };
        for projection in &fused.projections {
            let ids = projection.weights.iter().chain(projection.up.iter().flatten());
            all_names.push(ids.filter_map(|id| ungrouped.take(plan.weights()[id.0].name())).collect());
        }
    }
    all_names.extend(ungrouped.into_iter().map(|name| vec![name]));

    let group_of = |names: Vec<&str>| {
        let shape = pending.matrices[*names.first()?].source.shape();
        let targets = possible_targets(Codec::TRELLIS.payload_len(shape).is_ok());
        Some(Group { names: names.into_iter().map(String::from).collect(), targets })
    };
    all_names.into_iter().filter_map(group_of).collect()
}

/// The targets that a matrix may get. The first is the smallest.
fn possible_targets(fits_trellis: bool) -> Vec<Target> {
    let trellises = Trellis::all().filter(|_| fits_trellis).map(|trellis| Target::Fixed(Codec::Trellis(trellis)));
    // These go from 3.5 to 8.5 bits.
    let vbit = (7..=17).map(|half_bits| Target::Vbit { bits: f64::from(half_bits) / 2.0 });
    trellises.chain(vbit).chain([Codec::Q4tp, Codec::Q8TwoField, Codec::F16].map(Target::Fixed)).collect()
}

/// The most bytes that a matrix adds to the file with this target.
fn bytes_in_file(matrix: &PendingMatrix, target: Target) -> u64 {
    CmfWriter::room(encode::max_payload_len(&matrix.source, target))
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
        Target::Fixed(Codec::Trellis(trellis)) => TRELLIS_ERRORS[trellis.index()],
        Target::Fixed(Codec::Q4tp) => 1.0,
        Target::Fixed(Codec::Q8TwoField) => Q8_ERROR,
        Target::Fixed(Codec::F16) => 0.0,
        _ => unreachable!("{target:?} is not chosen by size"),
    }
}
