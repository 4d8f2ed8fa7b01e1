//! Attention whose values are wider or narrower than its keys.

use crate::cpu;
use crate::tiny_attention::{attention, compile, plan, run_sequence};
use lowbeam_cpu::Isa;
use lowbeam_plan::{Attention, Plan, reference::Reference};

/// Pairs of (`head_dim`, `value_dim`), in whole vectors and in odd sizes.
const SIZES: [(usize, usize); 7] = [(64, 128), (192, 128), (32, 16), (7, 41), (41, 7), (20, 27), (24, 1)];

/// These are the conformance cases' tolerances for a 16-bit and for an 8-bit KV cache.
const TOLERANCE: f32 = 2e-3;
const INT8_TOLERANCE: f32 = 4e-3;

fn rms(numbers: &[f32]) -> f32 {
    (numbers.iter().map(|x| x * x).sum::<f32>() / numbers.len() as f32).sqrt()
}

/// Compares each row on each instruction set. Its error counts against its own RMS or, if greater, that of all rows.
fn assert_matches_reference(plan: &Plan, tolerance: f32, name: &str) {
    let expected = run_sequence(compile(&Reference, plan).as_mut(), plan);
    let overall_rms = rms(&expected);
    let width = plan.output_width();
    for isa in Isa::available() {
        for threads in [1, 2] {
            let found = run_sequence(compile(&cpu(isa, threads), plan).as_mut(), plan);
            assert_eq!(found.len(), expected.len());
            for (row, (found, expected)) in found.chunks(width).zip(expected.chunks(width)).enumerate() {
                let differences: Vec<f32> = found.iter().zip(expected).map(|(a, b)| a - b).collect();
                let error = rms(&differences) / rms(expected).max(overall_rms);
                assert!(error <= tolerance, "{name}, {isa}, {threads} threads: row {row} is off by {error:.1e}");
            }
        }
    }
}

#[test]
fn values_may_be_wider_or_narrower_than_keys() {
    for (head_dim, value_dim) in SIZES {
        for window in [None, Some(50)] {
            let attention = Attention { window, ..attention(head_dim, value_dim) };
            assert_matches_reference(&plan(attention).unwrap(), TOLERANCE, &format!("{attention:?}"));
        }
    }
}

#[test]
fn values_may_be_wider_or_narrower_than_keys_in_an_8_bit_cache() {
    for (head_dim, value_dim) in SIZES {
        let attention = attention(head_dim, value_dim);
        let plan = plan(attention).unwrap().with_int8_kv_cache(true);
        assert_matches_reference(&plan, INT8_TOLERANCE, &format!("{attention:?}"));
    }
}
