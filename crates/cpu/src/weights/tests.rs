//! Every quantisation scheme, whether a codec has it or not, is either refused at load or multiplied correctly.
//! The instruction sets of x86 agree to the bit.

#[path = "../../../../tests/skip.rs"]
mod skip;

use super::*;
use crate::Isa;
use crate::gemm::Lhs;
use crate::memory::{AlignedBuffer, SharedSlice};
use crate::simd::LANES;
use crate::with_simd;
use expert_cache::Slot;
use half::f16;
use lowbeam_codec::{Codec, Levels, Row, Scales, Scheme, Tensor, e4m3_is_nan, e4m3_to_f32};

/// One whole tile, and a part of another.
const ROWS: usize = LANES + 1;

fn all_scales() -> Vec<Scales> {
    let mut all =
        vec![Scales::Row, Scales::Exponent, Scales::Ladder { zero_rung: false }, Scales::Ladder { zero_rung: true }];
    all.push(Scales::E4m3);
    all.extend([0, 16, 32, 48, 128].map(|group| Scales::ZeroPoint { group }));
    all.extend([0, 16, 32, 64].map(|group| Scales::OddSteps { group }));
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
    for (first, second) in
        [(-1, 1), (1, -1), (3, 5), (-16, 16), (-17, 3), (-32, 32), (0, 33), (63, -63), (64, -64), (-128, 127)]
    {
        all.push(Levels::Table([first, second, -1, 2, 0, 1, 3, -3, 4, -4, 6, -6, 8, -8, 12, -12]));
    }
    all.push(Levels::E4m3);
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

    let without_nan = |code: u8| if scheme.levels == Levels::E4m3 && e4m3_is_nan(code) { code - 1 } else { code };
    let codes = (0..cols.next_multiple_of(32)).map(|col| without_nan(code(col) as u8)).collect();
    let factor = if scheme.row_factor { (1 + noise(row, 0, 7) % 4) as f32 / 2.0 } else { 1.0 };
    let plain = Row { codes, factor, ..Row::default() };
    let mut unpacked = match scheme.scales {
        Scales::Row | Scales::Half { .. } => Row { halves: halves(groups, 1), ..plain },
        Scales::TwoLevel { .. } | Scales::OddSteps { .. } => {
            Row { halves: halves(cols / 256, 1), subs: subs(0, 16, 2), ..plain }
        }
        Scales::Ladder { .. } => Row { halves: halves(2, 1), subs: subs(0, 32, 2), ..plain },
        Scales::Exponent => Row { subs: subs(124, 6, 2), ..plain },
        Scales::E4m3 => Row { subs: subs(0, 127, 2), ..plain },
        Scales::ZeroPoint { .. } => return Row { halves: halves(groups, 1), sub_mins: subs(0, 256, 4), ..plain },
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
        Scales::Row | Scales::Half { .. } | Scales::ZeroPoint { .. } => half(group),
        Scales::TwoLevel { .. } => half(col / 256) * sub(),
        Scales::Ladder { zero_rung: false } => (half(0) + sub() * half(1)).exp2(),
        Scales::Ladder { zero_rung: true } if row.subs[group] == 0 => 0.0,
        Scales::Ladder { zero_rung: true } => (half(0) + (sub() - 1.0) * half(1)).exp2() / 2.0,
        Scales::Exponent => (sub() - 128.0).exp2(),
        Scales::OddSteps { .. } => half(col / 256) * (2.0 * sub() + 1.0),
        Scales::E4m3 => e4m3_to_f32(row.subs[group]).into(),
    };
    let minimum = match scheme.scales {
        Scales::Half { min: true, .. } => row.half_mins[group].to_f64(),
        Scales::TwoLevel { min: true, .. } => -row.half_mins[col / 256].to_f64() * f64::from(row.sub_mins[group]),
        Scales::ZeroPoint { .. } => -scale * f64::from(row.sub_mins[group]),
        _ => 0.0,
    };
    (f64::from(scheme.levels.level(row.codes[col])) * scale + minimum) * f64::from(row.factor)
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
    multiply_by(simd, matrix, x, |x, out| {
        matrix.multiply(simd, arena, 0..matrix.tile_count(), x, &mut MatmulScratch::default(), out)
    })
}

/// Multiplies a tile at a time, in a slot of the expert cache.
fn multiply_in_slot<S: Simd>(simd: S, slot: &Slot, matrix: &PackedMatrix, x: Lhs) -> Vec<Lanes> {
    multiply_by(simd, matrix, x, |input, out| {
        for (tile, out) in out.chunks_mut(x.rows).enumerate() {
            // SAFETY: there is no other task.
            unsafe { matrix.multiply_in_slot(simd, slot, tile..tile + 1, input, &mut MatmulScratch::default(), out) };
        }
    })
}

