//! Writes the batch metadata: all that varies between the steps of one graph, as one buffer of 32-bit words.
//!
//! | Part | Holds |
//! | --- | --- |
//! | the header | the true counts of tokens, outputs and spans |
//! | the rows | each token, with its position and its span |
//! | the spans | each sequence's rows, recurrent state and LoRA adapters, and where its lists are |
//! | the outputs | the rows whose logits are wanted |
//! | the samples | each output's sampling settings |
//! | further slices | the same five parts for each further [`Slice`] of the key |
//! | the lists | block tables, slots of saved states, penalised tokens, and images' features and RoPE positions |
//!
//! All but the lists have room for their bucket, so their addresses are constants of the graph. The records are
//! declared in `kernel/args/records.rs`.

use super::graph_key::{GraphKey, Slice};
use crate::kernel::args::{CountIndex, HEADER_WORDS, Record, RowRecord, SampleRecord, SpanRecord};
use crate::load::DeviceModel;
use lowbeam_plan::stage::Stage;
use lowbeam_plan::{CacheKind, PAGE_TOKENS, Result, SampleParams, Span, Step};

/// Replaces the contents of `words` with a step's batch metadata.
///
/// `locate(kind, number)` says how the kernels find a page of the KV cache or a state slot: by its address in CUDA, and
/// by its index in each layer's buffer in WGSL.
pub fn write_batch_metadata(
    step: &Step,
    key: &GraphKey,
    model: &DeviceModel,
    mut locate: impl FnMut(CacheKind, u32) -> Result<u64>,
    words: &mut Vec<u32>,
) -> Result<()> {
    words.clear();
    words.resize(key.fixed_metadata_words(), 0);
    let needs_features = key.has_images && reads_image_features(key, model);
    for slice in &key.slices {
        let sliced = slice.spans.clone().map(|spans| step.slice(spans).0);
        let step = sliced.as_ref().unwrap_or(step);
        // No skill replaces the stages that read the features, so those run on the whole step.
        let needs_features = needs_features && slice.spans.is_none();
        SliceWriter { step, slice, model, needs_features, locate: &mut locate, words }.write()?;
    }
    Ok(())
}

/// Whether any of the stages that a step runs on this device takes images' features.
fn reads_image_features(key: &GraphKey, model: &DeviceModel) -> bool {
    let mut stages = model.stages.iter().take(key.stages.end).skip(key.stages.start);
    stages.any(|loaded| matches!(loaded.stage, Stage::ImageFeatures { out, .. } if model.plan.holds(out)))
}

struct SliceWriter<'a> {
    /// The slice, as a step of its own.
    step: &'a Step,
    slice: &'a Slice,
    model: &'a DeviceModel,
    needs_features: bool,
    locate: &'a mut dyn FnMut(CacheKind, u32) -> Result<u64>,
    /// The whole buffer.
    words: &'a mut Vec<u32>,
}

