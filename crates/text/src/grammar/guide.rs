//! Keeping an answer to its grammar.
//!
//! Reasoning and the body have a matcher each, so that a user's grammar is used as it stands. Wherever the text does not
//! yet show which of the two it is in, both run, and a token may follow either.

use std::collections::BTreeSet;

use llguidance::toktrie::SimpleVob;

use super::{Constraint, calls, compile_own, lark::Lark, matcher::Matcher, with_deep_stack};
use crate::{
    Form, Result, Tokenizer, ToolChoice,
    syntax::{MAX_SPACES_BEFORE_REASONING, Syntax, Thinking},
};

#[derive(Clone)]
struct Stage {
    matcher: Matcher,
    /// The same with only plain spellings of JSON, for as long as the answer has kept to those. A model may spell a value
    /// as it likes, but one whose first choice is ruled out should be led to `20`, and not to `0.2e+002`.
    plain: Option<Matcher>,
    /// The marker that must come first, if it has a token. The model knows it as that token, not spelled out.
    first: Option<u32>,
}

pub(crate) struct Guide {
    vocabulary: usize,
    /// While reasoning, or the line breaks after it, go on or may begin.
    reasoning: Option<Stage>,
    body: Option<Stage>,
    /// The body before its first token, for when reasoning ends.
    unused_body: Stage,
    /// Whether the body may be empty, so that the answer may end in its reasoning.
    may_end_early: bool,
    ends: Vec<u32>,
    /// The keywords of the schemas that the masks do not enforce.
    pub unenforced: BTreeSet<&'static str>,
}

impl Guide {
    /// `None` if anything may be written.
    pub fn new(tokenizer: &Tokenizer, form: &Form, constraint: Option<&Constraint>) -> Result<Option<Self>> {
        if form.tools.is_none() && constraint.is_none() {
            return Ok(None);
        }
        with_deep_stack(|| {
            let mut lark = Lark::new(&form.deadline);
            let mut matcher = body(&mut lark, tokenizer, form, constraint)?;
            let has_schema = matches!(constraint, Some(Constraint::Schema(_)))
                || form.tools.iter().any(|(_, tools)| tools.list.iter().any(|tool| tools.enforces(tool)));
            let mut plain =
                has_schema.then(|| body(&mut Lark::plain(&form.deadline), tokenizer, form, constraint).ok()).flatten();
            form.deadline.check()?;
            let environment = matcher.environment()?;
            let forced = form.tools.as_ref().filter(|(_, tools)| tools.is_forced());
            if constraint.is_some() && forced.is_none() {
                let prefill = environment.tok_trie().greedy_tokenize(form.prefill.as_bytes());
                let fits = matcher.takes(&prefill)?;
                ensure!(fits, "the assistant's last message is not the start of an answer that fits the constraint");
                plain.take_if(|plain| !plain.takes(&prefill).unwrap_or(false));
            }
            let opener = forced.filter(|(syntax, _)| *syntax != Syntax::Llama).map(|(syntax, _)| syntax.opener());
            let body = Stage { matcher, plain, first: opener.and_then(|opener| tokenizer.id(opener)) };
            let reasoning = form.thinking.map(|marks| reasoning(tokenizer, marks, form.is_thinking));
            Ok(Some(Self {
                reasoning: reasoning.transpose()?,
                may_end_early: constraint.is_none() && forced.is_none(),
                ends: environment.tok_trie().eos_tokens().into(),
                body: (!form.is_thinking).then(|| body.clone()),
                unused_body: body,
                vocabulary: tokenizer.vocab_size(),
                unenforced: lark.unenforced,
            }))
        })
    }

    /// `has_calls`: whether the reasoning ends with calls that will do as the answer.
    pub fn mask(&mut self, logits: &mut [f32], has_calls: bool) -> Result<()> {
        let mut allowed = SimpleVob::alloc(self.vocabulary);
        if let Some(reasoning) = &mut self.reasoning {
            reasoning.allow(&mut allowed)?;
        }
        let may_end = has_calls || self.may_end_early && self.body.is_none();
        self.ends.iter().for_each(|&id| allowed.set(id as usize, may_end));
        if let Some(body) = &mut self.body {
            let outside_body = allowed.clone();
            body.allow(&mut allowed)?;
            if let Some(plain) = body.plain.as_mut().filter(|_| best(logits, &allowed) < best_of_all(logits))
                && let Ok(mut narrower) = plain.mask()
            {
                narrower.or(&outside_body);
                narrower.and(&allowed);
                if best(logits, &narrower) > f32::MIN {
                    allowed = narrower;
                }
            }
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
        ensure!(is_whole?, "the answer ended before its grammar did");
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
            stage.plain.take_if(|plain| !plain.takes(&[id]).unwrap_or(false));
            if !stage.matcher.takes(&[id])? {
                *slot = None;
            }
        }
        if let Some(reasoning) = &mut self.reasoning
            && reasoning.matcher.is_accepting()?
        {
            self.body = Some(self.unused_body.clone());
            self.reasoning.take_if(|stage| stage.matcher.is_stopped());
        }
        ensure!(self.reasoning.is_some() || self.body.is_some(), "token {id} does not fit the answer's grammar");
        Ok(())
    }
}

impl Stage {
    fn allow(&mut self, allowed: &mut SimpleVob) -> Result<()> {
        match self.first {
            Some(id) => allowed.allow_token(id),
            None => allowed.or(&self.matcher.mask()?),
        }
        Ok(())
    }
}

/// The matcher for all that follows any reasoning.
fn body(lark: &mut Lark, tokenizer: &Tokenizer, form: &Form, constraint: Option<&Constraint>) -> Result<Matcher> {
    let content = constraint.map(|constraint| constraint.compile(tokenizer, lark)).transpose()?;
    match (content, &form.tools) {
        (Some(content), Some((_, tools))) if tools.choice == ToolChoice::None => Ok(content),
        (_, Some((syntax, tools))) => {
            let start = calls::answer(lark, tokenizer, *syntax, tools, constraint)?;
            compile_own(tokenizer, "the tools' schemas", lark, &start)
        }
        (content, None) => Ok(content.expect("there are tools or a constraint")),
    }
}

/// The highest logit of an allowed token.
fn best(logits: &[f32], allowed: &SimpleVob) -> f32 {
    let mut best = f32::MIN;
    allowed.iter_set_entries(|id| best = logits.get(id).map_or(best, |logit| logit.max(best)));
    best
}

fn best_of_all(logits: &[f32]) -> f32 {
    logits.iter().copied().fold(f32::MIN, f32::max)
}

/// `is_open`: whether the prompt has opened the reasoning.
fn reasoning(tokenizer: &Tokenizer, marks: Thinking, is_open: bool) -> Result<Stage> {
    let mut lark = Lark::default();
    let open = format!(r"\s{{0,{MAX_SPACES_BEFORE_REASONING}}}{}", regex_syntax::escape(marks.open));
    let open = if is_open { String::new() } else { lark.regex(&open) };
    let rest = lark.up_to(&regex_syntax::escape(marks.close));
    let gap = if marks.gap > 0 { lark.regex(&format!(r"\n{{0,{}}}", marks.gap)) } else { String::new() };
    let matcher = compile_own(tokenizer, "the form of reasoning", &lark, &format!("{open} {rest} {gap}"))?;
    Ok(Stage { matcher, plain: None, first: tokenizer.id(marks.open).filter(|_| !is_open) })
}
