//! A pass over the original model, on a few windows, for what must be known before the first matrix is encoded.

use super::{
    block_run::Routing,
    runner::{BlockRunner, NO_OVERRIDES},
    sensitivity::{Perturbations, Sensitivities},
};
use crate::{Result, input_stats::InputStats, linalg::row_major, output::Output, pending::Pending};

const MAX_WINDOWS: usize = 8;

/// Which results of a [`Prepass`] are wanted.
pub struct Wanted {
    pub tied_head: bool,
    pub sensitivities: bool,
}

#[derive(Default)]
pub struct Prepass {
    /// The inputs of the LM head, if that matrix is also the token embedding.
    pub tied_head: Option<InputStats>,
    pub sensitivities: Option<Sensitivities>,
}

impl Prepass {
    /// Does nothing if neither of the results is needed.
    pub fn run(runner: &BlockRunner, pending: &Pending, wanted: Wanted, output: &mut Output) -> Result<Self> {
        let head_name = runner.lm_head_name();
        let is_tied = head_name == runner.token_embedding_name();
        if !(is_tied && wanted.tied_head || wanted.sensitivities) {
            return Ok(Self::default());
        }

        let tokens = &runner.tokens[..runner.tokens.len().min(MAX_WINDOWS * runner.window)];
        let mut hidden = runner.embed(tokens, NO_OVERRIDES)?;
        let mut perturbations =
            if wanted.sensitivities { Some(Perturbations::at_embedding(runner, pending)?) } else { None };
        let layer_blocks = runner.layer_blocks();
        let block_count = layer_blocks.len() as u64 + 1;
        for (done, block) in (1..).zip(layer_blocks) {
            hidden = match &mut perturbations {
                Some(perturbations) => perturbations.pass_block(block, &hidden)?,
                None => runner.start(block, &hidden).advance()?,
            };
            output.report_progress("surveying", done, block_count)?;
        }

        let head = runner.head_block();
        let head_input = runner
            .linear_inputs(head)
            .into_iter()
            .find(|input| input.readers.iter().any(|reader| reader.name == head_name))
            .expect("the LM head comes after the last residual boundary");
        let mut head_run = runner.start(head, &hidden);
        let activations = head_run.capture(&head_input, &mut Routing::default(), NO_OVERRIDES)?;
        let head_stats = InputStats::new(row_major(&activations, runner.width(head_input.value)));
        let sensitivities = match perturbations {
            Some(perturbations) => Some(perturbations.finish(&hidden, &head_stats)?),
            None => None,
        };
        Ok(Self { tied_head: is_tied.then_some(head_stats), sensitivities })
    }
}
