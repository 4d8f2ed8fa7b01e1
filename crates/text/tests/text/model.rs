//! A mock model for each tool-call syntax: a small chat template of our own, and a decoder that obeys the token masks.

use std::sync::Arc;

use fastrand::Rng;
use lowbeam_format::TextAssets;
use lowbeam_text::*;
use serde_json::{Value, json};

use crate::{assets, case, user};

/// A ChatML template, in which `CALLS` stands for the part that renders a message's tool calls.
const TURNS: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}CALLS<|im_end|>\n{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";
const HERMES_CALL: &str = r#"<tool_call>{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}</tool_call>"#;
const XML_CALL: &str = "<tool_call>\n<function={{ f.name }}>\n\
    {% for k, v in f.arguments | items %}<parameter={{ k }}>\n\
    {{ v | tojson if v is iterable and v is not string else v }}\n</parameter>\n{% endfor %}\
    </function>\n</tool_call>";
const LLAMA_CALL: &str = r#"<|end_header_id|>{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}"#;
const LIST_CALL: &str = r#"{% if c.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}
[TOOL_CALLS][{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}, "id": "{{ c.id }}"}]"#;
const ARGS_CALL: &str = "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}";
const GEMMA_CALL: &str = r#"{% macro literal(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping -%}
{{ '{' }}{% for k, x in v | items %}{{ k }}:{{ literal(x) }}{{ '' if loop.last else ',' }}{% endfor %}{{ '}' }}
{%- elif v is sequence %}[{% for x in v %}{{ literal(x) }}{{ '' if loop.last else ',' }}{% endfor %}]
{%- else %}{{ v }}{% endif %}{% endmacro %}<|tool_call>call:{{ f.name }}{{ literal(f.arguments) }}<tool_call|>"#;
const GLM_CALL: &str = "<tool_call>{{ f.name }}{% for k, v in f.arguments | items %}<arg_key>{{ k }}</arg_key>\
    <arg_value>{{ v if v is string else v | tojson }}</arg_value>{% endfor %}</tool_call>";
const MINIMAX_CALL: &str = "<minimax:tool_call>\n<invoke name=\"{{ f.name }}\">\n{% for k, v in f.arguments | items %}\
    <parameter name=\"{{ k }}\">{{ v if v is string else v | tojson }}</parameter>\n{% endfor %}\
    </invoke>\n</minimax:tool_call>";
const PYTHONIC_CALL: &str = "<|tool_call_start|>[{{ f.name }}({% for k, v in f.arguments | items %}\
    {{ k }}={{ ([v] | string)[1:-1] }}{{ '' if loop.last else ', ' }}{% endfor %})]<|tool_call_end|>";
