//! Every quantisation scheme, whether a codec has it or not, is either refused at load or multiplied correctly.
//! The instruction sets of x86 agree to the bit.

#[path = "../../../../tests/skip.rs"]
mod skip;

use super::*;
use crate::Isa;
use crate::gemm::Lhs;
use crate::isa::with_simd;
use crate::simd::LANES;
use half::f16;
use lowbeam_codec::{Codec, Levels, Row, Scales, Scheme, Tensor};

/// One whole tile, and a part of another.
const ROWS: usize = LANES + 1;

fn all_scales() -> Vec<Scales> {
    let mut all =
        vec![Scales::Row, Scales::Exponent, Scales::Ladder { zero_rung: false }, Scales::Ladder { zero_rung: true }];
    for min in [false, true] {
        all.extend([0, 1, 8, 16, 24, 32, 48, 64, 96, 128, 256, 1024].map(|group| Scales::Half { group, min }));
        all.extend([0, 8, 16, 24, 32, 64, 128].map(|group| Scales::TwoLevel { group, min }));
    }
    all
}

/// Offsets and tables on both sides of each bound at which the kernels change.
fn all_levels() -> Vec<Levels> {
    let offsets = [0, 1, 2, 4, 8, 14, 15, 16, 17, 30, 31, 32, 33, 127, 128, 240, 255];
    let mut all = offsets.map(Levels::Offset).to_vec();
    for (first, second) in [(-1, 1), (1, -1), (3, 5), (-16, 16), (-17, 3), (-32, 32), (0, 33), (-128, 127)] {
        all.push(Levels::Table([first, second, -1, 2, 0, 1, 3, -3, 4, -4, 6, -6, 8, -8, 12, -12]));
    }
    all
}

/// A fixed, well-mixed number for any three indices.
fn noise(row: usize, index: usize, salt: usize) -> usize {
    let seed = (row * 7919 + index * 104_729 + salt * 1_299_709 + 1) as u64;
    let mixed = seed.wrapping_mul(0x9E37_79B9_7F4A_7C15);
    ((mixed ^ mixed >> 29).wrapping_mul(0xBF58_476D_1CE4_E5B9) >> 40) as usize
}

/// A row of a scheme, with arbitrary codes and scales. Row 0 has only the lowest code, and row 1 only the highest.
fn make_row(scheme: Scheme, cols: usize, row: usize) -> Row {
    let code_count = 1 << scheme.bits;
    let code = |col| match row {
        0 => 0,
        1 => code_count - 1,
        _ => noise(row, col, 0) % code_count,
    };
    let halves = |count: usize, salt: usize| -> Vec<f16> {
        (0..count).map(|i| f16::from_f32((1 + noise(row, i, salt) % 16) as f32 / 64.0)).collect()
    };
    let groups = cols.div_ceil(scheme.scales.group_size().unwrap_or(cols));
    let subs = |lowest: usize, count: usize, salt: usize| -> Vec<u8> {
        (0..groups).map(|i| (lowest + noise(row, i, salt) % count) as u8).collect()
    };

    let codes = (0..cols.next_multiple_of(32)).map(|col| code(col) as u8).collect();
    let plain = Row { codes, ..Row::default() };
    let mut unpacked = match scheme.scales {
        Scales::Row | Scales::Half { .. } => Row { halves: halves(groups, 1), ..plain },
        Scales::TwoLevel { .. } => Row { halves: halves(cols / 256, 1), subs: subs(0, 16, 2), ..plain },
        Scales::Ladder { .. } => Row { halves: halves(2, 1), subs: subs(0, 32, 2), ..plain },
        Scales::Exponent => Row { subs: subs(124, 6, 2), ..plain },
        Scales::ZeroPoint { .. } | Scales::OddSteps { .. } | Scales::E4m3 => plain,
    };
    if scheme.scales.has_min() {
        unpacked.half_mins = halves(unpacked.halves.len(), 3);
        unpacked.sub_mins = subs(0, 16, 4)[..unpacked.subs.len()].to_vec();
    }
    unpacked
}

