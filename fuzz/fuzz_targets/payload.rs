//! The input is a byte each for the codec, the rows and the columns in eights, and then a tensor's payload.
#![no_main]

use lowbeam_codec::{Codec, Tensor};
use std::sync::Arc;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let &[codec, rows, cols_in_eights, ref payload @ ..] = data else { return };
    let codec = Codec::ALL[codec as usize % Codec::ALL.len()];
    let rows = rows as usize;
    let cols = cols_in_eights as usize * 8;
    let Ok(tensor) = Tensor::new("w", codec, [rows, cols].into(), Arc::new(payload.to_vec())) else { return };
    if let Ok(values) = tensor.to_f32() {
        assert_eq!(values.len(), rows * cols);
    }
});
