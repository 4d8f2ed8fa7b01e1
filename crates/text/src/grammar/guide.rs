//! Keeping an answer to its grammar.
//!
//! Reasoning and the body have a matcher each, so that a user's grammar is used as it stands. Until the text shows
//! whether reasoning comes, both run, and a token may follow either.

use llguidance::{Matcher, toktrie::SimpleVob};

use super::{Constraint, Lark, calls, compile, quote, reason, with_deep_stack};
use crate::{Error, Form, Result, Tokenizer, ToolChoice, Tools, syntax::Syntax};

#[derive(Clone)]
struct Stage {
    matcher: Matcher,
    /// The marker that must come first, if it has a token. The model knows it as that token, not spelled out.
    first: Option<u32>,
}

pub(crate) struct Guide {
    vocabulary: usize,
    /// While reasoning goes on or may begin.
    reasoning: Option<Stage>,
    body: Option<Stage>,
    /// The body before its first token, for when reasoning ends.
    unused_body: Stage,
    /// Whether the body may be empty, so that the answer may end in its reasoning.
    may_end_early: bool,
    ends: Vec<u32>,
}

impl Guide {
    /// `None` if anything may be written.
    pub fn new(tokenizer: &Tokenizer, form: &Form, constraint: Option<&Constraint>) -> Result<Option<Self>> {
        if form.tools.is_none() && constraint.is_none() {
            return Ok(None);
        }
        with_deep_stack(|| {
            let content = constraint.map(Constraint::grammar).transpose()?;
            let content = content.map(|(name, grammar)| compile(tokenizer, name, grammar)).transpose()?;
            let body = match (content, &form.tools) {
                (Some(content), Some((_, tools))) if tools.choice == ToolChoice::None => content,
                (_, Some((syntax, tools))) => with_tools(tokenizer, *syntax, tools, constraint)?,
                (content, None) => content.expect("there are tools or a constraint"),
            };
            let forced = form.tools.as_ref().filter(|(syntax, tools)| tools.is_forced() && *syntax != Syntax::Llama);
            let body = Stage { matcher: body, first: forced.and_then(|(syntax, _)| tokenizer.id(syntax.opener())) };
            let reasoning = form.thinking.map(|marks| {
                let [open, close, gap] =
                    [if form.is_thinking { "" } else { marks.open }, marks.close, marks.gap].map(quote);
                let mut lark = Lark::new();
                lark.text += &format!("start: {open} rest {gap}\nrest[lazy]: ANY {close}\n");
                let first = tokenizer.id(marks.open).filter(|_| !form.is_thinking);
                compile(tokenizer, "the form of reasoning", lark.finish()).map(|matcher| Stage { matcher, first })
            });
            Ok(Some(Self {
                reasoning: reasoning.transpose()?,
                may_end_early: constraint.is_none() && form.tools.as_ref().is_some_and(|(_, tools)| !tools.is_forced()),
                ends: body.matcher.tok_env().map_err(failed)?.tok_trie().eos_tokens().into(),
                body: (!form.is_thinking).then(|| body.clone()),
                unused_body: body,
                vocabulary: tokenizer.vocab_size(),
            }))
        })
    }

    pub fn mask(&mut self, logits: &mut [f32]) -> Result<()> {
        let mut allowed = SimpleVob::alloc(self.vocabulary);
        for stage in self.reasoning.iter_mut().chain(&mut self.body) {
            match stage.first {
                Some(id) => allowed.allow_token(id),
                None => allowed.or(&stage.matcher.compute_mask_or_eos().map_err(failed)?),
            }
        }
        if self.may_end_early && self.body.is_none() {
            self.ends.iter().for_each(|&id| allowed.allow_token(id));
        }
        let words = allowed.as_slice().iter().copied().chain(std::iter::repeat(0));
        for (logits, word) in logits.chunks_mut(32).zip(words) {
            match word {
                u32::MAX => {}
                0 => logits.fill(f32::MIN),
                _ => (0..).zip(logits).filter(|(bit, _)| word >> bit & 1 == 0).for_each(|(_, logit)| *logit = f32::MIN),
            }
        }
        let is_banned = |&logit: &f32| logit <= f32::MIN;
        ensure!(!logits.iter().all(is_banned), "logit_bias bans every token that the constraint or the tools allow");
        Ok(())
    }

    pub fn check_end(&mut self) -> Result<()> {
        let is_whole = self.body.as_mut().map_or(Ok(self.may_end_early), |body| body.matcher.is_accepting());
        ensure!(is_whole.map_err(failed)?, "the answer ended before its grammar did");
        Ok(())
    }

    /// `is_reasoning`: whether the text, with this token, is inside reasoning.
    pub fn push(&mut self, id: u32, is_reasoning: bool) -> Result<()> {
        if is_reasoning {
            self.body = None;
        }
        for slot in [&mut self.reasoning, &mut self.body] {
            let Some(stage) = slot else { continue };
            stage.first = None;
            if stage.matcher.try_consume_tokens(&[id]).map_err(failed)? == 0 {
                *slot = None;
            }
        }
        if self.reasoning.take_if(|stage| stage.matcher.is_stopped()).is_some() {
            self.body = Some(self.unused_body.clone());
        }
        ensure!(self.reasoning.is_some() || self.body.is_some(), "token {id} does not fit the answer's grammar");
        Ok(())
    }
}

/// If the grammar is refused, finds the tool at fault.
fn with_tools(
    tokenizer: &Tokenizer,
    syntax: Syntax,
    tools: &Tools,
    constraint: Option<&Constraint>,
) -> Result<Matcher> {
    let grammar = calls::grammar(tokenizer, syntax, tools, constraint)?.finish();
    compile(tokenizer, "the tools' schemas", grammar).map_err(|error| {
        let fault = tools.callable().find_map(|tool| {
            let mut lark = Lark::new();
            calls::arguments(&mut lark, syntax, tool, tools.enforces(tool)).ok()?;
            lark.text += "start: TEXT\n";
            compile(tokenizer, "its schema", lark.finish()).err().map(|error| tool.error(error))
        });
        fault.unwrap_or(error)
    })
}

fn failed(error: impl ToString) -> Error {
    Error(format!("the answer's grammar failed: {}; simplify the constraint or the tools", reason(error)))
}
