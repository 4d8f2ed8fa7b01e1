//! The dot product, the norms and RoPE.

use crate::{Norm, NormKind, Rope, RopePosition};

/// Sums in eight interleaved parts, which rounds less than one running sum and lets the compiler vectorise.
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let (a_groups, a_rest) = a.as_chunks::<8>();
    let (b_groups, b_rest) = b.as_chunks::<8>();
    let mut sums = [0.0f32; 8];
    for (a_group, b_group) in a_groups.iter().zip(b_groups) {
        for lane in 0..8 {
            sums[lane] += a_group[lane] * b_group[lane];
        }
    }
    let rest: f32 = a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum();
    sums.iter().sum::<f32>() + rest
}

/// RMSNorm or LayerNorm of one row, or of one head.
pub fn normalize(norm: &Norm, x: &[f32]) -> Vec<f32> {
    let len = x.len() as f32;
    let mean = match norm.kind {
        NormKind::Layer => x.iter().sum::<f32>() / len,
        NormKind::Rms => 0.0,
    };
    let centred: Vec<f32> = x.iter().map(|x| x - mean).collect();
    let scale = 1.0 / (dot(&centred, &centred) / len + norm.epsilon).sqrt();
    let bias = |i: usize| norm.bias.as_ref().map_or(0.0, |bias| bias[i]);
    (0..x.len()).map(|i| centred[i] * scale * norm.weight[i] + bias(i)).collect()
}

/// Applies RoPE to one head, in place.
pub fn rotate(rope: &Rope, position: RopePosition, head: &mut [f32]) {
    let pairs = rope.frequencies.len();
    for pair in 0..pairs {
        let (cos, sin) = rope.cos_sin(position, pair);
        let first = head[pair];
        let second = head[pair + pairs];
        head[pair] = first * cos - second * sin;
        head[pair + pairs] = second * cos + first * sin;
    }
}
