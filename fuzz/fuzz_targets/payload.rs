//! A codec, rows, columns in eights, and the payload.
#![no_main]

use lowbeam_codec::{Codec, Tensor};
use std::sync::Arc;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let &[codec, rows, cols, ref payload @ ..] = data else { return };
    let (codec, shape) = (Codec::ALL[codec as usize % Codec::ALL.len()], [rows as usize, cols as usize * 8]);
    if let Ok(values) = Tensor::new("w", codec, shape.into(), Arc::new(payload.to_vec())).and_then(|w| w.to_f32()) {
        assert_eq!(values.len(), shape[0] * shape[1]);
    }
});