/// One weight, by the formulas in the documentation of [`Scales`].
fn expected_weight(scheme: Scheme, row: &Row, col: usize) -> f64 {
    let group = scheme.scales.group_size().map_or(0, |size| col / size);
    let half = |index: usize| row.halves[index].to_f64();
    let sub = || f64::from(row.subs[group]);
    let scale = match scheme.scales {
        Scales::Row | Scales::Half { .. } => half(group),
        Scales::TwoLevel { .. } => half(col / 256) * sub(),
        Scales::Ladder { zero_rung: false } => (half(0) + sub() * half(1)).exp2(),
        Scales::Ladder { zero_rung: true } if row.subs[group] == 0 => 0.0,
        Scales::Ladder { zero_rung: true } => (half(0) + (sub() - 1.0) * half(1)).exp2() / 2.0,
        Scales::Exponent => (sub() - 128.0).exp2(),
        Scales::ZeroPoint { .. } | Scales::OddSteps { .. } | Scales::E4m3 => unreachable!("refused at load"),
    };
    let minimum = match scheme.scales {
        Scales::Half { min: true, .. } => row.half_mins[group].to_f64(),
        Scales::TwoLevel { min: true, .. } => -row.half_mins[col / 256].to_f64() * f64::from(row.sub_mins[group]),
        _ => 0.0,
    };
    f64::from(scheme.levels.level(row.codes[col])) * scale + minimum
}

/// Rows of whole numbers that reach 127 in every group, so that quantising them loses nothing. Row 0 is all 127, which
/// gives the greatest sums.
fn make_activations(rows: usize, cols: usize) -> Vec<f32> {
    let activation =
        |row, col| if row == 0 || col % 32 == 0 { 127.0 } else { (noise(row, col, 5) % 255) as f32 - 127.0 };
    (0..rows * cols).map(|index| activation(index / cols, index % cols)).collect()
}

/// Multiplies a matrix by all rows of `x`. The result is `[tile][row]`.
fn multiply<S: Simd>(simd: S, arena: &Arena, matrix: &PackedMatrix, x: Lhs) -> Vec<Lanes> {
    let mut activations = QuantizedActivations::default();
    let reservation = activations.reserve(matrix, x.rows);
    let writer = activations.writer();
    for row in 0..x.rows {
        // SAFETY: there is no other task.
        unsafe { writer.write_row(simd, matrix, reservation, row, x.row(row, matrix.cols)) };
    }
    let tiles = matrix.tile_count();
    let mut out = vec![[0.0; LANES]; tiles * x.rows];
    matrix.multiply(simd, arena, 0..tiles, activations.input(reservation, x), &mut MatmulScratch::default(), &mut out);
    out
}

/// An arena whose matrices take the integer kernels of an instruction set.
fn arena_for(isa: Isa) -> Arena {
    Arena::new(0, MatmulExtensions { amx: None, ..MatmulExtensions::of(isa) })
}

/// Checks the dequantisation, the GEMV and the GEMM of a matrix against its `expected` rows.
fn check_kernels<S: Simd>(simd: S, arena: &Arena, matrix: &PackedMatrix, expected: &[Vec<f64>], name: &str) {
    let cols = matrix.cols;
    let mut scratch = MatmulScratch::default();
    let mut decoded = vec![0.0; cols];
    for (row, expected) in expected.iter().enumerate() {
        matrix.decode_row(simd, arena, row, &mut scratch, &mut decoded);
        for (&found, expected) in decoded.iter().zip(expected) {
            assert!((f64::from(found) - expected).abs() <= 1e-5 * expected.abs(), "{name}: {found} is not {expected}");
        }
    }

    for x_rows in [2, 5] {
        let data = make_activations(x_rows, cols);
        let x = Lhs { data: &data, stride: cols, rows: x_rows };
        let out = multiply(simd, arena, matrix, x);
        for (row, weights) in expected.iter().enumerate() {
            for x_row in 0..x_rows {
                let terms = weights.iter().zip(x.row(x_row, cols)).map(|(weight, &x)| weight * f64::from(x));
                let sum: f64 = terms.clone().sum();
                let allowed = 1e-4 * terms.map(f64::abs).sum::<f64>();
                let found = f64::from(out[row / LANES * x_rows + x_row][row % LANES]);
                assert!((found - sum).abs() <= allowed, "{name}, {x_rows} rows: {found} is not {sum}");
            }
        }
    }
}