const DEEPSEEK_CALL: &str = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}\n\
    ```json\n{{ f.arguments | tojson }}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>";
/// As in the real templates, `+` fails unless the arguments are a string.
const DEEPSEEK_3_1_CALL: &str = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{{ f.name + '<｜tool▁sep｜>' + f.arguments }}\
    <｜tool▁call▁end｜><｜tool▁calls▁end｜>";
const NEMOTRON_CALL: &str =
    r#"<TOOLCALL>[{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}]</TOOLCALL>"#;
/// The markers of every family, with spaces between them.
const MARKERS: &str = "<think> </think> <tool_call> </tool_call> <|python_tag|> [TOOL_CALLS] [CALL_ID] [ARGS] \
    <|channel> <channel|> <|tool_call> <tool_call|> <|\"|> <|tool_response> <arg_key> </arg_key> <arg_value> \
    </arg_value> <minimax:tool_call> </minimax:tool_call> <|tool_call_start|> <|tool_call_end|> <｜tool▁calls▁begin｜> \
    <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜> <|tool_call|> <|/tool_call|> <|start|> \
    <|channel|> <|constrain|> <|message|> <|end|> <|return|> <|call|> <|eom|> <|eot|>";
/// These tokens reach over the ends of markers and calls.
const STRADDLING: [&str; 10] =
    [">\n", ">\n\n", ">The", ">{\"", "}}", "\"}}\n</", "\n</parameter>\n<", "]{", ":{", " <"];
/// These tokens end a string, which a random answer would not do by spelling its marker out.
const STRING_ENDS: [&str; 8] =
    [".<|\"|>", ".</arg_value>", ".</parameter>", ".</atem:parameter>", "\")", "\",", "')", "',"];
/// A random answer takes these tokens, and those that end a string, more often than others.
const CLOSERS: [&str; 12] = [
    "\"",
    "}",
    "]",
    ")",
    ",",
    "\n</parameter>\n<",
    "</think>",
    "<tool_call>",
    "[TOOL_CALLS]",
    "</s>",
    "<|end|>",
    "<|eom|>",
];

/// The syntaxes whose calls stand in the content. The template of `plain` knows no tools, so it gets the fallback syntax.
pub const FAMILIES: [&str; 13] = [
    "hermes",
    "xml",
    "llama",
    "list",
    "args",
    "plain",
    "gemma",
    "glm",
    "minimax",
    "pythonic",
    "deepseek",
    "deepseek3.1",
    "nemotron",
];

pub fn template(family: &str) -> String {
    let call = match family {
        "hermes" => HERMES_CALL,
        "xml" => XML_CALL,
        "llama" => LLAMA_CALL,
        "list" => LIST_CALL,
        "args" => ARGS_CALL,
        "gemma" => GEMMA_CALL,
        "glm" => GLM_CALL,
        "minimax" => MINIMAX_CALL,
        "pythonic" => PYTHONIC_CALL,
        "deepseek" => DEEPSEEK_CALL,
        "deepseek3.1" => DEEPSEEK_3_1_CALL,
        "nemotron" => NEMOTRON_CALL,
        _ => return TURNS.replace("CALLS", ""),
    };
    let calls = format!("{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}{{% endfor %}}");
    format!("{{% if tools %}}Tools: {{{{ tools | tojson }}}}{{% endif %}}{}", TURNS.replace("CALLS", &calls))
}

/// A whole answer, joined from the pieces that a `Reader` streams.
#[derive(Debug, Default, PartialEq)]
pub struct Answer {
    pub reasoning: String,
    pub text: String,
    /// Each call is a name and its arguments as JSON.
    pub calls: Vec<(String, String)>,
}

impl Answer {
    pub fn of(reasoning: &str, text: &str, calls: &[(&str, &str)]) -> Self {
        let calls = calls.iter().map(|&(name, arguments)| (name.into(), arguments.into())).collect();
        Self { reasoning: reasoning.into(), text: text.into(), calls }
    }

    pub fn of_text(text: &str) -> Self {
        Self::of("", text, &[])
    }

    pub fn of_calls(calls: &[(&str, &str)]) -> Self {
        Self::of("", "", calls)
    }

    pub fn add(&mut self, pieces: Vec<Piece>) {
        let append = |field: &mut String, delta: String| {
            assert!(!delta.is_empty());
            field.push_str(&delta);
        };
        for piece in pieces {
            match piece {
                Piece::Reasoning(delta) => append(&mut self.reasoning, delta),
                Piece::Text(delta) => append(&mut self.text, delta),
                Piece::Call(name) => self.calls.push((name, String::new())),
                Piece::Arguments(delta) => {
                    let (_, arguments) = self.calls.last_mut().unwrap();
                    append(arguments, delta);
                }
            }
        }
    }
}

pub struct MockModel {
    pub tokenizer: Arc<Tokenizer>,
    pub template: ChatTemplate,
    pub tools: Tools,
    pub constraint: Option<Constraint>,
    pub stops: Vec<String>,
    /// The start of the answer, which the prompt already holds.
    pub prefill: Option<String>,
    /// The bytes of each token, by id.
    token_bytes: Vec<Vec<u8>>,
    eos: u32,
}

impl MockModel {
    /// With `control_tokens` the markers are control tokens, and otherwise they have no tokens of their own.
    pub fn new(template: &str, control_tokens: bool) -> Self {
        let mut case = case("qwen2");
        let added_tokens = case["file"]["added_tokens"].as_array_mut().unwrap();
        added_tokens.retain(|token| token["special"] == true);
        let mut add_tokens = |texts: &[&str], special: bool| {
            for text in texts {
                let id = added_tokens.last().unwrap()["id"].as_u64().unwrap() + 1;
                added_tokens.push(json!({"id": id, "content": text, "special": special}));
            }
        };
        if control_tokens {
            add_tokens(&Vec::from_iter(MARKERS.split(' ')), true);
        }
        add_tokens(&STRADDLING, false);
        add_tokens(&STRING_ENDS, false);

        let assets = TextAssets { chat_template: Some(template.into()), ..assets(&case) };
        let mut tokenizer = Tokenizer::new(&assets).unwrap();
        let template = ChatTemplate::new(&assets, &mut tokenizer).unwrap().unwrap();
        let vocab_size = tokenizer.vocab_size() as u32;
        Self {
            template,
            token_bytes: (0..vocab_size).map(|id| tokenizer.bytes(id)).collect(),
            eos: (0..vocab_size).find(|&id| tokenizer.is_eos(id)).unwrap(),
            tokenizer: Arc::new(tokenizer),
            tools: Tools::default(),
            constraint: None,
            stops: Vec::new(),
            prefill: None,
        }
    }

    /// Returns a model with no tools whose answer must fit `constraint`.
    pub fn constrained(constraint: Constraint) -> Self {
        Self { constraint: Some(constraint), ..Self::new(&template("plain"), true) }
    }

    pub fn prompt(&self, messages: &[Value]) -> Result<Prompt> {
        let (prompt, _) = self.converse(messages)?;
        Ok(prompt)
    }

    fn converse(&self, messages: &[Value]) -> Result<(Prompt, Form)> {
        let options = RenderOptions {
            add_generation_prompt: true,
            continue_final_message: self.prefill.is_some(),
            ..RenderOptions::default()
        };
        self.template.converse(&self.tokenizer, messages, &self.tools, &options)
    }

    /// Starts an answer to a greeting, under the present tools, constraint and stop strings.
    pub fn reader(&self) -> Result<Reader> {
        let mut messages = vec![user("Hi")];
        messages.extend(self.prefill.as_ref().map(|text| json!({"role": "assistant", "content": text})));
        let (prompt, form) = self.converse(&messages)?;
        Reader::new(self.tokenizer.clone(), &prompt.ids, &self.stops, form, self.constraint.as_ref())
    }

    /// Returns the ids that the mask allows next. As in many models, there are more logits than tokens.
    pub fn allowed(&self, reader: &mut Reader) -> Result<Vec<u32>> {
        let mut logits = vec![0.0; self.token_bytes.len() + 70];
        reader.mask(&mut logits)?;
        Ok((0..).zip(logits).filter(|&(_, logit)| logit == 0.0).map(|(id, _)| id).collect())
    }

    /// Returns the ids of the control tokens in the prompt for `messages`.
    pub fn control_ids(&self, messages: &[Value]) -> Vec<u32> {
        self.prompt(messages).unwrap().ids.into_iter().filter(|&id| self.tokenizer.is_control(id)).collect()
    }

    pub fn token_of(&self, byte: u8) -> u32 {
        self.token_bytes.iter().position(|bytes| *bytes == [byte]).unwrap() as u32
    }

    /// Pushes `text` as one token a byte, each of which the reader must accept.
    #[track_caller]
    pub fn push_bytes(&self, reader: &mut Reader, text: &str) {
        for byte in text.bytes() {
            reader.push(self.token_of(byte)).unwrap();
        }
    }

    /// Returns whether the grammar alone allows `text` as the whole answer.
    pub fn masks_allow(&self, text: &str) -> bool {
        let mut reader = self.reader().unwrap();
        text.bytes().all(|byte| reader.push(self.token_of(byte)).is_ok()) && self.may_end(&mut reader)
    }

    /// Like [`masks_allow`](Self::masks_allow), with a `reader` that many texts share.
    pub fn grammar_allows(&self, reader: &Reader, text: &str) -> bool {
        reader.may_end_with(text.bytes().map(|byte| self.token_of(byte)))
    }

    pub fn may_end(&self, reader: &mut Reader) -> bool {
        self.allowed(reader).unwrap().contains(&self.eos)
    }

    /// Generates `text` and ends the answer, in two tokenizations, which must give the same result. Returns
    /// `None` if the masks or the validator forbid the text.
    #[track_caller]
    pub fn say(&self, text: &str) -> Option<Answer> {
        let answer = self.say_tokenized(text, 0);
        // Each tokenization compiles the grammar anew, so there is one random one, and its seed varies with the text.
        let seed = 1 + text.bytes().map(u64::from).sum::<u64>();
        assert_eq!(self.say_tokenized(text, seed), answer, "{text:?}, tokenization {seed}");
        answer
    }

    /// Seed 0 always takes the longest allowed token that continues the text, and other seeds take a random one.
    fn say_tokenized(&self, text: &str, seed: u64) -> Option<Answer> {
        let bytes_of = |id: u32| self.token_bytes.get(id as usize).map_or(&[][..], Vec::as_slice);
        let mut reader = self.reader().unwrap();
        let mut answer = Answer::default();
        let mut random = Rng::with_seed(seed);
        let mut rest = text.as_bytes();
        while !rest.is_empty() && !reader.stopped() && !reader.is_over() {
            let mut candidates = self.allowed(&mut reader).unwrap();
            candidates.retain(|&id| !bytes_of(id).is_empty() && rest.starts_with(bytes_of(id)));
            let id = match seed {
                0 => candidates.into_iter().max_by_key(|&id| bytes_of(id).len())?,
                _ => random.choice(candidates)?,
            };
            rest = &rest[bytes_of(id).len()..];
            answer.add(reader.push(id).ok()?);
        }
        if reader.stopped() {
            answer.add(reader.cut());
        } else if reader.is_over() || self.may_end(&mut reader) {
            answer.add(reader.end().ok()?);
        } else {
            return None;
        }
        Some(answer)
    }

    /// Returns the arguments of each call that is parsed from `text`.
    #[track_caller]
    pub fn arguments(&self, text: &str) -> Vec<Value> {
        let answer = self.say(text).unwrap_or_else(|| panic!("{text:?} is not allowed"));
        answer.calls.iter().map(|(_, arguments)| serde_json::from_str(arguments).unwrap()).collect()
    }

    /// Samples random allowed tokens until the answer ends.
    pub fn sample_answer(&self, seed: u64) -> Answer {
        let mut reader = self.reader().unwrap();
        let mut answer = Answer::default();
        let mut random = Rng::with_seed(seed);
        for length in 0..5000 {
            let allowed = self.allowed(&mut reader).unwrap();
            let id = self.sample_token(&mut random, &allowed, length);
            if self.tokenizer.is_eos(id) {
                answer.add(reader.end().unwrap_or_else(|error| panic!("{error}: {answer:?}")));
                return answer;
            }
            let token = String::from_utf8_lossy(&self.token_bytes[id as usize]);
            answer.add(reader.push(id).unwrap_or_else(|error| panic!("{error}: {token:?} after {answer:?}")));
        }
        panic!("no end after {answer:?}");
    }

    /// Samples the token that follows `length` others, with a bias towards those that close something.
    fn sample_token(&self, random: &mut Rng, allowed: &[u32], length: usize) -> u32 {
        let closes = |id: u32| {
            CLOSERS.iter().chain(&STRING_ENDS).any(|closer| closer.as_bytes() == self.token_bytes[id as usize])
        };
        let favoured: Vec<u32> = allowed.iter().copied().filter(|&id| closes(id) && random.u8(..4) == 0).collect();

        // Nested values multiply faster than chance closes them, so a long answer closes brackets half of the time, and
        // ends as soon as it may.
        if length > 500 && allowed.contains(&self.eos) {
            return self.eos;
        }
        let brackets = [self.token_of(b'}'), self.token_of(b']')];
        if let Some(bracket) = brackets.into_iter().find(|id| allowed.contains(id))
            && length > 500
            && random.bool()
        {
            return bracket;
        }
        random.choice(favoured).unwrap_or_else(|| *random.choice(allowed).unwrap())
    }
}

pub fn tool(name: &str, parameters: Option<Value>) -> Tool {
    Tool { name: name.into(), description: Some("Does it.".into()), parameters, strict: false }
}

/// Returns two tools: `weather` has parameters of several kinds, and `now` has none.
pub fn tools(choice: ToolChoice) -> Tools {
    let parameters = json!({
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "Where."},
            "days": {"type": "integer", "minimum": 1, "maximum": 9},
            "unit": {"$ref": "#/$defs/unit"},
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "code": {"type": "string", "pattern": "^[a-c]{2}$"},
            "also": {"type": "array", "items": {"$ref": "#/$defs/unit"}, "maxItems": 2},
            "fast": {"type": "boolean"},
        },
        "required": ["city", "days"],
        "$defs": {"unit": {"enum": ["C", "1"]}},
    });
    Tools { list: vec![tool("weather", Some(parameters)), tool("now", None)], choice, single: false }
}

/// Asserts that whatever a model picks, which must call one of the usual [`tools`], is a valid call.
#[track_caller]
pub fn assert_samples_valid_calls(family: &str, model: &MockModel) {
    for seed in 0..12 {
        let answer = model.sample_answer(seed);
        assert!(answer.text.is_empty() && !answer.calls.is_empty(), "{family}: {answer:?}");
        for (name, text) in &answer.calls {
            let arguments: Value = serde_json::from_str(text).unwrap_or_else(|_| panic!("{family}: {text}"));
            let is_valid = match name.as_str() {
                "weather" => fits_weather(&arguments),
                "now" => arguments == json!({}),
                _ => false,
            };
            assert!(is_valid, "{family}: {name} {text}");
        }
    }
}

/// Returns whether `arguments` fit the schema of `weather`, without the help of the crate's own validator.
fn fits_weather(arguments: &Value) -> bool {
    let is_unit = |value: &Value| value == "C" || value == "1";
    let is_code = |code: &str| code.len() == 2 && code.chars().all(|letter| "abc".contains(letter));
    let fits = |key: &str, value: &Value| match key {
        "city" => value.is_string(),
        "days" => (1..=9).any(|days| value.as_f64() == Some(days.into())),
        "unit" => is_unit(value),
        "note" => value.is_string() || value.is_null(),
        "code" => value.as_str().is_some_and(is_code),
        "also" => value.as_array().is_some_and(|units| units.len() <= 2 && units.iter().all(is_unit)),
        "fast" => value.is_boolean(),
        _ => false,
    };
    let has_required = ["city", "days"].iter().all(|key| arguments.get(key).is_some());
    has_required && arguments.as_object().unwrap().iter().all(|(key, value)| fits(key, value))
}

/// Returns the most tools that a request may have, each with a schema of its own.
pub fn most_tools() -> Vec<Tool> {
    let parameters = |n| json!({"properties": {format!("p{n}"): {"type": "integer", "minimum": 0, "maximum": n}}});
    (0..512).map(|n| tool(&format!("tool_{n}"), Some(parameters(n)))).collect()
}

/// Returns an earlier call of `weather`.
pub fn weather_call(id: &str, arguments: Value) -> Value {
    json!({"id": id, "type": "function", "function": {"name": "weather", "arguments": arguments}})
}

/// Returns three messages: a question, a call of `weather` with `arguments`, and its `result`.
pub fn history(arguments: Value, result: &str) -> Vec<Value> {
    let answer = json!({"role": "assistant", "content": null, "tool_calls": [weather_call("call_1", arguments)]});
    vec![user("Hot?"), answer, json!({"role": "tool", "tool_call_id": "call_1", "content": result})]
}