impl SliceWriter<'_> {
    fn write(&mut self) -> Result<()> {
        let step = self.step;
        let start = self.slice.first_word;
        let offsets = self.slice.bucket.metadata_offsets();
        self.words[start + CountIndex::Tokens as usize] = step.tokens.len() as u32;
        self.words[start + CountIndex::Outputs as usize] = step.outputs.len() as u32;
        self.words[start + CountIndex::Spans as usize] = step.spans.len() as u32;
        self.words[start + offsets.outputs..][..step.outputs.len()].copy_from_slice(&step.outputs);
        for (index, span) in step.spans.iter().enumerate() {
            for row in span.rows.clone() {
                let record = self.row_record(index, row);
                record.store(&mut self.words[start + HEADER_WORDS..], row);
            }
            let record = self.span_record(span)?;
            record.store(&mut self.words[start + offsets.spans..], index);
        }
        for (index, params) in step.samples.iter().enumerate() {
            let record = self.sample_record(params);
            record.store(&mut self.words[start + offsets.samples..], index);
        }
        Ok(())
    }

    /// Appends the lists of a row of a sequence with images, and returns the record that points to them.
    fn row_record(&mut self, span_index: usize, row: usize) -> RowRecord {
        let span = &self.step.spans[span_index];
        let position = span.position_of(row);
        let last_visible =
            if self.model.is_bidirectional { span.end() - 1 } else { span.images.last_of_image(position) };
        let mut record = RowRecord {
            token: self.step.tokens[row],
            position,
            span: span_index,
            rows_ahead: last_visible - position,
            image_features: 0,
            rope_positions: 0,
        };
        if span.images.is_empty() {
            return record;
        }
        record.rope_positions = self.next_list();
        for table in &self.model.rope_tables {
            self.words.extend(span.images.rope_position(position.saturating_sub(table.lag)));
        }
        if let Some(features) = span.images.features(position).filter(|_| self.needs_features) {
            record.image_features = self.next_list();
            self.words.extend_from_slice(bytemuck::cast_slice(features));
        }
        // The next list may hold 64-bit addresses.
        self.words.resize(self.words.len().next_multiple_of(2), 0);
        record
    }

    /// Appends a span's lists, and returns the record that points to them.
    fn span_record(&mut self, span: &Span) -> Result<SpanRecord> {
        let block_table = self.append_block_table(span, CacheKind::Page)?;
        let window_block_table = self.append_block_table(span, CacheKind::WindowPage)?;
        let mut state = 0;
        let mut saved_states = 0;
        if self.model.cache_bytes[CacheKind::Slot as usize] > 0 {
            state = (self.locate)(CacheKind::Slot, span.slot)?;
            if !span.saved_states.is_empty() {
                saved_states = self.next_list();
                self.append_locations(CacheKind::Slot, self.step.saved_states(span))?;
            }
        }
        Ok(SpanRecord {
            first_row: span.rows.start,
            row_count: span.rows.len(),
            position: span.position,
            block_table,
            window_block_table,
            saved_states,
            state,
            adapters: self.model.skills.get(&span.skill).map_or(0, |skill| skill.adapters),
            mtp_hidden_row: span.mtp_hidden_row,
        })
    }

    /// Returns where the table begins, or 0 if the model has no pages of this kind.
    fn append_block_table(&mut self, span: &Span, kind: CacheKind) -> Result<usize> {
        let Some(visible) = self.model.visible_positions[kind as usize] else { return Ok(0) };
        let list = self.next_list();
        // Pages that lie wholly before a sliding window are never read, and may be gone. Their entries are zeros.
        let first_page = (span.position + 1).saturating_sub(visible) / PAGE_TOKENS;
        self.words.resize(self.words.len() + 2 * first_page, 0);
        let pages = self.step.block_table(span, kind == CacheKind::WindowPage);
        self.append_locations(kind, &pages[first_page..span.end().div_ceil(PAGE_TOKENS)])?;
        Ok(list)
    }

    /// Appends two words for each page or slot.
    fn append_locations(&mut self, kind: CacheKind, numbers: &[u32]) -> Result<()> {
        for &number in numbers {
            let location = (self.locate)(kind, number)?;
            self.words.extend([location as u32, (location >> 32) as u32]);
        }
        Ok(())
    }

    /// Where the next list will begin, in words from the start of the slice's metadata.
    fn next_list(&self) -> usize {
        self.words.len() - self.slice.first_word
    }

    /// Appends an output's penalised tokens, and returns the record that points to them.
    fn sample_record(&mut self, params: &SampleParams) -> SampleRecord {
        let penalized_start = self.next_list();
        for &(token, count) in &self.step.penalized_tokens[params.penalized_tokens.clone()] {
            self.words.extend([token, count]);
        }
        SampleRecord {
            temperature: params.temperature,
            top_p: params.top_p,
            min_p: params.min_p,
            repetition_penalty: params.repetition_penalty,
            presence_penalty: params.presence_penalty,
            frequency_penalty: params.frequency_penalty,
            top_k: params.top_k,
            random: (params.uniform * 2f64.powi(32)) as u32,
            penalized_start,
            penalized_count: params.penalized_tokens.len(),
        }
    }
}
