//! Validating finished content and calls against their JSON schemas.
//!
//! The token masks are not enough: a grammar cannot enforce every keyword, and some calls are written with no mask.

use serde::de::IgnoredAny;
use serde_json::Value as Json;

use super::Piece;
use crate::{Constraint, Error, Form, Result, Tools, grammar::with_deep_stack, schema};

pub(super) struct AnswerValidator {
    /// `None` unless the constraint is a schema.
    content: Option<SchemaContent>,
    tools: Tools,
    /// The call whose arguments are being written. It is `None` during a call that is dropped.
    open_call: Option<OpenCall>,
    /// How many calls have begun, with those that are dropped.
    call_count: usize,
}

struct SchemaContent {
    schema: Json,
    /// All of the content so far, with any start that the prompt gave it.
    text: String,
}

struct OpenCall {
    name: String,
    arguments: String,
}

impl AnswerValidator {
    pub fn new(form: &Form, constraint: Option<&Constraint>) -> Self {
        let content = match constraint {
            Some(Constraint::Schema(schema)) => {
                Some(SchemaContent { schema: schema.clone(), text: form.content_prefix.clone() })
            }
            _ => None,
        };
        let tools = form.tool_use.as_ref().map(|tool_use| tool_use.tools.clone()).unwrap_or_default();
        Self { content, tools, open_call: None, call_count: 0 }
    }

    /// Returns the pieces to send. Each call is checked before whatever follows it is sent. If the request allows only
    /// one call, the others are dropped.
    pub fn filter(&mut self, pieces: Vec<Piece>) -> Result<Vec<Piece>> {
        let mut to_send = Vec::new();
        for piece in pieces {
            match &piece {
                Piece::Call(name) => {
                    self.close_call()?;
                    self.call_count += 1;
                    if self.call_count > 1 && !self.tools.allows_several_calls() {
                        continue;
                    }
                    self.open_call = Some(OpenCall { name: name.clone(), arguments: String::new() });
                }
                Piece::Arguments(more) => {
                    let Some(call) = &mut self.open_call else { continue };
                    call.arguments.push_str(more);
                }
                Piece::Text(more) => {
                    self.close_call()?;
                    if let Some(content) = &mut self.content {
                        content.text.push_str(more);
                    }
                }
                Piece::Reasoning(_) => {}
            }
            to_send.push(piece);
        }
        Ok(to_send)
    }

    /// Checks an answer that the model has ended. An answer with calls need not have content.
    pub fn check_end(&mut self) -> Result<()> {
        self.close_call()?;
        match &self.content {
            Some(content) if self.call_count == 0 => validate(&content.schema, &content.text)
                .map_err(|error| Error::new(format!("the answer breaks its schema: {error}"))),
            _ => Ok(()),
        }
    }

    /// Whether whole calls, written with no mask, fit the schemas that the grammar would have enforced.
    pub fn accepts_calls(&self, calls: &[Piece]) -> bool {
        calls.chunks(2).all(|call| {
            let [Piece::Call(name), Piece::Arguments(arguments)] = call else { return false };
            let enforced_tool = self.tools.find(name).filter(|tool| self.tools.enforces(tool));
            let schema = enforced_tool.and_then(|tool| tool.parameters.as_ref());
            schema.is_none_or(|schema| validate(schema, arguments).is_ok())
        })
    }

    /// Checks the open call: its arguments must be JSON, and for a strict tool fit the schema.
    fn close_call(&mut self) -> Result<()> {
        let Some(OpenCall { name, arguments }) = self.open_call.take() else { return Ok(()) };
        let strict_tool = self.tools.find(&name).filter(|tool| tool.strict);
        let outcome = match strict_tool.and_then(|tool| tool.parameters.as_ref()) {
            Some(schema) => validate(schema, &arguments),
            None => check_is_json(&arguments),
        };
        outcome.map_err(|error| Error::new(format!("a call's arguments break their schema: in `{name}`, {error}")))
    }
}

fn validate(schema: &Json, text: &str) -> Result<()> {
    with_deep_stack(|| schema::validate(schema, text))
}

fn check_is_json(text: &str) -> Result<()> {
    serde_json::from_str::<IgnoredAny>(text).map_err(|error| Error::new(error.to_string()))?;
    Ok(())
}
