//! All that varies between steps, as one buffer of words that `Frame` in `common.cuh` reads.
//!
//! In order: the counts, the rows, the spans, the outputs and the picks, each with room for its bucket; then the same
//! for each further slice of its outline; then the page tables, the saved states and the tokens that the picks penalise.

use crate::kernel::Target;
use crate::model::{Model, STATE};
use crate::outline::{Outline, Slice};
use lowbeam_plan::{Capacity, PAGE_TOKENS, Result, Step};

const HEAD_WORDS: usize = 4;
const ROW_WORDS: usize = 3;
const SPAN_WORDS: usize = 12;
const PICK_WORDS: usize = 10;

/// The steps that one recorded graph serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Bucket {
    pub rows: usize,
    pub outputs: usize,
    pub spans: usize,
    /// Whether each span is one row.
    pub decoding: bool,
    pub picks: bool,
    /// WGSL, when decoding: the most positions that a row sees. Otherwise 0.
    pub keys: usize,
}

/// The most rows that CUDA's `gemv` takes.
pub(crate) const FEW_ROWS: usize = 4;

fn round(count: usize) -> usize {
    if count <= 1 { count } else { count.next_power_of_two().max(8) }
}

impl Bucket {
    /// The size of the bucket for a count.
    pub fn size(count: usize, target: &Target) -> usize {
        if (2..=FEW_ROWS).contains(&count) && target.wgsl.is_none() { FEW_ROWS } else { round(count) }
    }

    pub fn of(step: &Step, target: &Target) -> Self {
        let [rows, outputs, spans] =
            [step.tokens.len(), step.outputs.len(), step.spans.len()].map(|count| Self::size(count, target));
        let decoding = step.tokens.len() == step.spans.len();
        let longest = step.spans.iter().map(|span| span.end()).max().filter(|_| decoding && target.wgsl.is_some());
        let keys = longest.map_or(0, |keys| keys.next_power_of_two().max(2 * PAGE_TOKENS));
        Self { rows, outputs, spans, decoding, picks: !step.samples.is_empty(), keys }
    }

    /// The steps that need the most scratch memory, or nearly: a whole chunk, and decoding at each size.
    pub fn largest(capacity: Capacity) -> Vec<Self> {
        let [rows, outputs] = [capacity.rows, capacity.outputs.min(capacity.rows)].map(round);
        let chunk = Self { rows, outputs, spans: outputs.max(1), decoding: false, picks: outputs > 0, keys: 0 };
        let sizes = std::iter::successors(Some(1), |size| Some(round(size + 1))).take_while(|&size| size <= outputs);
        sizes.map(|rows| Self { rows, outputs: rows, spans: rows, decoding: true, ..chunk }).chain([chunk]).collect()
    }

    /// The words at which the spans, the outputs, the picks and the rest begin.
    pub(crate) fn starts(&self) -> [usize; 4] {
        let spans = (HEAD_WORDS + ROW_WORDS * self.rows).next_multiple_of(2);
        let outputs = spans + SPAN_WORDS * self.spans;
        let picks = outputs + self.outputs;
        [spans, outputs, picks, (picks + PICK_WORDS * self.outputs).next_multiple_of(2)]
    }
}

/// `locate(kind, number)` gives what the kernels find a page or a state by; the kinds are those of [`Model::kept_bytes`].
pub fn write(
    step: &Step,
    outline: &Outline,
    model: &Model,
    mut locate: impl FnMut(usize, u32) -> Result<u64>,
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
    model: &Model,
    mut locate: impl FnMut(usize, u32) -> Result<u64>,
    words: &mut Vec<u32>,
) -> Result<()> {
    let [spans, outputs, picks, _] = bucket.starts().map(|word| start + word);
    let halves = |address: u64| [address as u32, (address >> 32) as u32];
    words[start..][..3]
        .copy_from_slice(&[step.tokens.len(), step.outputs.len(), step.spans.len()].map(|count| count as u32));
    words[outputs..][..step.outputs.len()].copy_from_slice(&step.outputs);
    for (index, span) in step.spans.iter().enumerate() {
        for row in span.rows.clone() {
            words[start + HEAD_WORDS + ROW_WORDS * row..][..ROW_WORDS].copy_from_slice(&[
                step.tokens[row],
                span.position_of(row) as u32,
                index as u32,
            ]);
        }
        let mut tables = [0; 2];
        for (kind, window) in model.windows.iter().enumerate() {
            let Some(window) = window else { continue };
            let first = (span.position + 1).saturating_sub(*window) / PAGE_TOKENS;
            tables[kind] = (words.len() - start) as u32;
            words.resize(words.len() + 2 * first, 0);
            for &page in &step.block_table(span, kind == 1)[first..span.end().div_ceil(PAGE_TOKENS)] {
                words.extend(halves(locate(kind, page)?));
            }
        }
        let (mut state, mut saves) = (0, 0);
        if model.kept_bytes[STATE] > 0 {
            (state, saves) =
                (locate(STATE, span.slot)?, if span.saved_states.is_empty() { 0 } else { words.len() - start });
            step.saved_states(span)
                .iter()
                .try_for_each(|&slot| locate(STATE, slot).map(|place| words.extend(halves(place))))?;
        }
        let adapters = model.skills.get(&span.skill).map_or(0, |skill| skill.adapters);
        let pair = |counts: [usize; 2]| counts.map(|count| count as u32);
        let own = [
            pair([span.rows.start, span.rows.len()]),
            [span.position as u32, tables[0]],
            [tables[1], saves as u32],
            halves(state),
            halves(adapters),
            pair([span.mtp_hidden_row, 0]),
        ];
        words[spans + SPAN_WORDS * index..][..SPAN_WORDS].copy_from_slice(own.as_flattened());
    }
    for (index, pick) in step.samples.iter().enumerate() {
        let settings = [
            pick.temperature,
            pick.top_p,
            pick.min_p,
            pick.repetition_penalty,
            pick.presence_penalty,
            pick.frequency_penalty,
        ];
        let counts = [
            pick.top_k.min(u32::MAX as usize) as u32,
            (pick.uniform * 2f64.powi(32)) as u32,
            words.len() as u32,
            pick.penalized_tokens.len() as u32,
        ];
        let own = words[picks + PICK_WORDS * index..].iter_mut();
        own.zip(settings.map(f32::to_bits).into_iter().chain(counts)).for_each(|(word, value)| *word = value);
        words.extend(
            step.penalized_tokens[pick.penalized_tokens.clone()].iter().flat_map(|&(token, count)| [token, count]),
        );
    }
    Ok(())
}
