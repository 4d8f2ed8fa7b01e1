//! Answers that are a row of messages: Harmony and Muse Glimmer.

use lowbeam_text::{Constraint, RenderOptions, ToolChoice};
use serde_json::{Value, json};

use crate::{
    assert_refused,
    model::{Answer, MockModel, assert_samples_valid_calls, history, most_tools, tool, tools},
    user,
};

const ARGUMENTS: &str = r#"{"city": "<|end|><|eom|>", "days": 2}"#;

/// The texts that a family's answers are made of.
struct Family {
    template: &'static str,
    reasoning_header: &'static str,
    content_header: &'static str,
    /// What ends a message and begins the next.
    next: &'static str,
    /// A call of `weather` with `ARGUMENTS`, as the model writes it.
    call: &'static str,
}

const HARMONY: Family = Family {
    template: "{{ tools | tojson if tools }}({{ reasoning_effort }}){% for m in messages %}<|start|>{{ m.role }}\
        {% if m.tool_calls %}{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}<|channel|>commentary json\
        <|message|>{{ f.arguments | tojson }}<|call|>{% else %}{{ '<|channel|>final<|message|>' if m.role == 'assistant' \
        else '<|message|>' }}{{ m.content }}<|end|>{% endif %}{% endfor %}\
        {% if add_generation_prompt %}<|start|>assistant{% endif %}",
    reasoning_header: "<|channel|>analysis<|message|>",
    content_header: "<|channel|>final<|message|>",
    next: "<|end|><|start|>assistant",
    call: "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>\
        {\"city\": \"<|end|><|eom|>\", \"days\": 2}",
};

const MUSE: Family = Family {
    template: "{{ tools | tojson if tools }}({{ reasoning_strength }}){% for m in messages %}\
        {% for c in m.tool_calls %}{% set f = c.function %}<|start|>assistant to={{ f.name }}<|message|>\
        <atem:function_calls>\n<atem:invoke name=\"{{ f.name }}\">\n{% for k, v in f.arguments | items %}\
        <atem:parameter name=\"{{ k }}\">{{ v }}</atem:parameter>\n{% endfor %}</atem:invoke>\n</atem:function_calls>\
        <|eot|>{% else %}<|start|>{{ m.role }}{{ ' to=user' if m.role == 'assistant' }}<|message|>{{ m.content }}<|eot|>\
        {% endfor %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}",
    reasoning_header: " to=self<|message|>",
    content_header: " to=user<|message|>",
    next: "<|eom|><|start|>assistant",
    call: " to=weather<|message|><atem:function_calls>\n<atem:invoke name=\"weather\">\n\
        <atem:parameter name=\"city\"><|end|><|eom|></atem:parameter>\n<atem:parameter name=\"days\">2</atem:parameter>\n\
        </atem:invoke>\n</atem:function_calls>",
};

impl Family {
    /// A message of reasoning, up to the next header.
    fn thought(&self) -> String {
        format!("{}\nSo <|.\n{}", self.reasoning_header, self.next)
    }

    fn content(&self, text: &str) -> String {
        format!("{}{text}", self.content_header)
    }
}

/// Returns two models of each family: one with its markers as control tokens, then one with them as plain text.
fn models() -> impl Iterator<Item = (&'static Family, MockModel)> {
    let variants = [&HARMONY, &MUSE].into_iter().flat_map(|family| [(family, true), (family, false)]);
    variants.map(|(family, control_tokens)| (family, MockModel::new(family.template, control_tokens)))
}

fn model(family: &Family, choice: ToolChoice) -> MockModel {
    let mut model = MockModel::new(family.template, true);
    model.tools = tools(choice);
    model
}

fn weather(reasoning: &str, text: &str) -> Option<Answer> {
    Some(Answer::of(reasoning, text, &[("weather", ARGUMENTS)]))
}

#[test]
fn each_message_goes_where_its_header_says() {
    for (family, mut model) in models() {
        let thought = family.thought();
        for tools in [Default::default(), tools(ToolChoice::Auto), tools(ToolChoice::None)] {
            model.tools = tools;
            assert_eq!(model.say(&family.content(" Hi <|en\n")), Some(Answer::of_text(" Hi <|en\n")));
            let answer = model.say(&format!("{thought}{thought}{}", family.content("Hi")));
            assert_eq!(answer, Some(Answer::of("So <|.\n\nSo <|.", "Hi", &[])));
            assert_eq!(model.say(&format!("{}Cut", family.reasoning_header)), Some(Answer::of("Cut", "", &[])));
        }
    }
}

