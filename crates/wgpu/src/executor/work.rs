//! Cuts a step into submissions. Windows resets a GPU whose submission takes 2 s, and macOS ends one that stalls the
//! display.

use lowbeam_gpu::kernel::{PartShape, Spec};
use lowbeam_plan::Step;
use std::ops::Range;

/// Attention has no cooperative matrices or packed integers, so each of its operations counts as so many of a matmul.
const ATTENTION_COST: u64 = 4;

/// The floating-point operations of a dispatch. Only matmuls and attention have enough to count.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    fixed_flops: u64,
    /// Those for each pair of a row and a position that it sees.
    flops_per_key: u64,
}

impl Work {
    pub fn of(spec: &Spec) -> Self {
        match spec {
            Spec::Gemv(matmul) | Spec::Gemm(matmul) => {
                let weights_of = |part: &PartShape| (part.rows * part.cols) as u64 * (1 + u64::from(part.paired));
                let weights: u64 = matmul.parts.iter().map(weights_of).sum();
                Self { fixed_flops: 2 * weights * (matmul.tokens * matmul.choices()) as u64, flops_per_key: 0 }
            }
            Spec::Attention(attention) => {
                // Each number of a query meets one of the key and one of the value.
                let query_numbers = (attention.kv_heads * attention.gqa_group * attention.head_dim) as u64;
                let flops_per_key = ATTENTION_COST * 4 * query_numbers;
                match attention.sparsity {
                    Some(sparsity) => {
                        let keys = (attention.tokens * sparsity.first_sparse_position()) as u64;
                        Self { fixed_flops: flops_per_key * keys, flops_per_key: 0 }
                    }
                    None => Self { fixed_flops: 0, flops_per_key },
                }
            }
            Spec::ScoreBlocks(indexer) => {
                let query_numbers = (indexer.heads * indexer.head_dim / indexer.sparsity.block_len) as u64;
                Self { fixed_flops: 0, flops_per_key: ATTENTION_COST * 2 * query_numbers }
            }
            _ => Self::default(),
        }
    }
}

/// The dispatches of each submission, by their indices. A submission has at most `max_flops`, unless one dispatch alone
/// has more. Even with no dispatches there is one submission.
pub fn cut_into_submissions(work: &[Work], step: &Step, max_flops: u64) -> impl Iterator<Item = Range<usize>> {
    // This is an upper bound, since a row sees neither later rows nor past its window.
    let keys: u64 = step.spans.iter().map(|span| (span.rows.len() * span.end()) as u64).sum();
    let submission_from = move |start: usize| {
        let mut flops = 0;
        for (index, dispatch) in work.iter().enumerate().skip(start) {
            let added_flops = dispatch.fixed_flops + dispatch.flops_per_key * keys;
            if flops > 0 && flops + added_flops > max_flops {
                return start..index;
            }
            flops += added_flops;
        }
        start..work.len()
    };
    std::iter::successors(Some(submission_from(0)), move |last| {
        (last.end < work.len()).then(|| submission_from(last.end))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn submissions_are_as_long_as_the_limit_allows_and_shorten_with_the_context() {
        let matmul = |fixed_flops| Work { fixed_flops, flops_per_key: 0 };
        let attention = Work { fixed_flops: 0, flops_per_key: 1 };
        let work = [matmul(0), matmul(150), matmul(40), attention, matmul(40), matmul(0)];
        let cut = |work: &[Work], position, max_flops| {
            let mut step = Step::default();
            step.push(&[1, 2], position, [&[], &[]], 0, 1);
            cut_into_submissions(work, &step, max_flops).map(|indices| indices.len()).collect::<Vec<_>>()
        };
        assert_eq!(cut(&work, 0, 1000), [6]);
        assert_eq!(cut(&work, 0, 100), [2, 4]);
        assert_eq!(cut(&work, 20, 100), [2, 2, 2]);
        assert_eq!(cut(&[], 0, 100), [0]);
    }
}
