//! Repacking at sizes that take several tiles, against each layout's definition. The format crate's fixtures compare
//! the layouts with their own tools.

use half::bf16;
use lowbeam_codec::{
    BlockValues, CodeLayout, Element, GroupIndices, Number, QuantizedParts, Storage, Tensor, ZeroLayout, ZeroPoints,
    Zeros,
};
use std::{
    ops::Range,
    sync::{Arc, Mutex},
};

/// Two whole tiles and a part of one.
const ROWS: usize = 296;
const COLS: usize = 288;
const GROUP: usize = 96;
const GROUPS: usize = COLS / GROUP;

/// Bytes that note which of them have been released.
struct Watched {
    bytes: Vec<u8>,
    released: Mutex<Vec<bool>>,
}

impl Storage for Watched {
    fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    fn release(&self, range: Range<usize>) {
        self.released.lock().unwrap()[range].fill(true);
    }
}

fn random_bytes(len: usize) -> Arc<Watched> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    Arc::new(Watched { bytes, released: Mutex::new(vec![false; len]) })
}

/// Field `index` of a stream of bits, whose word `i` is word `place(i)` of the bytes.
fn field(bytes: &[u8], bits: usize, index: usize, place: impl Fn(usize) -> usize) -> i32 {
    let bit = |position: usize| (bytes[4 * place(position / 32) + position % 32 / 8] >> (position % 8)) & 1;
    (0..bits).map(|offset| i32::from(bit(index * bits + offset)) << offset).sum()
}

/// Exact in bf16, and far outside the range of f16.
fn scale(row: usize, group: usize) -> f32 {
    (129 + row % 100) as f32 * 2f32.powi(row as i32 % 90 - 60 + 8 * group as i32)
}

#[test]
fn every_layout_of_integers_is_exact_for_any_rows_and_order() {
    use CodeLayout::{Awq, Gptq, Rows};
    let awq_field = |row: usize| row / 8 * 8 + [0, 4, 1, 5, 2, 6, 3, 7][row % 8];
    for (layout, bits) in [(Awq, 4), (Gptq, 2), (Gptq, 3), (Gptq, 4), (Gptq, 8), (Rows, 4), (Rows, 5), (Rows, 6)] {
        for is_act_order in [false, true] {
            let mut group_of: Vec<u32> = (0..COLS).map(|col| (col / GROUP) as u32).collect();
            if is_act_order {
                fastrand::Rng::with_seed(1).shuffle(&mut group_of);
            }
            let indices: Vec<u8> = group_of.iter().flat_map(|group| group.to_le_bytes()).collect();
            let codes = random_bytes(ROWS * COLS * bits / 8);
            let zero_words = (ROWS * bits).div_ceil(32);
            let zeros = random_bytes(4 * GROUPS * zero_words);
            let scales = (0..GROUPS * ROWS).flat_map(|i| bf16::from_f32(scale(i % ROWS, i / ROWS)).to_le_bytes());
            let scales = Arc::new(scales.collect::<Vec<u8>>());
            let parts = QuantizedParts {
                shape: vec![ROWS, COLS],
                element: Element::Int { bits },
                layout,
                codes: codes.clone(),
                scales: Some(BlockValues {
                    number: Number::Bf16,
                    storage: scales,
                    block: [1, GROUP],
                    is_transposed: true,
                }),
                zeros: Zeros::Points(ZeroPoints { layout: ZeroLayout::WordsFirst, storage: zeros.clone() }),
                global_scale: None,
                group_indices: Some(GroupIndices { storage: Arc::new(indices), is_act_order }),
            };
            let weight = |row: usize, col: usize| {
                let code = match layout {
                    Awq => field(&codes.bytes, bits, awq_field(row), |word| col * ROWS / 8 + word),
                    Gptq => field(&codes.bytes, bits, col, |word| word * ROWS + row),
                    _ => field(&codes.bytes, bits, row * COLS + col, |word| word),
                };
                let group = group_of[col] as usize;
                (code - field(&zeros.bytes, bits, row, |word| word * GROUPS + group)) as f32 * scale(row, group)
            };

            let whole = Tensor::from_parts("w", parts).unwrap().matrix().unwrap();
            for rows in [vec![295, 0, 130, 129, 0, 257], (100..270).collect(), (0..ROWS).collect()] {
                let matrix = whole.select_rows(rows.iter().copied()).unwrap().open().unwrap();
                let mut values = vec![0.0; COLS];
                for (index, &row) in rows.iter().enumerate() {
                    matrix.decode_row(index, &mut values);
                    let expected: Vec<f32> = (0..COLS).map(|col| weight(row, col)).collect();
                    assert_eq!(values, expected, "{layout:?}, {bits} bits, act-order {is_act_order}, row {row}");
                }
            }
            assert!([codes, zeros].iter().all(|part| !part.released.lock().unwrap().contains(&false)));
        }
    }
}
