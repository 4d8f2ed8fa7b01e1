//! A unit that multiplies in f16 on the host, checks what it is given, and fails on request.

use half::f16;
use lowbeam_place::Member;
use lowbeam_place::f16_matmul::{F16Backend, MatmulShape, MatmulUnit, WeightFormat};
use lowbeam_plan::{Result, ensure};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// What happens to the results of a matmul. It also gets the number of matmuls before that one.
type Fault = dyn Fn(usize, &mut [f16]) -> Result<()> + Send + Sync;

pub struct MockUnit {
    format: WeightFormat,
    fault: Box<Fault>,
    matmul_count: AtomicUsize,
}

impl MockUnit {
    pub fn sound(format: WeightFormat) -> Arc<Self> {
        Arc::new(Self { format, fault: Box::new(|_, _| Ok(())), matmul_count: AtomicUsize::new(0) })
    }

    pub fn faulty(fault: impl Fn(usize, &mut [f16]) -> Result<()> + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { format: WeightFormat::F16, fault: Box::new(fault), matmul_count: AtomicUsize::new(0) })
    }

    /// The unit as a prefill device, whose name is "unit".
    pub fn member(self: &Arc<Self>) -> Member {
        Member::new("unit", Arc::new(F16Backend::new(self.clone())))
    }

    /// The number of matmuls that it has done.
    pub fn matmul_count(&self) -> usize {
        self.matmul_count.load(Relaxed)
    }
}

impl MatmulUnit for MockUnit {
    fn describe(&self) -> String {
        format!("a unit for {:?}", self.format)
    }

    fn narrowest_format(&self) -> WeightFormat {
        self.format
    }

    /// This is shorter than some sides of the fixtures' matrices, so that they are cut.
    fn longest_side(&self) -> usize {
        100
    }

    /// It is an error if a partial sum, in any order, could pass the range of f16.
    fn multiply(&self, shape: MatmulShape, x: &[f16], weights: &[u8], out: &mut [f16]) -> Result<()> {
        let MatmulShape { rows, outputs, inputs, weight_format } = shape;
        assert!([64, 128, 256, 512].contains(&rows) && outputs.max(inputs) <= self.longest_side());
        let x: Vec<f32> = x.iter().map(|half| half.to_f32()).collect();
        let weights: Vec<f32> = match weight_format {
            WeightFormat::Int8 => weights.iter().map(|&code| f32::from(code as i8) / 128.0).collect(),
            WeightFormat::F16 => bytemuck::cast_slice::<_, f16>(weights).iter().map(|half| half.to_f32()).collect(),
        };
        assert_eq!([x.len(), weights.len(), out.len()], [rows * inputs, outputs * inputs, rows * outputs]);

        for (x_row, out_row) in x.chunks(inputs).zip(out.chunks_mut(outputs)) {
            for (weight_row, result) in weights.chunks(inputs).zip(out_row) {
                let mut sum = 0.0;
                let mut sum_of_magnitudes = 0.0;
                for (input, weight) in x_row.iter().zip(weight_row) {
                    sum += input * weight;
                    sum_of_magnitudes += (input * weight).abs();
                }
                let could_overflow = sum_of_magnitudes > f16::MAX.to_f32();
                ensure!(!could_overflow, "a sum could overflow");
                *result = f16::from_f32(sum);
            }
        }
        (self.fault)(self.matmul_count.fetch_add(1, Relaxed), out)
    }
}