/// Returns whether the scheme was accepted.
fn check_scheme(arenas: &mut [(Isa, Arena)], scheme: Scheme, cols: usize) -> bool {
    if let Err(error) = QuantizedTiles::new(scheme, cols, None) {
        assert!(error.cause().contains("the CPU has no kernel for"), "{error}");
        return false;
    }
    let rows: Vec<Row> = (0..ROWS).map(|row| make_row(scheme, cols, row)).collect();
    let expected: Vec<Vec<f64>> =
        rows.iter().map(|row| (0..cols).map(|col| expected_weight(scheme, row, col)).collect()).collect();
    for (isa, arena) in arenas {
        let format = QuantizedTiles::new(scheme, cols, None).unwrap();
        let matrix =
            PackedMatrix::from_quantized(arena, format, ROWS, None, |row, out| out.clone_from(&rows[row])).unwrap();
        let name = format!("{scheme:?}, {cols} columns, {isa}");
        with_simd!(*isa, simd => check_kernels(simd, arena, &matrix, &expected, &name));
    }
    true
}

#[test]
fn every_scheme_is_refused_or_multiplied_correctly() {
    let mut arenas: Vec<_> = Isa::available().into_iter().map(|isa| (isa, arena_for(isa))).collect();
    let mut accepted_widths = Vec::new();
    for bits in (0..=9).chain([16, 32, 64, 255]) {
        for levels in all_levels() {
            for scales in all_scales() {
                for cols in [40, 512] {
                    if check_scheme(&mut arenas, Scheme::new(bits, levels, scales), cols) {
                        accepted_widths.push(bits);
                    }
                }
            }
        }
    }
    accepted_widths.dedup();
    assert_eq!(accepted_widths, [1, 2, 3, 4, 5, 6, 8]);
}

/// The bits of all the matmuls that a codec's matrix is made of, for the GEMV and for every band of the GEMM.
fn matmul_bits(isa: Isa, codec: Codec, refined: bool) -> Vec<u32> {
    let mut arena = arena_for(isa);
    let source = Tensor::random("matrix", codec, 3 * LANES + 1, 768, 1).unwrap().matrix().unwrap();
    let matrices = match Weight::pack(&mut arena, "matrix", &source.open().unwrap()).unwrap() {
        Weight::Packed(matrix) => vec![matrix],
        Weight::LowRank { paths, .. } => paths.into_iter().flat_map(|path| [path.inner, path.outer]).collect(),
        Weight::Sum { terms, .. } => terms.into_iter().map(|term| term.matrix).collect(),
    };
    let mut bits = Vec::new();
    for mut matrix in matrices {
        assert!(matrix.quantized().is_none_or(|format| format.avx_vnni.is_some() == (isa == Isa::AvxVnni)));
        if refined {
            matrix.refine_activations();
        }
        for rows in [1, 2, 23] {
            let data: Vec<f32> = (0..rows * matrix.cols).map(|i| (noise(rows, i, 6) as f32).sin()).collect();
            let x = Lhs { data: &data, stride: matrix.cols, rows };
            let out = with_simd!(isa, simd => multiply(simd, &arena, &matrix, x));
            bits.extend(out.as_flattened().iter().map(|sum| sum.to_bits()));
        }
    }
    bits
}

#[test]
fn avx_vnni_has_the_bits_of_avx2_and_avx512() {
    if !Isa::available().contains(&Isa::AvxVnni) {
        return skip::for_hardware("this CPU has no AVX-512 to stand in for AVX-VNNI");
    }
    for &codec in Codec::ALL.iter() {
        for refined in [false, true] {
            let bits = matmul_bits(Isa::AvxVnni, codec, refined);
            assert!(bits == matmul_bits(Isa::Avx2, codec, refined), "{codec}, refined: {refined}");
            assert!(bits == matmul_bits(Isa::Avx512, codec, refined), "{codec}, refined: {refined}");
        }
    }
}
