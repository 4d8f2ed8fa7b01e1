//! Packed matrices hold their codecs' weights, in little more than their files' bytes.

use super::*;
use crate::kernel::target::WgslFeatures;
use lowbeam_codec::{Levels, Matrix, Tensor};
use lowbeam_plan::Remedy;

const FEATURES: WgslFeatures = WgslFeatures {
    max_threads: 256,
    subgroups: false,
    integer_dots: false,
    cooperative_matrices: None,
    emulated: false,
};
const TARGETS: [Target; 2] = [Target::cuda(90, 132, 227 << 10), Target::wgsl(FEATURES, 16, 16 << 10)];

fn random(codec: Codec, rows: usize, cols: usize) -> Matrix {
    Tensor::random("weight", codec, rows, cols, 1).unwrap().matrix().unwrap().in_stored_basis()
}

fn pack_for_each_target(matrix: &OpenMatrix, codec: Codec) -> Vec<Packed> {
    TARGETS.iter().map(|target| whole(matrix, codec, target).unwrap()).collect()
}

#[test]
fn every_codec_keeps_its_codes() {
    for codec in Codec::every() {
        let matrix = random(codec, 24, 512).open().unwrap();
        for target in &TARGETS {
            let outer_bits = low_rank(&matrix, codec, target).unwrap().map(|factors| factors.outer.layout.bits);
            assert_eq!(outer_bits, (codec == Codec::Blr).then_some(1));
        }
        for packed in pack_for_each_target(&matrix, codec) {
            assert_eq!(packed.layout.bits == 16, codec.is_float() || codec == Codec::Blr, "{codec}");
            assert!(packed.layout.chunk_bytes().is_multiple_of(16), "{codec}");
        }
    }
}

#[test]
fn every_weight_is_read_back() {
    // Outliers are left to the kernels' tests, and these two codecs are rounded to f16.
    for codec in Codec::every().filter(|codec| !matches!(codec, Codec::F32 | Codec::Blr)) {
        let cols = 288_usize.next_multiple_of(codec.col_multiple());
        let matrix = random(codec, 19, cols).open().unwrap();
        let mut expected = vec![0.0; cols];
        for packed in pack_for_each_target(&matrix, codec) {
            for row in 0..matrix.rows() {
                match matrix.form() {
                    Form::Plane(plane) => plane.decode_row(row, &mut expected),
                    _ => matrix.decode_row(row, &mut expected),
                }
                let tolerance = 1e-5 * range::peak(expected.iter().copied());
                for (column, &expected) in expected.iter().enumerate() {
                    let found = read_back::weight(&packed, row, column);
                    assert!(
                        (found - expected).abs() <= tolerance,
                        "{codec} at {row}, {column}: {found} for {expected}"
                    );
                }
            }
        }
    }
}

#[test]
fn vbit_rows_of_one_width_keep_their_codes() {
    let rows_of_one_width = random(Codec::VbitRo, 20, 128).select_rows([0, 5, 10, 15]).unwrap();
    for packed in pack_for_each_target(&rows_of_one_width.open().unwrap(), Codec::VbitRo) {
        assert!(packed.layout.has_integer_codes() && !packed.layout.bit_planes);
    }
}

#[test]
fn a_scale_for_each_16_weights_is_refused_before_any_row_is_read() {
    let quantized = Quantized {
        codec: Codec::Q4_1,
        scheme: Scheme::new(4, Levels::Offset(0), Scales::Half { group: 16, min: true }),
        shape: Shape::unpadded(16, 128),
        column_factors: None,
        unpack_row: &|_, _| unreachable!("the scheme is checked first"),
    };
    for target in &TARGETS {
        let error = quantized.pack(target).err().unwrap();
        assert_eq!(error.cause(), "the GPU kernels cannot read Q4_1, which has a scale for each 16 weights");
        assert!(error.remedies().contains(&Remedy::UseCpu));
    }
}
