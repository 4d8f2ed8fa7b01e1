//! Compares one matmul of a unit with the CPU's, before the unit is trusted.

use half::f16;
use lowbeam_place::f16_matmul::{MatmulShape, MatmulUnit, WeightFormat};
use lowbeam_plan::{Result, ensure};
use std::sync::Arc;

/// The RMS error allowed, relative to the RMS of the results.
const TOLERANCE: f32 = 0.01;

/// Opens a unit for int8 weights if that passes its test, and otherwise one for f16.
pub fn narrowest_sound_unit(open: impl Fn(WeightFormat) -> Result<Arc<dyn MatmulUnit>>) -> Result<Arc<dyn MatmulUnit>> {
    let open_and_test = |format: WeightFormat| -> Result<Arc<dyn MatmulUnit>> {
        let unit = open(format)?;
        test(unit.as_ref())?;
        Ok(unit)
    };
    // Some matrices are f16 in any case, so that format must work.
    let f16_unit = open_and_test(WeightFormat::F16)?;
    Ok(open_and_test(WeightFormat::Int8).unwrap_or(f16_unit))
}

/// The three sides differ, and Core ML pads rows of this length, so that any mistake in a layout shows.
fn test(unit: &dyn MatmulUnit) -> Result<()> {
    let shape = MatmulShape { rows: 64, outputs: 72, inputs: 96, weight_format: unit.narrowest_format() };
    let codes: Vec<i8> = (0..shape.outputs * shape.inputs).map(hashed_byte).collect();
    let weights: Vec<f16> = codes.iter().map(|&code| f16::from_f32(f32::from(code) / 128.0)).collect();
    let x: Vec<f16> = (0..shape.rows * shape.inputs).map(|index| hashed_byte(codes.len() + index).into()).collect();
    let weight_bytes: &[u8] = match shape.weight_format {
        WeightFormat::Int8 => bytemuck::cast_slice(&codes),
        WeightFormat::F16 => bytemuck::cast_slice(&weights),
    };
    let mut found = vec![f16::NAN; shape.rows * shape.outputs];
    unit.multiply(shape, &x, weight_bytes, &mut found)?;

    let mut squared_error = 0.0;
    let mut squared_size = 0.0;
    for (x_row, found_row) in x.chunks(shape.inputs).zip(found.chunks(shape.outputs)) {
        for (weight_row, found) in weights.chunks(shape.inputs).zip(found_row) {
            let expected = dot(x_row, weight_row);
            squared_error += (expected - found.to_f32()).powi(2);
            squared_size += expected * expected;
        }
    }
    let error = f32::sqrt(squared_error / squared_size);
    ensure!(error <= TOLERANCE, "its matmuls differ from the CPU's by {:.0}%", 100.0 * error);
    Ok(())
}

/// A number that looks random.
fn hashed_byte(index: usize) -> i8 {
    ((index as u32).wrapping_mul(2_654_435_761).rotate_left(11).wrapping_mul(40_503) >> 24) as i8
}

fn dot(a: &[f16], b: &[f16]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a.to_f32() * b.to_f32()).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A unit that takes only f16 weights, and puts each row of results `row_stride` numbers after the last.
    struct Strided {
        format: WeightFormat,
        row_stride: usize,
    }

    impl MatmulUnit for Strided {
        fn describe(&self) -> String {
            format!("{:?}", self.format)
        }

        fn narrowest_format(&self) -> WeightFormat {
            self.format
        }

        fn longest_side(&self) -> usize {
            128
        }

        fn multiply(&self, shape: MatmulShape, x: &[f16], weights: &[u8], out: &mut [f16]) -> Result<()> {
            ensure!(self.format == WeightFormat::F16, "no int8");
            let weights: &[f16] = bytemuck::cast_slice(weights);
            for (x_row, out_row) in x.chunks(shape.inputs).zip(out.chunks_mut(self.row_stride)) {
                for (weight_row, result) in weights.chunks(shape.inputs).zip(out_row) {
                    *result = f16::from_f32(dot(x_row, weight_row));
                }
            }
            Ok(())
        }
    }

    #[test]
    fn a_unit_is_trusted_only_in_a_format_that_matches_the_cpu() {
        let open = |row_stride| narrowest_sound_unit(|format| Ok(Arc::new(Strided { format, row_stride })));
        assert_eq!(open(72).unwrap().describe(), "F16");
        let error = open(96).err().unwrap();
        assert!(error.to_string().contains("differ from the CPU's"), "{error}");
    }
}