#[test]
fn the_end_of_a_message_is_not_the_end_of_the_answer() {
    let tokenizer = model(&HARMONY, ToolChoice::Auto).tokenizer;
    assert_eq!(["<|end|>", "<|return|>", "<|call|>"].map(|text| tokenizer.is_eos_text(text)), [false, true, true]);
    let tokenizer = model(&MUSE, ToolChoice::Auto).tokenizer;
    assert_eq!(["<|eom|>", "<|eot|>"].map(|text| tokenizer.is_eos_text(text)), [false, true]);
}

#[test]
fn without_a_grammar_no_text_is_lost_and_no_header_leaks() {
    let model = MockModel::new(HARMONY.template, true);
    for (text, expected) in [
        ("No header.", Answer::of_text("No header.")),
        (" to be", Answer::of_text(" to be")),
        ("<|channel|>final Hi", Answer::of_text("final Hi")),
        ("<|channel|>final?<|message|>Hi<|end|>", Answer::of_text("Hi")),
        ("<|channel|>analysis<|message|>So.<|end|><|channel|>final<|message|>Hi", Answer::of("So.", "Hi", &[])),
        ("<|channel|>analysis to=python code<|message|>print(1)", Answer::of("print(1)", "", &[])),
    ] {
        assert_eq!(model.say(text), Some(expected));
    }
    let mut reader = model.reader().unwrap();
    model.push_bytes(&mut reader, "<|channel|>anal");
    assert_eq!(reader.cut(), []);
}

#[test]
fn tool_choice_decides_which_messages_may_come() {
    for (family, mut model) in models() {
        let Family { call, next, .. } = family;
        let thought = family.thought();
        let introduced = format!("{thought}{}{next}{call}", family.content("Looking."));
        for choice in [ToolChoice::Auto, ToolChoice::Required, ToolChoice::None] {
            model.tools = tools(choice.clone());
            let may_call = choice != ToolChoice::None;
            assert_eq!(model.say(call), weather("", "").filter(|_| may_call));
            assert_eq!(model.say(&format!("{thought}{call}")), weather("So <|.", "").filter(|_| may_call));
            assert_eq!(model.say(&introduced), weather("So <|.", "Looking.").filter(|_| choice == ToolChoice::Auto));
            assert_eq!(model.masks_allow(&call.replace('2', "20")), choice == ToolChoice::Auto);
            assert_eq!(model.masks_allow(&family.content("Hi")), choice != ToolChoice::Required);
            assert!(!model.masks_allow(&call.replacen("weather", "whether", 1)));
        }
    }
}

#[test]
fn harmony_has_several_headers_for_its_one_call() {
    let model = model(&HARMONY, ToolChoice::Auto);
    for header in [
        " to=functions.weather<|channel|>commentary json",
        " to=functions.weather<|channel|>commentary <|constrain|>json",
        "<|channel|>commentary to=functions.weather",
        "<|channel|>analysis to=functions.weather code",
    ] {
        assert_eq!(model.say(&format!("{header}<|message|>{ARGUMENTS}")), weather("", ""));
    }
    let Family { call, next, .. } = HARMONY;
    assert_eq!(model.say(&format!("<|channel|>commentary<|message|>Looking.{next}{call}")), weather("", "Looking."));
    assert_eq!(model.say(&format!("{call}{next}{call}")), None);
}

#[test]
fn muse_has_a_message_for_each_call() {
    let mut model = model(&MUSE, ToolChoice::Auto);
    let Family { call, next, .. } = MUSE;
    // This name starts as `self` does.
    model.tools.list[1].name = "search".into();
    let search = " to=search<|message|><atem:function_calls>\n<atem:invoke name=\"search\">\n</atem:invoke>\n\
                  </atem:function_calls>";
    let both = format!("{call}{next}{search}");
    assert_eq!(model.say(&both), Some(Answer::of_calls(&[("weather", ARGUMENTS), ("search", "{}")])));
    assert_eq!(model.say(&search.replacen("search", "weather", 1)), None);
    model.tools.single = true;
    assert_eq!(model.say(&both), None);
    model.tools.list.push(tool("user", None));
    assert_refused(model.reader(), "rename it");
}

