//! Chooses the codecs that make the best model of a given size.

use crate::{
    Options, Result,
    allot::{Offer, allot},
    matrix::{self, Pending},
    options::Target,
    survey::Survey,
};
use lowbeam_codec::{Codec, Encoder, Tensor};
use lowbeam_error::ensure;
use lowbeam_format::CmfWriter;

/// The squared errors of vbit's 4 bits and of q8_2f, over that of q4tp.
const FOUR_BITS: f64 = 0.93;
const EIGHT_BITS: f64 = 0.03;

/// From the smallest.
fn choices() -> impl Iterator<Item = Target> {
    let variable = (7..=17).map(|halves| Target { bits: f64::from(halves) / 2.0, ..Target::of(Codec::VbitRo) });
    variable.chain([Codec::Q4tp, Codec::Q8TwoField, Codec::F16].map(Target::of))
}

/// Whether a matrix's codec is still open, which it is not for one that the user chose or that fits no groups.
fn is_free(tensor: &Tensor, target: Target, options: &Options) -> bool {
    target.codec == Codec::Q4tp && options.kept(tensor.name()).is_none()
}

fn room(tensor: &Tensor, target: Target) -> u64 {
    CmfWriter::room(matrix::most_bytes(tensor, target))
}

/// The bytes left for the pending matrices, once the file has `taken` so many. Fails if they cannot fit.
pub fn budget(
    size: u64,
    taken: u64,
    pending: &Pending,
    measured: impl Fn(&str) -> bool,
    options: &Options,
) -> Result<u64> {
    let least = |&(ref tensor, target): &(Tensor, Target)| {
        let free = is_free(tensor, target, options) && measured(tensor.name());
        room(tensor, choices().next().filter(|_| free).unwrap_or(target))
    };
    let least = taken + pending.matrices.values().map(least).sum::<u64>();
    ensure!(
        least <= size,
        crate::Error::Option(format!(
            "this model needs at least {least} bytes, not {size}; raise the size, or choose blr"
        ))
    );
    Ok(size - taken)
}

pub fn choose(budget: u64, survey: &Survey, pending: &mut Pending, options: &Options) -> Result<()> {
    let mut menus = Vec::new();
    for (name, &(ref tensor, target)) in &pending.matrices {
        let Some(harm) = survey.harm.get(name).filter(|_| is_free(tensor, target, options)) else {
            menus.push(vec![Offer { bytes: room(tensor, target), cost: 0.0 }]);
            continue;
        };
        let weights = matrix::row_weights(&tensor.matrix()?.open()?, pending.usage(name));
        let total = weights.iter().sum::<f64>().max(f64::MIN_POSITIVE);
        let error = |target: Target| match target.codec {
            Codec::VbitRo => {
                let each = matrix::widths(&weights, target.bits).into_iter().zip(&weights);
                let at_width = |width: u8| 0.25f64.powi(i32::from(width) - i32::from(Encoder::WIDTHS[1]));
                FOUR_BITS * each.map(|(width, weight)| weight * at_width(width)).sum::<f64>() / total
            }
            Codec::Q8TwoField => EIGHT_BITS,
            codec => f64::from(codec == Codec::Q4tp),
        };
        menus.push(choices().map(|target| Offer { bytes: room(tensor, target), cost: harm * error(target) }).collect());
    }
    for ((_, target), (choice, menu)) in
        pending.matrices.values_mut().zip(allot(&menus, budget).into_iter().zip(&menus))
    {
        *target = choices().nth(choice).filter(|_| menu.len() > 1).unwrap_or(*target);
    }
    Ok(())
}
