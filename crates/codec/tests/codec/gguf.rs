//! GGUF's codecs against the vectors that `make_vectors.py` records. Each file is a payload of 512 weights, and then
//! those weights in f32.

use lowbeam_codec::{Codec, Tensor};
use std::{path::Path, sync::Arc};

#[test]
fn gguf_codecs_decode_as_the_gguf_package_does() {
    for &codec in Codec::ALL.iter().filter(|&&codec| codec >= Codec::Q4_0).chain(&[Codec::F16, Codec::Bf16]) {
        let name = format!("tests/codec/vectors/{}.bin", codec.name().to_uppercase());
        let file = std::fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join(name)).unwrap();
        let (payload, expected) = file.split_at(file.len() - 4 * 512);
        for shape in [vec![512], vec![2, 256], vec![2, 1, 256]] {
            let values = Tensor::new("w", codec, shape, Arc::new(payload.to_vec())).unwrap().to_f32().unwrap();
            for (i, (got, &want)) in values.into_iter().zip(expected.as_chunks().0).enumerate() {
                let want = f32::from_le_bytes(want);
                assert!(got == want || (got.is_nan() && want.is_nan()), "{codec}[{i}]: {got} is not {want}");
            }
        }
    }
}

#[test]
fn names_parse_back() {
    for codec in Codec::every().chain(Codec::ALL.iter().copied()) {
        assert_eq!(codec.to_string().parse::<Codec>().unwrap(), codec);
    }
    assert_eq!("q4_k".parse::<Codec>().unwrap(), Codec::Q4K);
    assert_eq!("AWQ".parse::<Codec>().unwrap().name(), "int4_g128_zp");
    assert_eq!("Q4TP".parse::<Codec>().unwrap(), Codec::Q4tp);
    assert!("q9\n".parse::<Codec>().unwrap_err().to_string().starts_with("unknown codec \"q9\\n\"; use one of f32, "));
}
