//! Apple's Neural Engine, through Core ML, as a unit that multiplies in f16. Internal to lowbeam.
//!
//! It has not yet run on Apple hardware. Only `apple.rs` needs macOS.

#[cfg(target_os = "macos")]
mod apple;
pub mod program;

use half::f16;
use lowbeam_place::half::{Form, HalfEngine, Sides, Unit};
use lowbeam_plan::{Result, ensure};
use std::sync::Arc;

/// The Neural Engine, with int8 weights where Core ML takes them (macOS 26), and otherwise with f16.
pub fn open() -> Result<HalfEngine> {
    #[cfg(target_os = "macos")]
    return first_sound(|form| Ok(Arc::new(apple::NeuralEngine::new(form)?)));
    #[cfg(not(target_os = "macos"))]
    first_sound(|_| Err(lowbeam_plan::Error::new("only a Mac has a Neural Engine")))
}

fn first_sound(open: impl Fn(Form) -> Result<Arc<dyn Unit>>) -> Result<HalfEngine> {
    let sound = |form| open(form).and_then(|unit| check(unit.as_ref()).map(|()| HalfEngine(unit)));
    // Some matrices are f16 in any case.
    sound(Form::F16).map(|halves| sound(Form::Int8).unwrap_or(halves))
}

/// Compares a product with the CPU's. Its sides differ, and its rows of results need padding, so that any wrong layout shows.
fn check(unit: &dyn Unit) -> Result<()> {
    let sides = Sides { rows: 64, outputs: 72, inputs: 96, form: unit.form() };
    let code = |at: usize| ((at as u32).wrapping_mul(2_654_435_761).rotate_left(11).wrapping_mul(40_503) >> 24) as i8;
    let codes: Vec<i8> = (0..sides.outputs * sides.inputs).map(code).collect();
    let halves: Vec<f16> = codes.iter().map(|&code| f16::from_f32(f32::from(code) / 128.0)).collect();
    let x: Vec<f16> = (0..sides.rows * sides.inputs).map(|at| code(at + codes.len()).into()).collect();
    let weights = if unit.form() == Form::Int8 { bytemuck::cast_slice(&codes) } else { bytemuck::cast_slice(&halves) };
    let mut found = vec![f16::NAN; sides.rows * sides.outputs];
    unit.multiply(sides, &x, weights, &mut found)?;
    let dot = |a: &[f16], b: &[f16]| a.iter().zip(b).map(|(a, b)| a.to_f32() * b.to_f32()).sum::<f32>();
    let expected = x.chunks(sides.inputs).flat_map(|x| halves.chunks(sides.inputs).map(|row| dot(x, row)));
    let add = |[error, size]: [f32; 2], (a, b): (f32, f16)| [error + (a - b.to_f32()).powi(2), size + a * a];
    let [error, size] = expected.zip(found).fold([0.0; 2], add);
    let error = (error / size).sqrt();
    ensure!(error <= 0.01, "its products differ from the CPU's by {:.0}%", 100.0 * error);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Multiplies f16 weights, with each row of results so many numbers after the last.
    struct Strided(Form, usize);

    impl Unit for Strided {
        fn describe(&self) -> String {
            format!("{:?}", self.0)
        }
        fn form(&self) -> Form {
            self.0
        }
        fn longest_side(&self) -> usize {
            128
        }
        fn multiply(&self, sides: Sides, x: &[f16], weights: &[u8], out: &mut [f16]) -> Result<()> {
            ensure!(self.0 == Form::F16, "no int8");
            for (x, out) in x.chunks(sides.inputs).zip(out.chunks_mut(self.1)) {
                for (row, out) in bytemuck::cast_slice::<_, f16>(weights).chunks(sides.inputs).zip(out) {
                    *out = f16::from_f32(x.iter().zip(row).map(|(a, b)| a.to_f32() * b.to_f32()).sum());
                }
            }
            Ok(())
        }
    }

    #[test]
    fn a_unit_is_trusted_only_in_a_form_that_matches_the_cpu() {
        assert_eq!(first_sound(|form| Ok(Arc::new(Strided(form, 72)))).unwrap().0.describe(), "F16");
        let error = first_sound(|form| Ok(Arc::new(Strided(form, 96)))).err().unwrap();
        assert!(error.to_string().contains("differ from the CPU's"), "{error}");
    }
}
