//! Lowers a pass to GEMVs, which read their input as it is and apply its norm themselves.

use super::lora::Lora;
use super::pass::{Group, PassLowering, launch_name, weight_blocks};
use crate::kernel::args::{CudaGemvArgs, FusedConvArgs, WgslGemvArgs};
use crate::kernel::{Layout, MAX_PARTS, MatmulSpec, Spec};
use crate::load::Buffer;
use crate::lower::context::{Lowering, OneRowGemv};
use lowbeam_plan::{NormKind, Result};

/// For a kernel that takes matrices of any layouts together: one launch, unless the parts are too many.
pub fn mixed(lowering: &mut Lowering, pass: &PassLowering, lora: &mut Lora) -> Result<()> {
    lora.expand(lowering)?;
    for parts in pass.all_parts().chunks(MAX_PARTS) {
        // After a GEMV with one block on each SM, the next one's blocks find one place each by themselves.
        let follows_exclusive = matches!(lowering.last_spec(), Some(Spec::Gemv(last)) if last.exclusive_sm);
        let spec = MatmulSpec { exclusive_sm: !follows_exclusive, ..pass.spec(parts, pass.pass.layouts.clone()) };
        let schedule = lowering.schedule(&Spec::Gemv(spec.clone()))?;
        let args = CudaGemvArgs {
            batch: lowering.batch(),
            x: pass.x,
            route: lowering.address_or_null(pass.route),
            x_stride: if pass.copies == 1 { pass.x_stride / spec.column_slices } else { 0 },
            count_index: pass.count_index,
            norm: pass.norm,
            parts: pass.part_args(lowering, lora, parts, &schedule),
            convolution: FusedConvArgs::default(),
            signs: pass.signs,
        };
        launch_mixed(lowering, &spec, args)?;

        if let Buffer::Value(out) = parts[0].epilogue.out
            && spec.tokens * spec.choices() == 1
            && parts[0].rows == lowering.plan.shape(out).width
        {
            lowering.last_gemv = Some(OneRowGemv { out: lowering.address(out), spec, args });
        }
    }
    Ok(())
}

/// Adds a causal convolution of the row at `x` to the last launch, if that is the GEMV which computes the row and has
/// registers for so many taps. Returns whether it did.
pub fn fuse_conv_into_gemv(lowering: &mut Lowering, x: u64, taps: usize, convolution: FusedConvArgs) -> Result<bool> {
    if lowering.bucket.rows != 1 || !lowering.profile().fused_conv_taps.contains(&taps) {
        return Ok(false);
    }
    let Some(gemv) = lowering.last_gemv.take_if(|gemv| gemv.out == x) else { return Ok(false) };
    lowering.remove_last_launch();
    launch_mixed(lowering, &MatmulSpec { conv_taps: taps, ..gemv.spec }, CudaGemvArgs { convolution, ..gemv.args })?;
    Ok(true)
}

fn launch_mixed(lowering: &mut Lowering, spec: &MatmulSpec, args: CudaGemvArgs) -> Result<()> {
    lowering.launch(launch_name("gemv", spec), Spec::Gemv(spec.clone()), args, |schedule| {
        [weight_blocks(schedule), spec.choices(), 1]
    })
}

/// For a kernel that is compiled for one layout and binds its banks: a launch for each group of parts.
pub fn by_layout(lowering: &mut Lowering, pass: &PassLowering, lora: &mut Lora) -> Result<()> {
    lora.expand(lowering)?;
    let mut groups = pass.groups();
    let mut colaunched = take_colaunched(&mut groups, pass, lowering.profile().max_colaunched_rows);
    for Group { variant, mut parts } in groups {
        let mut layouts = vec![pass.pass.layouts[variant.layout]];
        let mut banks = variant.banks;
        if let Some(floats) = colaunched.take() {
            layouts.push(Layout::FLOATS);
            banks[1] = floats.variant.banks[0];
            parts.extend(floats.parts);
        }
        let spec = pass.spec(&parts, layouts);
        let schedule = lowering.schedule(&Spec::Gemv(spec.clone()))?;
        let top_k = pass.common.choices();
        let args = WgslGemvArgs {
            batch: lowering.batch(),
            x: pass.x,
            route: lowering.address_or_null(pass.route),
            width: pass.pass.width,
            count_index: pass.count_index,
            copies: pass.copies,
            top_k,
            layout_index: variant.layout,
            first_bank: banks[0],
            second_bank: banks[1],
            norm: pass.norm,
            parts: pass.part_args(lowering, lora, &parts, &schedule),
        };
        let grid = [weight_blocks(&schedule), spec.tokens.div_ceil(schedule.tokens), top_k];
        lowering.banks = banks;
        lowering.launch(launch_name("gemv", &spec), Spec::Gemv(spec), args, |_| grid)?;
    }
    Ok(())
}

/// Takes out a group of a few rows of floats, such as a delta net's `a` and `b`, if the launch of the first other group
/// can compute them too. That saves a launch for each token. They lie in that launch's second bank, so it has no pairs.
fn take_colaunched<'a>(groups: &mut Vec<Group<'a>>, pass: &PassLowering, max_rows: usize) -> Option<Group<'a>> {
    let common = &pass.common;
    if common.tokens != 1 || common.routing.is_some() || common.norm == Some(NormKind::Layer) {
        return None;
    }
    let is_floats = |group: &Group| pass.pass.layouts[group.variant.layout] == Layout::FLOATS;
    let index = groups.iter().position(is_floats)?;
    let floats = &groups[index];
    let host = groups.get(if index == 0 { 1 } else { 0 })?;
    let are_few = floats.parts.iter().map(|part| part.rows).sum::<usize>() <= max_rows;
    let has_pairs = host.variant.paired || floats.variant.paired;
    let has_room = host.parts.len() + floats.parts.len() <= MAX_PARTS;
    (are_few && has_room && !has_pairs && !is_floats(host)).then(|| groups.remove(index))
}
