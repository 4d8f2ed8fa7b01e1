//! Fill-in-the-middle, for the routes that take a suffix.

use super::{context::RequestContext, fields::Field};
use lowbeam::{Infill, InfillPrompt};

/// Makes the prompt for a gap. If the model cannot fill one, `suffix` is the field that is refused.
pub fn render(infill: &Infill, suffix: &Field, context: &RequestContext) -> Option<InfillPrompt> {
    match context.served.model.tokenizer().and_then(|tokenizer| tokenizer.render_infill(infill)) {
        Ok(prompt) => Some(prompt),
        Err(error) => suffix.refuse_unsupported(error),
    }
}