/// Prepares the activations for a matrix, and has `kernel` fill in the results.
fn multiply_by<S: Simd>(
    simd: S,
    matrix: &PackedMatrix,
    x: Lhs,
    kernel: impl FnOnce(MatmulInput, &mut [Lanes]),
) -> Vec<Lanes> {
    let mut activations = QuantizedActivations::default();
    let reservation = activations.reserve(matrix, x.rows);
    let writer = activations.writer();
    for row in 0..x.rows {
        // SAFETY: there is no other task.
        unsafe { writer.write_row(simd, matrix, reservation, row, x.row(row, matrix.cols)) };
    }
    let mut out = vec![[0.0; LANES]; matrix.tile_count() * x.rows];
    kernel(activations.input(reservation, x), &mut out);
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

    for x_rows in [1, 2, 5] {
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
    let shape = |rows| PlaneShape { scheme, rows, cols, col_factors: None };
    if let Err(error) = PackedMatrix::from_quantized(&mut arenas[0].1, shape(0), None, |_, _| {}) {
        assert!(error.cause().contains("the CPU has no kernel for"), "{error}");
        return false;
    }
    let rows: Vec<Row> = (0..ROWS).map(|row| make_row(scheme, cols, row)).collect();
    let expected: Vec<Vec<f64>> =
        rows.iter().map(|row| (0..cols).map(|col| expected_weight(scheme, row, col)).collect()).collect();
    for (isa, arena) in arenas {
        let matrix =
            PackedMatrix::from_quantized(arena, shape(ROWS), None, |row, out| out.clone_from(&rows[row])).unwrap();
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
                    let scheme = Scheme { row_factor: cols == 40, ..Scheme::new(bits, levels, scales) };
                    if check_scheme(&mut arenas, scheme, cols) {
                        accepted_widths.push(bits);
                    }
                }
            }
        }
    }
    accepted_widths.dedup();
    assert_eq!(accepted_widths, [1, 2, 3, 4, 5, 6, 8]);
}

fn random_matrix(codec: Codec, rows: usize, cols: usize) -> Matrix {
    Tensor::random("matrix", codec, rows, cols, 1).unwrap().matrix().unwrap().in_stored_basis()
}

/// All the packed matrices that a codec's matrix is made of.
fn pack(arena: &mut Arena, source: &Matrix) -> Vec<PackedMatrix> {
    match Weight::pack(arena, "matrix", &source.open().unwrap()).unwrap() {
        Weight::Packed(matrix) => vec![matrix],
        Weight::LowRank { paths, .. } => paths.into_iter().flat_map(|path| [path.inner, path.outer]).collect(),
        Weight::Sum { terms, .. } => terms.into_iter().map(|term| term.matrix).collect(),
    }
}

#[test]
fn grids_trellises_and_repacked_codecs_are_multiplied_as_they_decode() {
    const COLS: usize = 768;
    let mut arenas: Vec<_> = Isa::available().into_iter().map(|isa| (isa, arena_for(isa))).collect();
    // With no extensions, AVX-512 decodes grids as it does on processors that lack VBMI.
    arenas.push((arenas[0].0, Arena::new(0, MatmulExtensions::default())));
    let is_wanted = |scheme: Scheme| scheme.grid.is_some() || scheme.trellis.is_some() || scheme.row_factor;
    for codec in Codec::every().filter(|codec| codec.scheme().is_some_and(is_wanted)) {
        let source = random_matrix(codec, ROWS, COLS);
        let opened = source.open().unwrap();
        let decode_row = |row| {
            let mut weights = [0.0; COLS];
            opened.decode_row(row, &mut weights);
            weights.map(f64::from).to_vec()
        };
        let expected: Vec<Vec<f64>> = (0..ROWS).map(decode_row).collect();
        for (isa, arena) in &mut arenas {
            let matrix = pack(arena, &source).remove(0);
            with_simd!(*isa, simd => check_kernels(simd, arena, &matrix, &expected, &format!("{codec}, {isa}")));
        }
    }
}

#[test]
fn packed_matrices_take_at_most_a_tenth_more_than_stored_ones() {
    let mut arena = arena_for(Isa::Portable);
    // TQ1_0 and q1t are held in 2 bits a weight, for the sake of the low-bit GEMV. Floats are held as they are. vbit and
    // blr have small parts, whose last tiles are mostly padding in so few rows.
    let is_exempt =
        |codec| matches!(codec, Codec::Tq1_0 | Codec::Q1t) || codec.scheme().is_none() || codec == Codec::Blr;
    for codec in Codec::every().filter(|&codec| !is_exempt(codec)) {
        let source = random_matrix(codec, 4 * LANES, 2048);
        let packed_bytes: usize = pack(&mut arena, &source).iter().map(PackedMatrix::bytes).sum();
        let stored_bytes = source.stored_bytes();
        assert!(10 * packed_bytes <= 11 * stored_bytes, "{codec}: {stored_bytes} bytes become {packed_bytes}");
    }
}

