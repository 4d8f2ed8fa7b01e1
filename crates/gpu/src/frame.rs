//! All that varies between steps, as one buffer of words that the kernels read.
//!
//! In order: the counts, the rows, the spans, the outputs and the picks, each with room for its bucket; then the same
//! for each further slice of its outline; then the page tables, the saved states and the tokens that the picks penalise.

use crate::kernel::Target;
use crate::kernel::args::{HEADER_WORDS, Record, RowRecord, SampleRecord, SpanRecord};
use crate::model::DeviceModel;
use crate::outline::{GraphKey, Slice};
use lowbeam_plan::{CacheKind, Capacity, PAGE_TOKENS, Result, Step};

/// The steps that one recorded graph serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Bucket {
    pub rows: usize,
    pub outputs: usize,
    pub spans: usize,
    /// Whether each span is one row.
    pub decoding: bool,
    pub samples: bool,
    /// WGSL, when decoding: the most positions that a row sees. Otherwise 0.
    pub max_kv_len: usize,
}

/// The most rows that CUDA's `gemv` takes.
pub(crate) const FEW_ROWS: usize = 4;

fn round(count: usize) -> usize {
    if count <= 1 { count } else { count.next_power_of_two().max(8) }
}

impl Bucket {
    /// The size of the bucket for a count.
    pub fn size(count: usize, target: &Target) -> usize {
        if (2..=FEW_ROWS).contains(&count) && target.wgsl_features().is_none() { FEW_ROWS } else { round(count) }
    }

    pub fn of(step: &Step, target: &Target) -> Self {
        let [rows, outputs, spans] =
            [step.tokens.len(), step.outputs.len(), step.spans.len()].map(|count| Self::size(count, target));
        let decoding = step.tokens.len() == step.spans.len();
        let longest =
            step.spans.iter().map(|span| span.end()).max().filter(|_| decoding && target.wgsl_features().is_some());
        let keys = longest.map_or(0, |keys| keys.next_power_of_two().max(2 * PAGE_TOKENS));
        Self { rows, outputs, spans, decoding, samples: !step.samples.is_empty(), max_kv_len: keys }
    }

    /// The steps that need the most scratch memory, or nearly: a whole chunk, and decoding at each size.
    pub fn largest(capacity: Capacity) -> Vec<Self> {
        let [rows, outputs] = [capacity.rows, capacity.outputs.min(capacity.rows)].map(round);
        let chunk = Self { rows, outputs, spans: outputs.max(1), decoding: false, samples: outputs > 0, max_kv_len: 0 };
        let sizes = std::iter::successors(Some(1), |size| Some(round(size + 1))).take_while(|&size| size <= outputs);
        sizes.map(|rows| Self { rows, outputs: rows, spans: rows, decoding: true, ..chunk }).chain([chunk]).collect()
    }

    /// The words at which the spans, the outputs, the picks and the rest begin.
    pub(crate) fn starts(&self) -> [usize; 4] {
        let spans = (HEADER_WORDS + RowRecord::words() * self.rows).next_multiple_of(2);
        let outputs = spans + SpanRecord::words() * self.spans;
        let picks = outputs + self.outputs;
        [spans, outputs, picks, (picks + SampleRecord::words() * self.outputs).next_multiple_of(2)]
    }
}

/// `locate(kind, number)` gives what the kernels find a page or a state by; the kinds are those of [`DeviceModel::cache_bytes`].
pub fn write_batch_metadata(
    step: &Step,
    outline: &GraphKey,
    model: &DeviceModel,
    mut locate: impl FnMut(CacheKind, u32) -> Result<u64>,
    words: &mut Vec<u32>,
) -> Result<()> {
    words.clear();
    words.resize(outline.words(), 0);
    outline.slices.iter().try_for_each(|slice| {
        let own = slice.spans.clone().map(|spans| step.slice(spans).0);
        write_slice(own.as_ref().unwrap_or(step), slice, model, &mut locate, words)
    })
}

fn write_slice(
    step: &Step,
    &Slice { bucket, start, .. }: &Slice,
    model: &DeviceModel,
    mut locate: impl FnMut(CacheKind, u32) -> Result<u64>,
    words: &mut Vec<u32>,
) -> Result<()> {
    let [spans, outputs, picks, _] = bucket.starts().map(|word| start + word);
    let halves = |address: u64| [address as u32, (address >> 32) as u32];
    words[start..][..3]
        .copy_from_slice(&[step.tokens.len(), step.outputs.len(), step.spans.len()].map(|count| count as u32));
    words[outputs..][..step.outputs.len()].copy_from_slice(&step.outputs);
    for (index, span) in step.spans.iter().enumerate() {
        for row in span.rows.clone() {
            let record = RowRecord { token: step.tokens[row], position: span.position_of(row), span: index };
            record.store(&mut words[start + HEADER_WORDS..], row);
        }
        let mut tables = [0; 2];
        for (kind, window) in model.windows.iter().enumerate() {
            let Some(window) = window else { continue };
            let first = (span.position + 1).saturating_sub(*window) / PAGE_TOKENS;
            tables[kind] = words.len() - start;
            words.resize(words.len() + 2 * first, 0);
            for &page in &step.block_table(span, kind == 1)[first..span.end().div_ceil(PAGE_TOKENS)] {
                words.extend(halves(locate(CacheKind::ALL[kind], page)?));
            }
        }
        let (mut state, mut saves) = (0, 0);
        if model.cache_bytes[CacheKind::Slot as usize] > 0 {
            (state, saves) = (
                locate(CacheKind::Slot, span.slot)?,
                if span.saved_states.is_empty() { 0 } else { words.len() - start },
            );
            step.saved_states(span)
                .iter()
                .try_for_each(|&slot| locate(CacheKind::Slot, slot).map(|place| words.extend(halves(place))))?;
        }
        let adapters = model.skills.get(&span.skill).map_or(0, |skill| skill.adapters);
        let record = SpanRecord {
            first_row: span.rows.start,
            row_count: span.rows.len(),
            position: span.position,
            block_table: tables[0],
            window_block_table: tables[1],
            saved_states: saves,
            state,
            adapters,
            mtp_hidden_row: span.mtp_hidden_row,
        };
        record.store(&mut words[spans..], index);
    }
    for (index, pick) in step.samples.iter().enumerate() {
        let record = SampleRecord {
            temperature: pick.temperature,
            top_p: pick.top_p,
            min_p: pick.min_p,
            repetition_penalty: pick.repetition_penalty,
            presence_penalty: pick.presence_penalty,
            frequency_penalty: pick.frequency_penalty,
            top_k: pick.top_k,
            random: (pick.uniform * 2f64.powi(32)) as u32,
            penalized_start: words.len(),
            penalized_count: pick.penalized_tokens.len(),
        };
        record.store(&mut words[picks..], index);
        words.extend(
            step.penalized_tokens[pick.penalized_tokens.clone()].iter().flat_map(|&(token, count)| [token, count]),
        );
    }
    Ok(())
}
