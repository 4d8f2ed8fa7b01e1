//! Chooses between GEMV and GEMM for each pass of fused projections.

use super::lora::Lora;
use super::pass::PassLowering;
use super::{gemm, gemv};
use crate::kernel::{Layout, MAX_PARTS, Spec};
use crate::load::{Buffer, LoadedStage};
use crate::lower::context::Lowering;
use crate::lower::transform::transform_input;
use lowbeam_plan::Result;
use lowbeam_plan::stage::FusedProjections;

/// The columns that one warp of CUDA's GEMV holds. It cannot transform shorter Hadamard blocks.
const MIN_OWN_HADAMARD_LEN: usize = 256;

#[derive(PartialEq)]
enum Way {
    MixedGemv,
    GemvByLayout,
    Gemm,
}

pub fn projections(lowering: &mut Lowering, loaded: &LoadedStage, fused: &FusedProjections) -> Result<()> {
    let mut lora = Lora::shrink(lowering, loaded, fused)?;
    // A pass that slices its columns leaves a row for each slice, which the next pass adds up.
    let mut input_summands = 1;
    let may_slice = slices_fit(lowering, loaded, fused, lora.has_addends());
    for pass in &loaded.passes {
        let pass = PassLowering::new(lowering, fused, loaded.norm, pass, lora.has_addends(), input_summands, may_slice);
        let way = choose_way(lowering, &pass);
        let pass = with_transformed_input(lowering, loaded, fused, pass, &way)?;
        match way {
            Way::MixedGemv => gemv::mixed(lowering, &pass, &mut lora)?,
            Way::GemvByLayout => gemv::by_layout(lowering, &pass, &mut lora)?,
            Way::Gemm => gemm::gemm(lowering, &pass, &mut lora)?,
        }
        input_summands = pass.common.column_slices;
    }
    Ok(())
}

/// Sees to any transform of the pass's input: in the pass's own kernels where they can, and otherwise by a launch.
fn with_transformed_input<'a>(
    lowering: &mut Lowering,
    loaded: &LoadedStage,
    fused: &FusedProjections,
    pass: PassLowering<'a>,
    way: &Way,
) -> Result<PassLowering<'a>> {
    let Some(transform) = pass.pass.transform else { return Ok(pass) };
    match pass.with_own_hadamard(lowering, fused, loaded.norm) {
        Some(transforming) if can_apply_hadamard(lowering, &transforming, way) => Ok(transforming),
        _ => transform_input(lowering, fused, loaded.norm, transform).map(|()| pass),
    }
}

/// CUDA's `prepare` can, and so can its GEMV of integers. They round differently, so deterministic steps use neither.
fn can_apply_hadamard(lowering: &mut Lowering, pass: &PassLowering, way: &Way) -> bool {
    let common = &pass.common;
    let is_cuda = lowering.target.wgsl_features().is_none();
    if !is_cuda || common.deterministic || common.hadamard_len < MIN_OWN_HADAMARD_LEN {
        return false;
    }
    let multiplies_integers = !common.dequantizes_to_f16() && pass.pass.layouts.iter().all(Layout::has_integer_codes);
    *way == Way::Gemm || (multiplies_integers && common.column_slices == 1 && mixed_gemv_fits(lowering, pass))
}

/// Whether the stage's passes may slice their columns. Only the GEMV can write slices or add them up, so it must have
/// room for each pass that would do either.
fn slices_fit(lowering: &mut Lowering, loaded: &LoadedStage, fused: &FusedProjections, has_addends: bool) -> bool {
    let mut input_summands = 1;
    for pass in &loaded.passes {
        let pass = PassLowering::new(lowering, fused, loaded.norm, pass, has_addends, input_summands, true);
        if (input_summands > 1 || pass.common.column_slices > 1) && !mixed_gemv_fits(lowering, &pass) {
            return false;
        }
        input_summands = pass.common.column_slices;
    }
    true
}

fn choose_way(lowering: &mut Lowering, pass: &PassLowering) -> Way {
    let profile = lowering.profile();
    if profile.gemv_mixes_layouts {
        return if suits_mixed_gemv(lowering, pass) { Way::MixedGemv } else { Way::Gemm };
    }
    let tokens = pass.common.tokens;
    let rows_per_matrix = match pass.common.routing {
        Some(routing) => profile.expert_rows_factor * tokens * routing.top_k / routing.experts,
        None => tokens,
    };
    let needs_one_kernel = lowering.deterministic && !profile.kernels_round_alike;
    if needs_one_kernel || rows_per_matrix >= profile.gemm_min_rows { Way::Gemm } else { Way::GemvByLayout }
}

fn suits_mixed_gemv(lowering: &mut Lowering, pass: &PassLowering) -> bool {
    let profile = lowering.profile();
    let tokens = pass.common.tokens;
    if lowering.deterministic {
        // The GEMV must give the GEMM's bits. So it must round its input as `prepare` does, by the peak of the whole
        // row, and of blr's second pass it sees the whole row only if there is one part.
        let sees_whole_rows = pass.pass.input != Buffer::LowRank || pass.pass.parts.len() == 1;
        return tokens == 1 && sees_whole_rows && mixed_gemv_fits(lowering, pass);
    }
    // A block of the GEMV holds the whole input, which for a large model is more than a small card has room for. The
    // GEMM streams it.
    if tokens == 1 {
        return mixed_gemv_fits(lowering, pass);
    }
    // A block holds all rows of the input, and must still have room to stream the weights.
    let is_small_batch = profile.small_batch_tokens.is_some_and(|most| tokens <= most);
    let is_narrow = pass.pass.width <= profile.small_batch_max_cols;
    is_small_batch && is_narrow && pass.common.routing.is_none() && mixed_gemv_fits(lowering, pass)
}

/// Whether each of its launches would have a schedule that fits the device.
fn mixed_gemv_fits(lowering: &mut Lowering, pass: &PassLowering) -> bool {
    pass.all_parts().chunks(MAX_PARTS).all(|parts| {
        let spec = pass.spec(parts, pass.pass.layouts.clone());
        lowering.schedule(&Spec::Gemv(spec)).is_ok()
    })
}
