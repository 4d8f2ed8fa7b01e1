//! A unit that multiplies in f16, and fails on request.

use half::f16;
use lowbeam_place::Member;
use lowbeam_place::half::{Form, HalfEngine, Sides, Unit};
use lowbeam_plan::{Error, Result};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// What it does to the results of its product with this number, counting from 0.
pub type Fault = Box<dyn Fn(usize, &mut [f16]) -> Result<()> + Send + Sync>;

pub struct Model {
    form: Form,
    fault: Fault,
    pub products: AtomicUsize,
}

pub fn new(form: Form, fault: Fault) -> (Member, Arc<Model>) {
    let unit = Arc::new(Model { form, fault, products: AtomicUsize::new(0) });
    (Member::new("unit", Arc::new(HalfEngine(unit.clone()))), unit)
}

pub fn sound(form: Form) -> (Member, Arc<Model>) {
    new(form, Box::new(|_, _| Ok(())))
}

impl Unit for Model {
    fn describe(&self) -> String {
        format!("a unit for {:?}", self.form)
    }

    fn form(&self) -> Form {
        self.form
    }

    /// Shorter than some sides of the fixtures.
    fn longest_side(&self) -> usize {
        100
    }

    /// Any partial sum beyond f16's range is an error.
    fn multiply(
        &self,
        Sides { rows, outputs, inputs, form }: Sides,
        x: &[f16],
        weights: &[u8],
        out: &mut [f16],
    ) -> Result<()> {
        assert!([64, 128, 256, 512].contains(&rows) && outputs.max(inputs) <= self.longest_side());
        let weights: Vec<f32> = match form {
            Form::Int8 => weights.iter().map(|&code| f32::from(code as i8) / 128.0).collect(),
            Form::F16 => bytemuck::cast_slice::<_, f16>(weights).iter().map(|half| half.to_f32()).collect(),
        };
        assert_eq!([x.len(), weights.len(), out.len()], [rows * inputs, outputs * inputs, rows * outputs]);
        for (x, out) in x.chunks(inputs).zip(out.chunks_mut(outputs)) {
            let x: Vec<f32> = x.iter().map(|half| half.to_f32()).collect();
            for (row, out) in weights.chunks(inputs).zip(out) {
                let (sum, sizes) =
                    x.iter().zip(row).fold((0.0, 0.0), |(sum, sizes), (a, b)| (sum + a * b, sizes + (a * b).abs()));
                if sizes > f16::MAX.to_f32() {
                    return Err(Error::new("a sum could overflow"));
                }
                *out = f16::from_f32(sum);
            }
        }
        (self.fault)(self.products.fetch_add(1, Relaxed), out)
    }
}
