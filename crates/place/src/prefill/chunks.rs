//! Cuts a step into the chunks that pass between the main device and the prefill device.
//!
//! The prefill device runs only a few sizes of step, its *buckets*, since each size may need kernels of its own. They
//! are the powers of two from [`MIN_CHUNK_ROWS`] to [`MAX_CHUNK_ROWS`], and a chunk is padded to the next.

use lowbeam_plan::{Span, Step};
use std::ops::Range;

pub const MIN_CHUNK_ROWS: usize = 64;
pub const MAX_CHUNK_ROWS: usize = 512;

/// Consecutive rows of a step.
#[derive(Debug, PartialEq)]
pub struct Cut {
    pub rows: Range<usize>,
    /// Whether the prefill device runs their blocks.
    pub is_offloaded: bool,
}

/// Cuts all rows of a step into chunks. Those that stay on the main device have about `main_chunk_rows`.
///
/// Prompt tokens of the base model are offloaded, if there is a prefill device and they come to its `min_rows` in all.
/// With `whole_images`, no chunk ends within an image.
pub fn cut(step: &Step, min_rows: Option<usize>, main_chunk_rows: usize, whole_images: bool) -> Vec<Cut> {
    let mut chunks = Vec::new();
    for Cut { rows, is_offloaded } in regions(step, min_rows) {
        // An offloaded region becomes at least two chunks, so that both devices have one to work on.
        let size = if is_offloaded { bucket(rows.len().div_ceil(2).min(MAX_CHUNK_ROWS)) } else { main_chunk_rows };
        let mut start = rows.start;
        while start < rows.end {
            let mut end = rows.end.min(start + size);
            // A span that saves its states cannot be cut.
            let last_span = step.span_of(end - 1);
            if !last_span.saved_states.is_empty() {
                end = last_span.rows.end;
            }
            if whole_images && let Some(image) = last_span.images.cut_at(last_span.position_of(end)) {
                end = end_beside_image(last_span, image, start);
            }
            chunks.push(Cut { rows: start..end, is_offloaded: is_offloaded && end - start <= MAX_CHUNK_ROWS });
            start = end;
        }
    }
    chunks
}

/// The end of a chunk from the row `start` on that would cut the image at some positions of a span. It ends before the
/// image, unless it would then be empty.
fn end_beside_image(span: &Span, image: Range<usize>, start: usize) -> usize {
    let row_of = |position: usize| span.rows.start + position.clamp(span.position, span.end()) - span.position;
    if row_of(image.start) > start { row_of(image.start) } else { row_of(image.end) }
}

/// Divides a step's rows into the longest runs that are offloaded, and those between them.
fn regions(step: &Step, min_rows: Option<usize>) -> Vec<Cut> {
    let is_base_prompt = |span: &Span| span.skill == 0 && span.saved_states.is_empty() && span.rows.len() > 1;
    let mut regions: Vec<Cut> = Vec::new();
    for spans in step.spans.chunk_by(|a, b| is_base_prompt(a) == is_base_prompt(b)) {
        let rows = spans[0].rows.start..spans[spans.len() - 1].rows.end;
        let is_offloaded = is_base_prompt(&spans[0]) && rows.len() >= MIN_CHUNK_ROWS;
        match regions.last_mut() {
            Some(last) if !last.is_offloaded && !is_offloaded => last.rows.end = rows.end,
            _ => regions.push(Cut { rows, is_offloaded }),
        }
    }
    let offloaded_rows: usize = regions.iter().filter(|cut| cut.is_offloaded).map(|cut| cut.rows.len()).sum();
    if min_rows.is_some_and(|min_rows| offloaded_rows >= min_rows) {
        regions
    } else {
        vec![Cut { rows: 0..step.tokens.len(), is_offloaded: false }]
    }
}

/// The size of the smallest bucket that holds so many rows.
pub fn bucket(rows: usize) -> usize {
    rows.next_power_of_two().max(MIN_CHUNK_ROWS)
}

/// A step of so many rows, for stages that read no token and keep no state.
pub fn blank_step(rows: usize) -> Step {
    let mut step = Step::default();
    step.push(&vec![0; rows], 0, [&[]; 2], 0, 0);
    step
}

#[cfg(test)]
mod tests {
    use super::*;
    use lowbeam_plan::{ImageEmbedding, Images};
    use std::sync::Arc;

    /// Each span is given as its number of rows and its skill.
    fn step_of(spans: &[(usize, u32)]) -> Step {
        let mut step = Step::default();
        for &(rows, skill) in spans {
            step.push(&vec![0; rows], 0, [&[]; 2], 0, 0).skill = skill;
        }
        step
    }

    fn offloaded(rows: Range<usize>) -> Cut {
        Cut { rows, is_offloaded: true }
    }

    fn on_main(rows: Range<usize>) -> Cut {
        Cut { rows, is_offloaded: false }
    }

    #[test]
    fn prompts_are_offloaded_in_buckets_and_the_rest_stays() {
        let prompt = step_of(&[(1100, 0)]);
        assert_eq!(
            cut(&prompt, Some(64), 256, false),
            [offloaded(0..512), offloaded(512..1024), offloaded(1024..1100)]
        );
        let mixed = step_of(&[(1, 0), (9, 0), (70, 3), (100, 0), (50, 0)]);
        assert_eq!(cut(&mixed, Some(64), 256, false), [on_main(0..80), offloaded(80..208), offloaded(208..230)]);
        assert_eq!(cut(&mixed, Some(151), 200, false), [on_main(0..200), on_main(200..230)]);
        assert_eq!(cut(&mixed, None, 256, false), [on_main(0..230)]);
    }

    #[test]
    fn an_image_stays_whole_and_on_the_main_device_if_it_fits_no_bucket() {
        let image = |tokens| Arc::new(ImageEmbedding { tokens, ..ImageEmbedding::default() });
        let mut step = step_of(&[(1100, 0)]);
        step.spans[0].images = Images::new(vec![(400, image(600))]).unwrap();
        assert_eq!(cut(&step, Some(64), 256, true), [offloaded(0..400), on_main(400..1000), offloaded(1000..1100)]);
    }

    #[test]
    fn a_span_that_saves_states_stays_whole() {
        let mut step = step_of(&[(6, 1), (4, 0)]);
        step.save_states(&[1, 2, 3]);
        step.push(&[0], 0, [&[]; 2], 0, 0);
        assert_eq!(cut(&step, Some(64), 8, false), [on_main(0..10), on_main(10..11)]);
    }
}
