//! Runs an encoder's inputs as one ragged step, and turns each one's hidden states into its vector.
//!
//! Nothing is kept between inputs, so every step takes the pages of attention from the first on.

use crate::error::{ErrorKind, OrKind, Result};
use lowbeam_models::{Dense, Encoder, HeadActivation, Pooling, TOKEN_TYPES_INPUT};
use lowbeam_plan::{Activation, Capacity, Executor, PAGE_TOKENS, Plan, Step, Value};
use lowbeam_text::EncoderInput;
use rayon::prelude::*;

/// Each input takes a page, however short it is. A step has pages for inputs of so many tokens on average.
const SHORT_INPUT_TOKENS: usize = 8;
const MAX_INPUTS: usize = 256;
/// A GPU makes hidden states faster than one core can pool them. All cores share a step with so many numbers.
const PARALLEL_POOLING_NUMBERS: usize = 1 << 19;

/// How much one step may have.
#[derive(Clone, Copy)]
pub(crate) struct StepLimits {
    /// Only a lone input may have more tokens.
    tokens: usize,
    inputs: usize,
    pub capacity: Capacity,
}

impl StepLimits {
    /// For inputs of up to `context` tokens, in steps of about `tokens`.
    pub fn new(plan: &Plan, pooling: Pooling, context: usize, tokens: usize) -> Self {
        let inputs = (tokens / SHORT_INPUT_TOKENS).clamp(1, MAX_INPUTS);
        // A causal model can take a long input in chunks.
        let rows = if plan.is_bidirectional() { tokens.max(context) } else { tokens };
        let pages = (tokens.div_ceil(PAGE_TOKENS) + inputs).max(context.div_ceil(PAGE_TOKENS));
        let capacity = Capacity {
            rows,
            outputs: if pooling == Pooling::Mean { rows } else { inputs },
            context,
            pages: if plan.has_full_attention() { pages } else { 0 },
            window_pages: if plan.window().is_some() { pages } else { 0 },
            slots: 0,
        };
        Self { tokens, inputs, capacity }
    }
}

pub(crate) struct EncoderRunner {
    executor: Box<dyn Executor>,
    limits: StepLimits,
    hidden: usize,
    /// The plan's input of one-hot token types, and its width.
    token_types: Option<(Value, usize)>,
    pooling: Pooling,
    head: Vec<DecodedDense>,
}

impl EncoderRunner {
    pub fn new(executor: Box<dyn Executor>, plan: &Plan, encoder: &Encoder, limits: StepLimits) -> Result<Self> {
        Ok(Self {
            executor,
            limits,
            hidden: plan.output_width(),
            token_types: plan.named_input(TOKEN_TYPES_INPUT).map(|input| (input, plan.shape(input).width)),
            pooling: encoder.pooling,
            head: encoder.head.iter().map(DecodedDense::new).collect::<Result<_>>()?,
        })
    }

    pub fn has_room_for(&self, inputs: usize, tokens: usize) -> bool {
        inputs <= self.limits.inputs && tokens <= self.limits.tokens
    }

    /// The vector of each input. None is empty, and there is only one or there is [room](Self::has_room_for) for all.
    pub fn run(&mut self, inputs: &[EncoderInput]) -> Result<Vec<Vec<f32>>> {
        let pooled = self.pooled_states(inputs).or_kind(ErrorKind::Device)?;
        let apply_head = |vector| self.head.iter().fold(vector, |vector: Vec<f32>, layer| layer.apply(&vector));
        Ok(pooled.into_iter().map(apply_head).collect())
    }

