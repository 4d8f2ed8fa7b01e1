//! A pass over the original model, on a few windows, for what must be known before the first matrix is encoded.

use super::{
    runner::{BlockRunner, NO_OVERRIDES},
    sensitivity::{Perturbations, Sensitivities},
};
use crate::{Options, Result, input_stats::InputStats, output::Output, pending::Pending};

const MAX_WINDOWS: usize = 8;

#[derive(Default)]
pub struct Prepass {
    /// The inputs of the LM head, if that matrix is also the token embedding.
    pub tied_head: Option<InputStats>,
    /// These are measured only if the options give a size.
    pub sensitivities: Option<Sensitivities>,
}

impl Prepass {
    /// Does nothing if neither of the results is needed.
    pub fn run(
        runner: &BlockRunner,
        tokens: &[u32],
        pending: &Pending,
        options: &Options,
        output: &mut Output,
    ) -> Result<Self> {
        let head_name = runner.lm_head_name();
        let is_tied = head_name == runner.token_embedding_name();
        let needs_sensitivities = options.size.is_some();
        if !is_tied && !needs_sensitivities {
            return Ok(Self::default());
        }

        let tokens = &tokens[..tokens.len().min(MAX_WINDOWS * runner.window)];
        let mut hidden = runner.embed(tokens, NO_OVERRIDES)?;
        let mut perturbations =
            if needs_sensitivities { Some(Perturbations::at_embedding(runner, pending, tokens)?) } else { None };
        let layer_blocks = runner.layer_blocks();
        let block_count = layer_blocks.len() as u64 + 1;
        for (done, block) in (1..).zip(layer_blocks) {
            let next_hidden = runner.advance(block, &hidden)?;
            if let Some(perturbations) = &mut perturbations {
                perturbations.pass_block(block, &hidden, &next_hidden)?;
            }
            hidden = next_hidden;
            output.report_progress("surveying", done, block_count)?;
        }

        let head = runner.head_block();
        let head_input = runner
            .linear_inputs(head)
            .into_iter()
            .find(|input| input.readers.iter().any(|reader| reader.name == head_name))
            .expect("the LM head comes after the last residual boundary")
            .value;
        let head_stats =
            InputStats::new(&runner.run_up_to(head_input, head, &hidden, NO_OVERRIDES)?, runner.width(head_input));
        let sensitivities = match perturbations {
            Some(perturbations) => Some(perturbations.finish(&hidden, &head_stats)?),
            None => None,
        };
        Ok(Self { tied_head: is_tied.then_some(head_stats), sensitivities })
    }
}
