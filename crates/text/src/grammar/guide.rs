//! Keeping one answer to its grammar, by masking each step's logits.
//!
//! An answer has two phases: reasoning, and the *body*, which is the content and the calls. Each has a matcher of its
//! own, so that a user's grammar is used as it stands. While the text does not yet show which phase it is in, both
//! run, and a token may follow either.
//!
//! An answer that is a row of messages is all body, unless its content is under a constraint of its own. The first
//! phase is then all that comes before that content.

use std::{collections::BTreeSet, iter};

use llguidance::toktrie::SimpleVob;
use lowbeam_error::ensure;

use super::{
    calls,
    compile::{compile_generated, with_deep_stack},
    constraint::Constraint,
    lark::Lark,
    matcher::Matcher,
};
use crate::{
    Form, Result, Tokenizer,
    form::{AnswerStart, ToolUse},
};

/// The logit of a token that may not be sampled.
const BANNED: f32 = f32::MIN;

/// The grammar of reasoning or of the body, and how far the answer has come in it.
#[derive(Clone)]
struct Phase {
    matcher: Matcher,
    /// The same grammar with only canonical spellings of JSON, for as long as the answer has kept to those. A model may
    /// spell a value as it likes, but one whose first choice is masked should be led to `20`, and not to `0.2e+002`.
    canonical: Option<Matcher>,
    /// The token of a marker that must come first. The model knows the marker as that token, and not spelled out.
    forced_token: Option<u32>,
}

impl Phase {
    /// Adds the tokens that may come next to `allowed`.
    fn allow_next(&mut self, allowed: &mut SimpleVob) -> Result<()> {
        match self.forced_token {
            Some(id) => allowed.allow_token(id),
            None => allowed.or(&self.matcher.mask()?),
        }
        Ok(())
    }

    /// Returns whether the tokens fit the grammar.
    fn consume(&mut self, tokens: &[u32]) -> Result<bool> {
        self.forced_token = None;
        if let Some(canonical) = &mut self.canonical
            && !canonical.consume(tokens).unwrap_or(false)
        {
            self.canonical = None;
        }
        self.matcher.consume(tokens)
    }
}

/// The state of constrained decoding for one answer.
#[derive(Clone)]
pub(crate) struct Guide {
    /// It is set while the reasoning, or the line breaks after it, may begin or go on.
    reasoning: Option<Phase>,
    /// It is set while the body may begin or go on.
    body: Option<Phase>,
    /// The body before its first token, for when the reasoning ends.
    initial_body: Phase,
    /// Whether the body may be empty, so that the answer may end in its reasoning.
    is_body_optional: bool,
    vocab_size: usize,
    eos_ids: Vec<u32>,
    unenforced: BTreeSet<&'static str>,
}

impl Guide {
    /// Compiles the answer's grammars. `None` if anything may be written.
    pub fn new(tokenizer: &Tokenizer, form: &Form, constraint: Option<&Constraint>) -> Result<Option<Self>> {
        if form.tool_use.is_none() && constraint.is_none() {
            return Ok(None);
        }
        with_deep_stack(|| Self::compile(tokenizer, form, constraint)).map(Some)
    }

    fn compile(tokenizer: &Tokenizer, form: &Form, constraint: Option<&Constraint>) -> Result<Self> {
        let mut lark = Lark::new(&form.deadline);
        let mut body = body_phase(&mut lark, tokenizer, form, constraint)?;
        form.deadline.check()?;

        let environment = body.matcher.token_environment()?;
        let trie = environment.tok_trie();
        let is_call_forced = form.forced_tool_use().is_some();
        if constraint.is_some() && !is_call_forced {
            ensure!(
                body.consume(&trie.greedy_tokenize(form.content_prefix.as_bytes()))?,
                "the assistant's last message is not the start of an answer that fits the constraint"
            );
        }
        let lead_in = lead_in_phase(tokenizer, form, constraint)?;
        let may_start_in_body = lead_in.is_none() && form.start != AnswerStart::InReasoning;
        Ok(Self {
            reasoning: if lead_in.is_some() { lead_in } else { reasoning_phase(tokenizer, form)? },
            body: may_start_in_body.then(|| body.clone()),
            initial_body: body,
            is_body_optional: constraint.is_none() && !is_call_forced,
            vocab_size: tokenizer.vocab_size(),
            eos_ids: trie.eos_tokens().into(),
            unenforced: lark.unenforced,
        })
    }

