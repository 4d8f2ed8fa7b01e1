//! What images need: their features in a decoder's rows, M-RoPE, attention within an image, and a vision tower's ops.

use super::attention::{Layer, sparse};
use super::tolerance::{EXACT, HALF};
use crate::conformance::Case;
use crate::conformance::random_plan::RandomPlan;
use crate::conformance::script::{PATCHES, WITH_IMAGES};
use lowbeam_codec::Codec;
use lowbeam_plan::{Attention, Result, Sparsity, Value};

pub fn cases() -> Vec<Case> {
    let with_mrope = Layer { rotary_dim: Some(16), has_mrope: true, ..Layer::new(4, 2, 32) };
    let sparse = sparse(with_mrope, [2, 32], Sparsity { block_len: 4, kept_blocks: 9 });
    let decoder_cases = [
        Case::of_ops("images in the embedding, and after two layers", HALF, features),
        Case { name: "images with M-RoPE in sparse attention".into(), ..sparse },
        Case::of_ops("images with M-RoPE by itself", EXACT, move |plan| {
            let x = plan.input(3 * 45, 2.0)?;
            plan.builder.rope(x, with_mrope.rope(45, 14))
        }),
        Case::of_ops("images seen whole", HALF, seen_whole),
    ];
    let mut cases = Vec::from(decoder_cases.map(|case| Case { scripts: &WITH_IMAGES, ..case }));
    let patches = Case::of_ops("images as patches, with heads of 72", HALF, |plan| {
        let layer = Layer { has_mrope: true, ..Layer::new(2, 2, 72) };
        attend(plan, layer, Attention { bidirectional: true, ..layer.attention() })
    });
    cases.push(Case { scripts: &PATCHES, ..patches });
    cases
}

/// A residual stream that takes images' embeddings, and DeepStack's features after each of two clipped matmuls.
fn features(plan: &mut RandomPlan) -> Result<Value> {
    const WIDTH: usize = 299;
    let embedded = plan.input(WIDTH, 1.0)?;
    let mut x = plan.builder.embed_images(embedded)?;
    for [min, max] in [[-0.1, 0.2], [f32::NEG_INFINITY, 0.1]] {
        let projected = plan.linear(x, Codec::F16, WIDTH)?;
        let clipped = plan.builder.clamp(projected, min, max)?;
        let sum = plan.builder.add(x, clipped)?;
        x = plan.builder.add_image_features(sum)?;
    }
    Ok(x)
}

/// The sum of a layer that sees whole images, one that does so with a window shorter than an image, and a causal one. A
/// matmul follows, so that a prefill device has work, and cuts the step into chunks.
fn seen_whole(plan: &mut RandomPlan) -> Result<Value> {
    let full = Layer::new(3, 1, 32);
    let windowed = Layer { window: Some(20), ..full };
    let mut sum = attend(plan, full, full.attention())?;
    for layer in [full, windowed] {
        let attended = attend(plan, layer, Attention { sees_whole_images: true, ..layer.attention() })?;
        sum = plan.builder.add(sum, attended)?;
    }
    plan.linear(sum, Codec::F16, 48)
}

fn attend(plan: &mut RandomPlan, layer: Layer, attention: Attention) -> Result<Value> {
    let q = layer.queries(plan)?;
    let k = layer.keys(plan)?;
    let v = layer.values(plan)?;
    plan.builder.attention(q, k, v, attention)
}
