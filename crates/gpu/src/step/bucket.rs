//! The sizes of a step, rounded up so that a few CUDA graphs, or lists of dispatches, serve all steps.

use crate::kernel::Target;
use crate::kernel::args::{HEADER_WORDS, Record, RowRecord, SampleRecord, SpanRecord};
use lowbeam_plan::{Capacity, PAGE_TOKENS, Step};

/// The greatest sizes of the steps that share a graph. Launches cover these, and kernels read the true counts from the
/// batch metadata.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Bucket {
    /// The tokens.
    pub rows: usize,
    /// The rows whose logits are wanted.
    pub outputs: usize,
    /// The sequences.
    pub spans: usize,
    /// Whether each span is one row.
    pub decoding: bool,
    /// Whether the device samples a token for each output.
    pub samples: bool,
    /// The most positions of the KV cache that a row sees. It is 0 unless the step is decoding, on a device whose
    /// attention is launched for that length.
    pub max_kv_len: usize,
}

/// Where the arrays of a bucket's batch metadata begin, in words from its start. The counts and the rows come first.
#[derive(Clone, Copy)]
pub(crate) struct MetadataOffsets {
    pub spans: usize,
    pub outputs: usize,
    pub samples: usize,
    /// The word after the last of them.
    pub end: usize,
}

impl Bucket {
    /// Rounds a count of rows, outputs or spans up to the size of its bucket.
    pub fn size(count: usize, target: &Target) -> usize {
        match target.profile().small_batch_tokens {
            Some(small_batch) if (2..=small_batch).contains(&count) => small_batch,
            _ => round_up(count),
        }
    }

    pub fn of(step: &Step, target: &Target) -> Self {
        let decoding = step.tokens.len() == step.spans.len();
        let max_kv_len = match step.spans.iter().map(|span| span.end()).max() {
            Some(longest) if decoding && target.profile().buckets_by_context => {
                longest.next_power_of_two().max(2 * PAGE_TOKENS)
            }
            _ => 0,
        };
        Self {
            rows: Self::size(step.tokens.len(), target),
            outputs: Self::size(step.outputs.len(), target),
            spans: Self::size(step.spans.len(), target),
            decoding,
            samples: !step.samples.is_empty(),
            max_kv_len,
        }
    }

    /// The buckets that need the most scratch memory, or nearly: decoding at each batch size, and a whole chunk.
    pub fn largest(capacity: Capacity) -> Vec<Self> {
        let outputs = round_up(capacity.outputs.min(capacity.rows));
        let prefill = Self {
            rows: round_up(capacity.rows),
            outputs,
            spans: outputs.max(1),
            decoding: false,
            samples: outputs > 0,
            max_kv_len: 0,
        };
        let mut buckets = Vec::new();
        let mut batch = 1;
        while batch <= outputs {
            buckets.push(Self { rows: batch, outputs: batch, spans: batch, decoding: true, ..prefill });
            batch = round_up(batch + 1);
        }
        buckets.push(prefill);
        buckets
    }

    pub(crate) fn metadata_offsets(&self) -> MetadataOffsets {
        // The spans and what follows the end hold 64-bit addresses, so they begin at even words.
        let spans = (HEADER_WORDS + RowRecord::words() * self.rows).next_multiple_of(2);
        let outputs = spans + SpanRecord::words() * self.spans;
        let samples = outputs + self.outputs;
        let end = (samples + SampleRecord::words() * self.outputs).next_multiple_of(2);
        MetadataOffsets { spans, outputs, samples, end }
    }
}

/// Rounds up to 0, 1, 8, 16, 32 and so on.
fn round_up(count: usize) -> usize {
    if count <= 1 { count } else { count.next_power_of_two().max(8) }
}
