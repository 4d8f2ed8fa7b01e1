//! Parses requests for Ollama's `/api/chat`.

use super::reply::Route;
use crate::{
    generation::Job,
    limits,
    protocol::{
        Reply, RequestContext, content,
        dialogue::Turn,
        fields::{Field, Object},
        images,
    },
};
use lowbeam::Model;
use serde_json::Value;

pub fn parse(request: Object, context: &RequestContext) -> (Job, Box<dyn Reply>) {
    let (job, reply) = super::parse(request, |request, job| {
        let mut dialogue = super::new_dialogue(request);
        // In this protocol, a last message of the assistant's is always continued.
        dialogue.continue_final_message = true;
        dialogue.tools.add_openai(request.take_list("tools", limits::TOOLS));
        let mut calls = Calls::default();
        for message in
            request.require_non_empty_list("messages", limits::MESSAGES).into_iter().filter_map(Field::into_object)
        {
            dialogue.turns.extend(read_turn(message, &context.target.model, &mut calls));
        }
        if !dialogue.turns.is_empty() {
            dialogue.finish(request, context, "messages", job);
        }
        Route::Chat
    });
    (job, Box::new(reply))
}

fn read_turn(mut message: Object, model: &Model, calls: &mut Calls) -> Option<Turn> {
    let mut role = message.require("role")?;
    if let Value::String(name) = &mut role.value {
        name.make_ascii_lowercase();
    }
    let role = role.one_of(&["system", "developer", "user", "assistant", "tool"])?;
    // As in Ollama, the images come before the text.
    let mut turn = Turn::new(role, images::take_list(&mut message, model));
    if role == "tool" {
        turn.add(content::tool_result(message.take("content"), model));
        turn.tool_call_id = message.take_as("tool_call_id");
        turn.name = message.take_first(&["tool_name", "name"]).and_then(|name| name.read());
        calls.match_result(&mut turn);
        return Some(turn);
    }
    // The Python client leaves out an empty text.
    if let Some(text) = message.take("content") {
        turn.add(content::read(text, model));
    }
    if role == "assistant" {
        turn.reasoning = message.take_as("thinking").unwrap_or_default();
        calls.unanswered.clear();
        for call in message.take_list("tool_calls", limits::MESSAGES).into_iter().filter_map(Field::into_object) {
            calls.add(call, &mut turn);
        }
    }
    Some(turn)
}

/// Pairs tools' results with their calls. Many templates do that by id, and Ollama's clients may send none.
#[derive(Default)]
struct Calls {
    /// How many calls the conversation has had.
    count: usize,
    /// The calls of the assistant's last message that have no result yet.
    unanswered: Vec<Call>,
}

struct Call {
    id: String,
    name: String,
}

impl Calls {
    fn add(&mut self, mut call: Object, turn: &mut Turn) -> Option<()> {
        call.accept_if("type", "function");
        let id = call.take_as("id").unwrap_or_else(|| format!("call{:05}", self.count));
        let mut function = call.nested_or_self("function")?;
        function.accept(&["index"]);
        let name = function.require_string("name")?;
        let arguments = function.take("arguments").map_or(Value::Null, |arguments| arguments.value);
        turn.add_tool_call(Some(id.clone()), name.clone(), arguments);
        self.count += 1;
        self.unanswered.push(Call { id, name });
        Some(())
    }

    /// Gives a result the id and the name of its call: the one with its id, or else the first that has its name, or
    /// else, if it has none, the first of all.
    fn match_result(&mut self, result: &mut Turn) {
        let by_id = self.unanswered.iter().position(|call| result.tool_call_id.as_ref() == Some(&call.id));
        let may_be_its_call = |call: &Call| result.name.as_ref().is_none_or(|name| *name == call.name);
        if let Some(index) = by_id.or_else(|| self.unanswered.iter().position(may_be_its_call)) {
            let call = self.unanswered.remove(index);
            result.tool_call_id = Some(call.id);
            result.name = Some(call.name);
        }
    }
}
