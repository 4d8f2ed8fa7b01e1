//! Checking finished content and calls against the schemas that were promised for them.
//!
//! A grammar cannot enforce every keyword, and some calls are written with no grammar at all.

use serde::de::IgnoredAny;
use serde_json::Value as Json;

use super::Piece;
use crate::{Constraint, Error, Form, Result, Tools, grammar::with_deep_stack, schema};

pub(super) struct Promises {
    /// The schema of the content, and the content so far.
    content: Option<(Json, String)>,
    tools: Tools,
    /// The name of the call that is being written, and its arguments so far.
    call: Option<(String, String)>,
    calls: usize,
}

impl Promises {
    pub fn new(form: &Form, constraint: Option<&Constraint>) -> Self {
        let content = match constraint {
            Some(Constraint::Schema(schema)) => Some((schema.clone(), form.prefill.clone())),
            _ => None,
        };
        let tools = form.tools.as_ref().map(|(_, tools)| tools.clone()).unwrap_or_default();
        Self { content, tools, call: None, calls: 0 }
    }

    /// Checks each call before whatever follows it is sent, and leaves out those that the request has no room for.
    pub fn pass(&mut self, pieces: Vec<Piece>) -> Result<Vec<Piece>> {
        let mut passed = Vec::new();
        for piece in pieces {
            match &piece {
                Piece::Arguments(more) => match &mut self.call {
                    Some((_, arguments)) => arguments.push_str(more),
                    None => continue,
                },
                Piece::Call(name) => {
                    self.check_last_call()?;
                    self.calls += 1;
                    if self.calls > 1 && !self.tools.allows_several_calls() {
                        continue;
                    }
                    self.call = Some((name.clone(), String::new()));
                }
                Piece::Text(more) => {
                    self.check_last_call()?;
                    self.content.iter_mut().for_each(|(_, text)| text.push_str(more));
                }
                Piece::Reasoning(_) => {}
            }
            passed.push(piece);
        }
        Ok(passed)
    }

    /// For an answer that the model has ended.
    pub fn check_end(&mut self) -> Result<()> {
        self.check_last_call()?;
        let Some((schema, text)) = self.content.as_ref().filter(|_| self.calls == 0) else { return Ok(()) };
        validate(schema, text).map_err(|error| Error::new(format!("the answer breaks its schema: {error}")))
    }

    /// Whether calls that no grammar has guided fit the schemas that it would have held them to.
    pub fn would_hold(&self, calls: &[Piece]) -> bool {
        calls.chunks(2).all(|call| {
            let [Piece::Call(name), Piece::Arguments(arguments)] = call else { return false };
            let tool = self.tools.find(name).filter(|tool| self.tools.enforces(tool));
            tool.and_then(|tool| tool.parameters.as_ref()).is_none_or(|schema| validate(schema, arguments).is_ok())
        })
    }

    fn check_last_call(&mut self) -> Result<()> {
        let Some((name, arguments)) = self.call.take() else { return Ok(()) };
        let strict = self.tools.find(&name).filter(|tool| tool.strict).and_then(|tool| tool.parameters.as_ref());
        let outcome = match strict {
            Some(schema) => validate(schema, &arguments),
            None => {
                serde_json::from_str(&arguments).map(|IgnoredAny| ()).map_err(|error| Error::new(error.to_string()))
            }
        };
        outcome.map_err(|error| Error::new(format!("a call's arguments break their schema: in `{name}`, {error}")))
    }
}

fn validate(schema: &Json, text: &str) -> Result<()> {
    with_deep_stack(|| schema::validate(schema, text))
}