#[test]
fn whatever_a_forced_model_picks_is_a_valid_call() {
    for family in [&HARMONY, &MUSE] {
        let mut model = model(family, ToolChoice::Required);
        assert_samples_valid_calls(family.next, &model);
        model.tools.list = most_tools();
        model.tools.single = true;
        assert_eq!(model.sample_answer(2).calls.len(), 1);
        model.tools.choice = ToolChoice::Auto;
        model.allowed(&mut model.reader().unwrap()).unwrap();
    }
}

#[test]
fn a_constraint_holds_for_the_content_alone() {
    for (family, mut model) in models() {
        let thought = family.thought();
        let text = r#"["<|end|><|eom|>"]"#;
        let content = family.content(text);
        let array = Constraint::Schema(json!({"type": "array"}));
        for (constraint, tools) in [
            (Constraint::Regex(r"\[.*\]".into()), Default::default()),
            (array.clone(), tools(ToolChoice::None)),
            (array, tools(ToolChoice::Auto)),
        ] {
            let may_call = tools.choice == ToolChoice::Auto && !tools.list.is_empty();
            model.constraint = Some(constraint);
            model.tools = tools;
            assert_eq!(model.say(&content), Some(Answer::of_text(text)));
            assert_eq!(model.say(&format!("{thought}{content}")), Some(Answer::of("So <|.", text, &[])));
            assert_eq!(model.say(family.call), weather("", "").filter(|_| may_call));
            for wrong in [text, &family.content("Hi"), family.reasoning_header, &thought] {
                assert!(!model.masks_allow(wrong), "{wrong}");
            }
        }
    }
}

#[test]
fn a_prefill_is_the_start_of_a_message_of_content() {
    for (family, mut model) in models() {
        model.prefill = Some("[1".into());
        let call = format!("{}{}", family.next, family.call);
        assert_eq!(model.say(" to=2]"), Some(Answer::of_text(" to=2]")));
        for choice in [ToolChoice::Auto, ToolChoice::Required] {
            model.tools = tools(choice);
            assert_eq!(model.say(&call), weather("", ""));
        }
        model.constraint = Some(Constraint::Schema(json!({"type": "array"})));
        for tools in [Default::default(), tools(ToolChoice::Auto)] {
            model.tools = tools;
            assert_eq!(model.say(", 2]"), Some(Answer::of_text(", 2]")));
            assert_eq!(model.say("[2]"), None);
        }
    }
}

#[test]
fn no_message_can_spell_a_header() {
    for family in [&HARMONY, &MUSE] {
        let model = model(family, ToolChoice::Auto);
        let control_ids = |text: &str| {
            let mut messages = history(json!({"city": text}), text);
            messages.extend(["assistant", "system", "user"].map(|role| json!({"role": role, "content": text})));
            model.control_ids(&messages)
        };
        assert_eq!(control_ids(&family.thought()), control_ids("Hi"));
    }
}

#[test]
fn an_effort_becomes_the_nearest_that_the_family_knows() {
    for (family, highest) in [(&HARMONY, "(high)"), (&MUSE, "(xhigh)")] {
        let model = MockModel::new(family.template, true);
        let prompt = |name: &str, value: Value| {
            let options =
                RenderOptions { variables: [(name.into(), value)].into_iter().collect(), ..Default::default() };
            model.template.converse(&model.tokenizer, &[user("Hi")], &model.tools, &options).unwrap().0.text
        };
        for (asked, given) in [("medium", "(medium)"), ("none", "(low)"), ("max", highest), ("unheard of", "()")] {
            assert!(prompt("reasoning_effort", asked.into()).starts_with(given), "{asked}");
        }
        assert!(prompt("enable_thinking", false.into()).starts_with("(low)"));
    }
}

#[test]
fn a_template_that_has_channels_but_no_calls_refuses_tools() {
    let mut model = MockModel::new(&HARMONY.template.replace("if m.tool_calls", "if false"), true);
    assert_eq!(model.say(&HARMONY.content("Hi")), Some(Answer::of_text("Hi")));
    model.tools = tools(ToolChoice::Auto);
    assert_refused(model.reader(), "leave the tools out");
}