    fn pooled_states(&mut self, inputs: &[EncoderInput]) -> lowbeam_plan::Result<Vec<Vec<f32>>> {
        let mut step = Step::default();
        let mut output_counts = Vec::new();
        let mut next_page = 0;
        for EncoderInput { ids, .. } in inputs {
            let pages: Vec<u32> = (next_page..).take(ids.len().div_ceil(PAGE_TOKENS)).collect();
            next_page += pages.len() as u32;
            let position = self.prefill_all_but_last_chunk(ids, &pages)?;
            let first_row = step.tokens.len();
            step.push(&ids[position..], position, [&pages, &pages], 0, 0);
            let pooled_rows = match self.pooling {
                Pooling::First => first_row..first_row + 1,
                Pooling::Mean => first_row..step.tokens.len(),
                Pooling::Last => step.tokens.len() - 1..step.tokens.len(),
            };
            output_counts.push(pooled_rows.len());
            step.outputs.extend(pooled_rows.map(|row| row as u32));
        }

        self.write_token_types(inputs)?;
        let ticket = self.executor.submit(&step)?;
        let hidden = self.hidden;
        let mut rest = self.executor.wait(ticket)?;
        let inputs_per_task = if rest.len() < PARALLEL_POOLING_NUMBERS { usize::MAX } else { 1 };
        let states: Vec<&[f32]> = output_counts.iter().filter_map(|count| rest.split_off(..count * hidden)).collect();
        Ok(states.into_par_iter().with_min_len(inputs_per_task).map(|rows| mean(rows.chunks(hidden), hidden)).collect())
    }

    /// Returns the position of the last chunk. That is 0 unless the input is a long one of a causal model.
    fn prefill_all_but_last_chunk(&mut self, ids: &[u32], pages: &[u32]) -> lowbeam_plan::Result<usize> {
        let chunk_len = self.limits.capacity.rows;
        let mut position = 0;
        while ids.len() - position > chunk_len {
            let mut step = Step::default();
            step.push(&ids[position..position + chunk_len], position, [pages, pages], 0, 0);
            let ticket = self.executor.submit(&step)?;
            self.executor.wait(ticket)?;
            position += chunk_len;
        }
        Ok(position)
    }

    fn write_token_types(&mut self, inputs: &[EncoderInput]) -> lowbeam_plan::Result<()> {
        let Some((value, width)) = self.token_types else { return Ok(()) };
        let mut one_hot = Vec::new();
        for input in inputs {
            for index in 0..input.ids.len() {
                let token_type = usize::from(index >= input.second_type_start);
                one_hot.extend((0..width).map(|column| f32::from(column == token_type)));
            }
        }
        self.executor.write(value, &one_hot)
    }
}

fn mean<'a>(rows: impl Iterator<Item = &'a [f32]>, width: usize) -> Vec<f32> {
    let mut sums = vec![0.0; width];
    let mut count = 0.0;
    for row in rows {
        for (sum, number) in sums.iter_mut().zip(row) {
            *sum += number;
        }
        count += 1.0;
    }
    sums.into_iter().map(|sum| sum / count).collect()
}

/// A layer of the head, in f32.
struct DecodedDense {
    /// `[inputs, outputs]`, so that each input adds a row to the outputs, which vectorises.
    transposed_weights: Vec<f32>,
    bias: Vec<f32>,
    activation: HeadActivation,
}

impl DecodedDense {
    fn new(Dense { weight, bias, activation }: &Dense) -> Result<Self> {
        let matrix = weight.open().or_kind(ErrorKind::Model)?;
        let outputs = matrix.rows();
        let mut transposed_weights = vec![0.0; matrix.cols() * outputs];
        let mut row = vec![0.0; matrix.cols()];
        for output in 0..outputs {
            matrix.decode_row(output, &mut row);
            for (weights, &number) in transposed_weights.chunks_mut(outputs).zip(&row) {
                weights[output] = number;
            }
        }
        Ok(Self { transposed_weights, bias: bias.clone().unwrap_or(vec![0.0; outputs]), activation: *activation })
    }

    fn apply(&self, x: &[f32]) -> Vec<f32> {
        let mut sums = self.bias.clone();
        for (weights, input) in self.transposed_weights.chunks(sums.len()).zip(x) {
            for (sum, weight) in sums.iter_mut().zip(weights) {
                *sum += weight * input;
            }
        }
        let activate = |sum: f32| match self.activation {
            HeadActivation::Identity => sum,
            HeadActivation::Tanh => sum.tanh(),
            HeadActivation::Sigmoid => Activation::Sigmoid.apply(sum),
        };
        sums.into_iter().map(activate).collect()
    }
}
