//! Meets a size in either format: that of the file and, to fit a device, that of the weights there too.

use crate::{
    Options, Result,
    calibration::Sensitivities,
    encode,
    gguf::SizeChoice,
    pending::{Pending, PendingMatrix},
    size,
};
use lowbeam_codec::Tensor;
use lowbeam_format::GgufEntry;
use lowbeam_plan::{Backend, Plan};
use std::collections::BTreeMap;

/// Each round of fitting takes at least the size divided by this off the file, and twice that in the next round.
const FIRST_CUT_DIVISOR: u64 = 1024;
/// The tensors that are only copied are taken to grow on a device by their bytes divided by this.
const COPIED_OVERHEAD_DIVISOR: u64 = 16;

pub struct Budget<'a> {
    /// These have a size.
    pub options: &'a Options,
    pub plan: &'a Plan,
    /// The bytes of the file without the pending matrices.
    pub size_so_far: u64,
    /// The file's tensors, if it is a GGUF.
    pub gguf_entries: Option<&'a [GgufEntry]>,
    /// The device on which the weights must be within the size too.
    pub device: Option<&'a dyn Backend>,
}

impl Budget<'_> {
    /// Fails if the pending matrices cannot fit.
    pub fn check(&self, pending: &Pending) -> Result<()> {
        self.choose(&mut pending.clone(), None, 0)?;
        if self.device.is_some() {
            self.choose_within_device(&mut pending.clone(), &BTreeMap::new())?;
        }
        Ok(())
    }

    /// Changes the targets of the pending matrices to those that lose least.
    pub fn choose_targets(&self, sensitivities: Sensitivities, pending: &mut Pending) -> Result<()> {
        pending.token_importance = Some(sensitivities.by_token);
        self.choose_within_device(pending, &sensitivities.by_matrix)
    }

    /// A device takes more bytes than the file, by a share that differs among codecs. So the file is cut by what the
    /// last choice had too much, until one fits.
    fn choose_within_device(&self, pending: &mut Pending, sensitivities: &BTreeMap<String, f64>) -> Result<()> {
        let size = self.options.size.expect("a budget has a size");
        let mut withheld = 0;
        let mut least_cut = size.div_ceil(FIRST_CUT_DIVISOR);
        loop {
            let mut chosen = pending.clone();
            self.choose(&mut chosen, Some(sensitivities), withheld)?;
            let mut needed = self.size_so_far;
            if let Some(device) = self.device {
                needed += self.size_so_far / COPIED_OVERHEAD_DIVISOR;
                needed += chosen.matrices.values().map(|matrix| bytes_on(device, matrix)).sum::<Result<u64>>()?;
            }
            if needed <= size {
                *pending = chosen;
                return Ok(());
            }
            withheld += (needed - size).max(least_cut);
            least_cut *= 2;
        }
    }

    /// Chooses targets for a file that has `withheld` bytes less than the size. Without sensitivities it only checks
    /// that there are any.
    fn choose(
        &self,
        pending: &mut Pending,
        sensitivities: Option<&BTreeMap<String, f64>>,
        withheld: u64,
    ) -> Result<()> {
        let used = self.size_so_far + withheld;
        if let Some(entries) = self.gguf_entries {
            let choice = SizeChoice::new(used, entries, pending, self.plan, self.options)?;
            if let Some((choice, sensitivities)) = choice.zip(sensitivities) {
                choice.choose_targets(sensitivities, pending);
            }
        } else if let Some((choice, sensitivities)) =
            size::Budget::new(used, pending, self.plan, self.options)?.zip(sensitivities)
        {
            choice.choose_targets(sensitivities, pending)?;
        }
        Ok(())
    }
}

/// The device's own estimate for a matrix with its target.
fn bytes_on(device: &dyn Backend, matrix: &PendingMatrix) -> Result<u64> {
    let PendingMatrix { source, target, .. } = matrix;
    // Random weights are never made unless they are read. In a codec without a fixed size, theirs differs.
    let stand_in = Tensor::random(source.name(), target.codec(), source.shape()[0], source.shape()[1], 0)?;
    let ratio = device.weight_bytes(&stand_in.matrix()?) as f64 / stand_in.payload_len() as f64;
    Ok((ratio * encode::max_payload_len(source, *target) as f64).ceil() as u64)
}