/// The bits of all the matmuls that a codec's matrix is made of, for the GEMV and for every band of the GEMM.
fn matmul_bits(isa: Isa, codec: Codec, refined: bool) -> Vec<u32> {
    let mut arena = arena_for(isa);
    let mut bits = Vec::new();
    for mut matrix in pack(&mut arena, &random_matrix(codec, 3 * LANES + 1, 768)) {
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
    for codec in Codec::every() {
        for refined in [false, true] {
            let bits = matmul_bits(Isa::AvxVnni, codec, refined);
            assert!(bits == matmul_bits(Isa::Avx2, codec, refined), "{codec}, refined: {refined}");
            assert!(bits == matmul_bits(Isa::Avx512, codec, refined), "{codec}, refined: {refined}");
        }
    }
}

#[test]
fn a_matrix_that_stays_in_its_file_gives_the_same_bits() {
    const COLS: usize = 768;
    let isa = Isa::available()[0];
    let mut arena = arena_for(isa);
    // All codecs share one scratch memory, as they do in a model.
    let mut scratch = MatmulScratch::default();
    let mut slot_memory = AlignedBuffer::default();
    for codec in Codec::every() {
        let source = random_matrix(codec, 2 * LANES + 1, COLS);
        if !source.has_plain_rows() {
            continue;
        }
        let packed = pack(&mut arena, &source).remove(0);
        let in_file = PackedMatrix::from_file(source.open().unwrap(), arena.extensions).unwrap();
        let foreseen_bytes = PackedMatrix::tile_bytes_of(&source, arena.extensions);
        assert!(codec.is_float() || foreseen_bytes == Some(packed.tile_count() * packed.tile_bytes), "{codec}");
        let [expected, found] = [&packed, &in_file].map(|matrix| {
            let mut numbers = vec![0.0; COLS];
            with_simd!(isa, simd => matrix.decode_row(simd, &arena, LANES + 3, &mut scratch, &mut numbers));
            for rows in [1, 5] {
                let data = make_activations(rows, COLS);
                let x = Lhs { data: &data, stride: COLS, rows };
                numbers.extend(with_simd!(isa, simd => multiply(simd, &arena, matrix, x)).as_flattened());
            }
            numbers.into_iter().map(f32::to_bits).collect::<Vec<_>>()
        });
        assert!(found == expected, "{codec}");

        let data = make_activations(1, COLS);
        let x = Lhs { data: &data, stride: COLS, rows: 1 };
        let expected = with_simd!(isa, simd => multiply(simd, &arena, &packed, x));
        for is_filled in [false, true] {
            let slot = Slot { memory: SharedSlice::new(slot_memory.take(in_file.slot_bytes())), is_filled };
            let found = with_simd!(isa, simd => multiply_in_slot(simd, &slot, &in_file, x));
            assert!(found == expected, "{codec}, filled: {is_filled}");
        }
    }
}

#[test]
fn float_weights_in_16_bit_integers_lose_about_what_f16_would() {
    const X_ROWS: usize = 7;
    for cols in [1, 48, 256, 588] {
        // The first rows on both sides are constant, which gives the largest sum that there can be.
        let number = |index: usize| if index < cols { 5e3 } else { (index as f32 * 0.7).sin() };
        let weights: Vec<f32> = (0..ROWS * cols).map(number).collect();
        let mut data: Vec<f32> = (0..X_ROWS * cols).map(number).collect();
        data[cols..2 * cols].fill(0.0);
        data[X_ROWS * cols - 1] = f32::NAN;
        let x = Lhs { data: &data, stride: cols, rows: X_ROWS };
        let opened = Tensor::from_f32("w", vec![ROWS, cols], &weights).matrix().unwrap().open().unwrap();
        let mut arena = Arena::new(0, MatmulExtensions { int16: true, ..MatmulExtensions::default() });
        let matrix = PackedMatrix::from_floats(&mut arena, &opened, Codec::F32).unwrap();
        let length = |numbers: &[f32]| numbers.iter().map(|number| number * number).sum::<f32>().sqrt();
        for isa in Isa::available() {
            let out = with_simd!(isa, simd => multiply(simd, &arena, &matrix, x));
            for (row, weights) in weights.chunks(cols).enumerate() {
                for (x_row, x) in data.chunks(cols).enumerate() {
                    let expected: f32 = weights.iter().zip(x).map(|(weight, x)| weight * x).sum();
                    let found = out[row / LANES * X_ROWS + x_row][row % LANES];
                    let is_close = (found - expected).abs() <= 5e-4 * length(weights) * length(x);
                    let are_nan = found.is_nan() && expected.is_nan();
                    assert!(is_close || are_nan, "{isa}, {cols} columns: {found} is not {expected}");
                }
            }
        }
    }
}
