//! Row selection, transposition, and what is read and released when.

use crate::{decode, samples};
use lowbeam_codec::{Codec, Storage, Tensor};
use std::{
    ops::Range,
    sync::{Arc, Mutex},
};

#[test]
fn views_show_the_tensors_rows() {
    for random in samples() {
        let bytes = Arc::new(random.to_bytes().unwrap());
        assert_eq!(bytes.len(), random.payload_len());
        let stored = Tensor::new("w", random.codec(), random.shape().to_vec(), bytes).unwrap();
        let values = stored.to_f32().unwrap();
        let rows: Vec<_> = values.chunks(random.shape()[1]).collect();
        for tensor in [random, stored] {
            let whole = tensor.matrix().unwrap();
            assert_eq!(whole.stored_bytes(), tensor.payload_len());
            let view = whole.slice_rows(2..27).unwrap().select_rows([0, 24, 5, 5]).unwrap().slice_rows(1..4).unwrap();
            assert_eq!(decode(&view), [rows[26], rows[7], rows[7]].concat(), "{tensor:?}");
        }
    }
}

#[test]
fn transposition_combines_with_selection_and_encoding() {
    for codec in [Codec::F32, Codec::F16, Codec::Bf16] {
        let matrix = Tensor::random("w", codec, 37, 75, 1).unwrap().matrix().unwrap();
        let values = decode(&matrix);
        let want: Vec<f32> = (0..75 * 37).map(|i| values[i % 37 * 75 + i / 37]).collect();
        let transposed = matrix.transposed().unwrap();
        assert_eq!(decode(&transposed), want);
        assert_eq!(decode(&transposed.slice_rows(3..70).unwrap()), want[3 * 37..70 * 37]);
        assert_eq!(decode(&transposed.slice_rows(3..70).unwrap().encode(Codec::F32).unwrap()), want[3 * 37..70 * 37]);
        assert_eq!(decode(&transposed.transposed().unwrap()), values);
    }
}

#[test]
fn impossible_views_are_errors() {
    let float = Tensor::random("w", Codec::F16, 4, 40, 1).unwrap().matrix().unwrap();
    let coded = Tensor::random("w", Codec::Q4_0, 4, 32, 1).unwrap().matrix().unwrap();
    for (result, message) in [
        (float.select_rows(0..usize::MAX), "no row 4 among 4"),
        (float.select_rows([]), "no rows"),
        (float.slice_rows(2..5), "no rows 2..5 among 4"),
        (float.slice_rows(0..2).unwrap().transposed(), "selection"),
        (coded.transposed(), "Q4_0 cannot be transposed"),
        (float.encode(Codec::Q4tp), "multiple of 32 columns"),
        (coded.encode(Codec::Q8_0), "not written"),
        (Tensor::from_f32("w", vec![0, 3], &[]).matrix(), "empty"),
    ] {
        let error = result.unwrap_err().to_string();
        assert!(error.starts_with("tensor w: ") && error.contains(message), "{error}");
    }
}

/// Records the ranges that are released.
struct WatchedStorage {
    bytes: Vec<u8>,
    passes_check: bool,
    released: Mutex<Vec<Range<usize>>>,
}

impl Storage for WatchedStorage {
    fn bytes(&self) -> &[u8] {
        &self.bytes
    }
    fn verify(&self) -> Result<(), String> {
        if self.passes_check { Ok(()) } else { Err("wrong hash".into()) }
    }
    fn release(&self, range: Range<usize>) {
        self.released.lock().unwrap().push(range);
    }
}

/// An f16 tensor of 256 rows, each of 64 bytes, and its storage.
fn watched(passes_check: bool) -> (Tensor, Arc<WatchedStorage>) {
    let storage = Arc::new(WatchedStorage { bytes: vec![0; 256 * 64], passes_check, released: Mutex::default() });
    (Tensor::new("a\nb", Codec::F16, vec![256, 32], storage.clone()).unwrap(), storage)
}

#[test]
fn nothing_is_read_from_a_payload_that_fails_its_check() {
    let (tensor, _) = watched(false);
    assert_eq!(tensor.to_f32().unwrap_err().to_string(), "tensor a\\nb: wrong hash");
    assert!(tensor.matrix().unwrap().open().is_err());
}

#[test]
fn source_rows_are_released_as_they_are_used() {
    let (tensor, storage) = watched(true);
    let matrix = tensor.matrix().unwrap();
    matrix.slice_rows(10..20).unwrap().open().unwrap().release_rows(1..3);
    assert_eq!(std::mem::take(&mut *storage.released.lock().unwrap()), [11 * 64..13 * 64, 10 * 64..20 * 64]);
    matrix.encode(Codec::Q4tp).unwrap().open().unwrap();
    let released = storage.released.lock().unwrap();
    assert_eq!(released.iter().map(Range::len).filter(|&len| len < 256 * 64).sum::<usize>(), 256 * 64);
}
