//! Anthropic's `/v1/messages` and `/v1/messages/count_tokens`.

mod reply;
mod thread;

use super::{
    Context, Reply, constraints, content,
    dialogue::{Dialogue, Turn},
    fields::{Field, Object},
    settings, tokens,
};
use crate::{error::Result, job::Job, limits, relay};
use serde_json::{Value, json};

pub fn parse(mut request: Object, context: &Context) -> (Job, Box<dyn Reply>) {
    if !settings::has_max_tokens(&request) {
        request.need("max_tokens");
    }
    let route = request.peek("thread").and_then(|_| relay::route(request.fields()));
    let keeper = thread::resume(&mut request, context);
    let job = Job { route, ..job(request, context) };
    (job, Box::new(reply::Messages::new(keeper)))
}

pub fn count_tokens(mut request: Object, context: &Context) -> Result<Value> {
    let findings = request.findings.clone();
    thread::resume(&mut request, context);
    let job = job(request, context);
    findings.check()?;
    Ok(json!({ "input_tokens": tokens::of_job(&job, context.served)?.len() }))
}

fn job(mut request: Object, context: &Context) -> Job {
    let mut job = settings::read(&mut request, 1);
    let mut dialogue = Dialogue { prefill: true, ..Dialogue::default() };
    dialogue.turns.extend(request.take("system").map(|system| Turn::new("system", content::text(system))));
    let messages = request.need("messages").map_or_else(Vec::new, |list| list.filled_list(limits::MESSAGES));
    for message in messages.into_iter().filter_map(Field::object) {
        add(message, &mut dialogue.turns);
    }
    dialogue.tools.add_anthropic(request.list("tools", limits::TOOLS));
    if let Some(mut choice) = request.take("tool_choice").and_then(Field::object) {
        dialogue.tools.choose_anthropic(&mut choice);
        dialogue.parallel = Some(!choice.flag("disable_parallel_tool_use"));
    }
    let mut thinking = request.object("thinking");
    dialogue.thinking = thinking.get::<String>("type").map(|kind| kind != "disabled");
    job.reasoning_budget = thinking.count("budget_tokens", 1..=usize::MAX);
    thinking.skip_if("display", "summarized");
    let mut output = request.object("output_config");
    dialogue.effort = output.get("effort");
    dialogue.finish(&mut request, context, "messages", &mut job);

    let format = output.take("format").or_else(|| request.take("output_format"));
    constraints::apply(&mut request, format, &mut job);
    job
}

/// Tools' results are blocks of a user's message here, and messages of their own, before it, in a template.
fn add(mut message: Object, turns: &mut Vec<Turn>) -> Option<()> {
    let role = message.need("role")?.one_of(&["user", "assistant", "system"])?;
    let blocks = message.need("content")?;
    if !blocks.value.is_array() {
        push(Turn::new(role, blocks.read()?), turns);
        return Some(());
    }
    let mut turn = Turn::new(role, String::new());
    let before = turns.len();
    for block in blocks.list(limits::MESSAGES).into_iter().filter_map(Field::object) {
        add_block(block, &mut turn, turns);
    }
    if !turn.text.is_empty() || turns.len() == before && role != "system" {
        push(turn, turns);
    }
    Some(())
}

fn add_block(mut block: Object, turn: &mut Turn, turns: &mut Vec<Turn>) -> Option<()> {
    match (turn.role, block.string("type")?.as_str()) {
        ("assistant", "thinking") => {
            block.skip(&["signature"]);
            turn.reasoning += &block.string("thinking")?;
        }
        ("assistant", "tool_use") => {
            block.skip_if("caller", json!({ "type": "direct" }));
            turn.call(block.string("id"), block.string("name")?, block.need("input")?.value);
        }
        ("user", "tool_result") => {
            let text = content::result(block.take("content"));
            let text = if block.flag("is_error") { format!("Error: {text}") } else { text };
            turns.push(Turn { call_id: block.string("tool_use_id"), ..Turn::new("tool", text) });
        }
        (role, "tool_use" | "tool_result") => {
            return block.refuse("type", format!("cannot be in the {role}'s message"));
        }
        // It stands for the part of the conversation that it has replaced.
        (_, "compaction") => turn.say(&block.get::<String>("content")?),
        (_, kind) => turn.say(&content::text_of_part(kind, block)?),
    }
    Some(())
}

/// Consecutive messages of one role are one turn.
fn push(turn: Turn, turns: &mut Vec<Turn>) {
    let Some(last) = turns.last_mut().filter(|last| last.role == turn.role) else { return turns.push(turn) };
    last.say(&turn.text);
    last.reasoning += &turn.reasoning;
    last.calls.extend(turn.calls);
}