    /// The keywords of the schemas that the masks do not enforce.
    pub fn unenforced(&self) -> Vec<&'static str> {
        self.unenforced.iter().copied().collect()
    }

    /// Bans the tokens that may not come next. `reasoning_ends_with_calls` lets the answer end without a body, since
    /// those calls will do as the answer.
    pub fn mask(&mut self, logits: &mut [f32], reasoning_ends_with_calls: bool) -> Result<()> {
        let mut allowed = SimpleVob::alloc(self.vocab_size);
        if let Some(reasoning) = &mut self.reasoning {
            reasoning.allow_next(&mut allowed)?;
        }
        // The end of the reasoning's grammar is not the end of the answer, so that has no say on EOS.
        let may_end = reasoning_ends_with_calls || (self.is_body_optional && self.body.is_none());
        for &id in &self.eos_ids {
            allowed.set(id as usize, may_end);
        }
        if let Some(body) = &mut self.body {
            let allowed_outside_body = allowed.clone();
            body.allow_next(&mut allowed)?;
            // If the model's first choice is masked, it is offered only canonical spellings, unless none is left.
            if let Some(canonical) = &mut body.canonical
                && best_allowed_logit(logits, &allowed) < best_logit(logits)
                && let Ok(mut narrowed) = canonical.mask()
            {
                narrowed.or(&allowed_outside_body);
                narrowed.and(&allowed);
                if best_allowed_logit(logits, &narrowed) > BANNED {
                    allowed = narrowed;
                }
            }
        }
        apply_mask(logits, &allowed);
        let are_all_banned = logits.iter().all(|&logit| logit <= BANNED);
        ensure!(!are_all_banned, "logit_bias bans every token that the constraint or the tools allow");
        Ok(())
    }

    /// Fails if the answer may not end here.
    pub fn check_end(&mut self) -> Result<()> {
        let may_end = match &mut self.body {
            Some(body) => body.matcher.is_accepting()?,
            None => self.is_body_optional,
        };
        ensure!(may_end, "the answer ended before its grammar did");
        Ok(())
    }

    /// Takes the sampled token. `is_reasoning` says whether the parser, after this token, is inside the reasoning.
    pub fn push(&mut self, id: u32, is_reasoning: bool) -> Result<()> {
        if is_reasoning {
            self.body = None;
        }
        for slot in [&mut self.reasoning, &mut self.body] {
            if let Some(phase) = slot
                && !phase.consume(&[id])?
            {
                *slot = None;
            }
        }
        // Wherever the reasoning could end, the body may begin.
        if let Some(reasoning) = &mut self.reasoning
            && reasoning.matcher.is_accepting()?
        {
            self.body = Some(self.initial_body.clone());
            if reasoning.matcher.is_stopped() {
                self.reasoning = None;
            }
        }
        ensure!(self.reasoning.is_some() || self.body.is_some(), "token {id} does not fit the answer's grammar");
        Ok(())
    }
}

/// The phase for any text up to the closing marker, and the line breaks after that. `None` if there are
/// no such markers.
fn reasoning_phase(tokenizer: &Tokenizer, form: &Form) -> Result<Option<Phase>> {
    let Some(markers) = form.reasoning else { return Ok(None) };
    let mut lark = Lark::default();
    let mut parts = Vec::new();
    let mut forced_token = None;
    if form.start != AnswerStart::InReasoning {
        parts.push(lark.regex(&markers.opening_regex()));
        forced_token = tokenizer.id(markers.tokens[0]);
    }
    parts.push(lark.text_through(&regex_syntax::escape(markers.close)));
    if markers.newlines_after > 0 {
        parts.push(lark.regex(&format!(r"\n{{0,{}}}", markers.newlines_after)));
    }
    let matcher = compile_generated(tokenizer, "the form of reasoning", &lark, &parts.join(" "))?;
    Ok(Some(Phase { matcher, canonical: None, forced_token }))
}

