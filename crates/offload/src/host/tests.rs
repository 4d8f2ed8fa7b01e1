//! The CPU's kernel gives the matmul of the codec's own weights, in both orders of the codes and on each instruction
//! set.

use super::*;
use lowbeam_codec::{Codec, OpenMatrix, Tensor};
use lowbeam_gpu::kernel::pack::{Packer, Sections};
use lowbeam_gpu::kernel::{Target, WgslFeatures};

const FEATURES: WgslFeatures = WgslFeatures {
    max_threads: 256,
    subgroups: false,
    integer_dots: false,
    cooperative_matrices: None,
    emulated: false,
};
const TARGETS: [Target; 2] = [Target::cuda(90, 132, 227 << 10), Target::wgsl(FEATURES, 16, 16 << 10)];
/// The last tile is not full.
const ROWS: usize = 37;

fn multiply(isa: Isa, matrix: &OpenMatrix, sections: &Sections, x: &[f32]) -> Vec<f32> {
    let mut words = vec![0_u32; sections.bytes().div_ceil(4)];
    let packed = &mut bytemuck::cast_slice_mut(&mut words)[..sections.bytes()];
    Packer::new(matrix, sections).pack_into(packed);
    let mut input = vec![InputChunk::zeroed(); x.len().div_ceil(CHUNK_COLUMNS)];
    with_simd!(isa, simd => {
        vectorized!(simd, quantize(simd, x, sections.layout.bytewise, &mut input));
        let tiles = 0..sections.rows.div_ceil(TILE_ROWS);
        tiles.flat_map(|tile| multiply_tile(simd, sections, packed, tile, &input)).take(sections.rows).collect()
    })
}

/// Visits each codec that the kernel takes, for each target and instruction set.
fn each_layout(mut test: impl FnMut(Codec, Isa, &OpenMatrix, &Sections)) {
    for codec in Codec::every() {
        // The last chunk is not full, where the codec allows that.
        let cols = 296_usize.next_multiple_of(codec.col_multiple());
        let matrix = Tensor::random("weight", codec, ROWS, cols, 1).unwrap().matrix().unwrap().in_stored_basis();
        let all_sections = TARGETS.iter().filter_map(|target| Sections::of(&matrix, target).unwrap());
        for sections in all_sections.filter(|sections| sections.layout.has_plain_chunks()) {
            for isa in Isa::available() {
                test(codec, isa, &matrix.open().unwrap(), &sections);
            }
        }
    }
}

#[test]
fn every_plain_layout_multiplies_rightly() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut tested = Vec::new();
    each_layout(|codec, isa, matrix, sections| {
        // Groups differ widely in size, and one is all zeros.
        let size = |column: usize| [1.0, 0.0, 30.0, 1e-3, 2.0][column / 32 % 5];
        let x: Vec<f32> = (0..matrix.cols()).map(|column| size(column) * (rng.f32() - 0.4)).collect();
        let mut weights = vec![0.0; x.len()];
        for (row, found) in multiply(isa, matrix, sections, &x).into_iter().enumerate() {
            matrix.decode_row(row, &mut weights);
            let products = || weights.iter().zip(&x).map(|(weight, x)| weight * x);
            let expected: f32 = products().sum();
            let tolerance = 3e-4 * products().map(|product| product * product).sum::<f32>().sqrt();
            assert!((found - expected).abs() <= tolerance, "{codec} on {isa}, row {row}: {found}, not {expected}");
        }
        tested.push(codec);
    });
    use Codec::*;
    for codec in [Q4_0, Q4K, Q5K, Q6K, Q3K, Q2K, Q8_0, Iq4Xs, Mxfp4, Nvfp4, Q4tp, Q2tp, Q1g] {
        assert!(tested.contains(&codec), "{codec}");
    }
}

#[test]
fn a_nan_reaches_every_result() {
    each_layout(|codec, isa, matrix, sections| {
        let mut x = vec![1.0; matrix.cols()];
        x[77] = f32::NAN;
        assert!(multiply(isa, matrix, sections, &x).iter().all(|y| y.is_nan()), "{codec} on {isa}");
    });
}