/// The phase for the messages and the header before constrained content. `None` if the body does not start there.
fn lead_in_phase(tokenizer: &Tokenizer, form: &Form, constraint: Option<&Constraint>) -> Result<Option<Phase>> {
    let Some((syntax, channels)) = form.messages else { return Ok(None) };
    if constraint.is_none() || form.permitted_tool_use().is_some() || !form.content_prefix.is_empty() {
        return Ok(None);
    }
    let mut lark = Lark::default();
    let start = calls::lead_in_to_content(&mut lark, syntax, channels);
    let matcher = compile_generated(tokenizer, "the form of messages", &lark, &start)?;
    Ok(Some(Phase { matcher, canonical: None, forced_token: None }))
}

fn body_phase(lark: &mut Lark, tokenizer: &Tokenizer, form: &Form, constraint: Option<&Constraint>) -> Result<Phase> {
    let matcher = body_matcher(lark, tokenizer, form, constraint)?;

    let enforces_a_tool = |ToolUse { tools, .. }: &ToolUse| tools.list.iter().any(|tool| tools.enforces(tool));
    let has_schema =
        matches!(constraint, Some(Constraint::Schema(_))) || form.tool_use.as_ref().is_some_and(enforces_a_tool);
    // The canonical grammar is only an aid, so an answer can do without it.
    let canonical = if has_schema {
        body_matcher(&mut Lark::canonical(&form.deadline), tokenizer, form, constraint).ok()
    } else {
        None
    };

    let forced_token = match form.forced_tool_use() {
        Some(ToolUse { syntax, .. }) if syntax.bare_format.is_none() && syntax.channels.is_none() => {
            tokenizer.id(syntax.opener)
        }
        _ => None,
    };
    Ok(Phase { matcher, canonical, forced_token })
}

fn body_matcher(
    lark: &mut Lark,
    tokenizer: &Tokenizer,
    form: &Form,
    constraint: Option<&Constraint>,
) -> Result<Matcher> {
    // The constraint is compiled even where calls take its place, so that a bad one is always refused.
    let content = constraint.map(|constraint| constraint.compile(tokenizer, lark)).transpose()?;
    match (content, &form.tool_use) {
        (Some(content), _) if form.permitted_tool_use().is_none() => Ok(content),
        (_, Some(tool_use)) => {
            let start = match form.messages {
                Some((_, channels)) => calls::messages_with_tools(lark, form, tool_use, channels, constraint)?,
                None => calls::body_with_tools(lark, tokenizer, tool_use, constraint)?,
            };
            compile_generated(tokenizer, "the tools' schemas", lark, &start)
        }
        (_, None) => unreachable!("a guide has tools or a constraint"),
    }
}

/// Bans each token whose bit is clear, and any past the end of the mask.
fn apply_mask(logits: &mut [f32], allowed: &SimpleVob) {
    let words = allowed.as_slice().iter().copied().chain(iter::repeat(0));
    for (logits, word) in logits.chunks_mut(u32::BITS as usize).zip(words) {
        match word {
            u32::MAX => {}
            0 => logits.fill(BANNED),
            _ => {
                for (bit, logit) in logits.iter_mut().enumerate() {
                    if (word >> bit) & 1 == 0 {
                        *logit = BANNED;
                    }
                }
            }
        }
    }
}

fn best_allowed_logit(logits: &[f32], allowed: &SimpleVob) -> f32 {
    let mut best = BANNED;
    allowed.iter_set_entries(|id| {
        if let Some(logit) = logits.get(id) {
            best = logit.max(best);
        }
    });
    best
}

fn best_logit(logits: &[f32]) -> f32 {
    logits.iter().copied().fold(BANNED, f32::max)
}
