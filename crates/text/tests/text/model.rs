//! A stand-in for a model of each family: a small template of our own, and a writer that obeys the masks.

use std::sync::Arc;

use lowbeam_format::TextAssets;
use lowbeam_text::*;
use serde_json::{Value, json};

use crate::{assets, case, user};

const TURNS: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}CALLS<|im_end|>\n{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";
const HERMES_CALL: &str = r#"<tool_call>{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}</tool_call>"#;
const XML_CALL: &str = "<tool_call>\n<function={{ f.name }}>\n\
    {% for k, v in f.arguments | items %}<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>";
const LLAMA_CALL: &str = r#"<|end_header_id|>{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}"#;
const LIST_CALL: &str = r#"{% if c.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}
[TOOL_CALLS][{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}, "id": "{{ c.id }}"}]"#;
const ARGS_CALL: &str = "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}";
const MARKERS: [&str; 8] =
    ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"];
/// Tokens that reach over the ends of markers and calls.
const STRADDLING: [&str; 10] =
    [">\n", ">\n\n", ">The", ">{\"", "}}", "\"}}\n</", "\n</parameter>\n<", "]{", ":{", " <"];

pub const FAMILIES: [&str; 6] = ["hermes", "xml", "llama", "list", "args", "plain"];

pub fn template(family: &str) -> String {
    let call = match family {
        "hermes" => HERMES_CALL,
        "xml" => XML_CALL,
        "llama" => LLAMA_CALL,
        "list" => LIST_CALL,
        "args" => ARGS_CALL,
        _ => return TURNS.replace("CALLS", ""),
    };
    let calls = format!("{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}{{% endfor %}}");
    format!("{{% if tools %}}Tools: {{{{ tools | tojson }}}}{{% endif %}}{}", TURNS.replace("CALLS", &calls))
}

#[derive(Debug, Default, PartialEq)]
pub struct Answer {
    pub reasoning: String,
    pub text: String,
    pub calls: Vec<(String, String)>,
}

impl Answer {
    pub fn of(reasoning: &str, text: &str, calls: &[(&str, &str)]) -> Self {
        let calls = calls.iter().map(|&(name, arguments)| (name.into(), arguments.into())).collect();
        Self { reasoning: reasoning.into(), text: text.into(), calls }
    }

    pub fn add(&mut self, pieces: Vec<Piece>) {
        for piece in pieces {
            let (whole, more) = match piece {
                Piece::Reasoning(more) => (&mut self.reasoning, more),
                Piece::Text(more) => (&mut self.text, more),
                Piece::Arguments(more) => (&mut self.calls.last_mut().unwrap().1, more),
                Piece::Call(name) => {
                    self.calls.push((name, String::new()));
                    continue;
                }
            };
            assert!(!more.is_empty());
            whole.push_str(&more);
        }
    }
}

pub struct Model {
    pub tokenizer: Arc<Tokenizer>,
    pub template: ChatTemplate,
    pub tools: Tools,
    pub constraint: Option<Constraint>,
    pub stops: Vec<String>,
    words: Vec<Vec<u8>>,
    eos: u32,
}

impl Model {
    /// With `controls` the markers are control tokens, and otherwise they have no tokens of their own.
    pub fn new(template: &str, controls: bool) -> Self {
        let mut case = case("qwen2");
        let added = case["file"]["added_tokens"].as_array_mut().unwrap();
        added.retain(|token| token["special"] == true);
        let markers = MARKERS.iter().filter(|_| controls).map(|text| (text, true));
        for (text, special) in markers.chain(STRADDLING.iter().map(|text| (text, false))) {
            added.push(
                json!({"id": added.last().unwrap()["id"].as_u64().unwrap() + 1, "content": text, "special": special}),
            );
        }
        let assets = TextAssets { chat_template: Some(template.into()), ..assets(&case) };
        let mut tokenizer = Tokenizer::new(&assets).unwrap();
        let template = ChatTemplate::new(&assets, &mut tokenizer).unwrap().unwrap();
        let tokenizer = Arc::new(tokenizer);
        let ids = 0..tokenizer.vocab_size() as u32;
        Self {
            template,
            words: ids.clone().map(|id| tokenizer.bytes(id)).collect(),
            eos: ids.into_iter().find(|&id| tokenizer.is_eos(id)).unwrap(),
            tokenizer,
            tools: Tools::default(),
            constraint: None,
            stops: Vec::new(),
        }
    }

    pub fn prompt(&self, messages: &[Value]) -> Result<(Prompt, Form)> {
        let options = RenderOptions { add_generation_prompt: true, ..RenderOptions::default() };
        self.template.converse(&self.tokenizer, messages, &self.tools, &options)
    }

    pub fn reader(&self) -> Result<Reader> {
        let (prompt, form) = self.prompt(&[user("Hi")])?;
        Reader::new(self.tokenizer.clone(), &prompt.ids, &self.stops, form, self.constraint.as_ref())
    }

    /// The row is wider than the vocabulary, as many models' is.
    pub fn allowed(&self, reader: &mut Reader) -> Result<Vec<u32>> {
        let mut logits = vec![0.0; self.words.len() + 70];
        reader.mask(&mut logits)?;
        Ok((0..).zip(logits).filter(|&(_, logit)| logit == 0.0).map(|(id, _)| id).collect())
    }

    pub fn token_of(&self, byte: u8) -> u32 {
        self.words.iter().position(|word| *word == [byte]).unwrap() as u32
    }

    /// Whether the grammar alone allows `text` as the whole answer.
    pub fn masks_allow(&self, text: &str) -> bool {
        let mut reader = self.reader().unwrap();
        text.bytes().all(|byte| reader.push(self.token_of(byte)).is_ok()) && self.may_end(&mut reader)
    }

    pub fn may_end(&self, reader: &mut Reader) -> bool {
        self.allowed(reader).unwrap().contains(&self.eos)
    }

    /// Writes `text` and ends, cut into tokens in several ways, which must all agree. `None` if the masks or the
    /// validator forbid it.
    #[track_caller]
    pub fn say(&self, text: &str) -> Option<Answer> {
        let first = self.say_cut(text, 0);
        (1..4).for_each(|seed| assert_eq!(self.say_cut(text, seed), first, "{text:?}, cut {seed}"));
        first
    }

    fn say_cut(&self, text: &str, seed: u64) -> Option<Answer> {
        let (mut reader, mut answer) = (self.reader().unwrap(), Answer::default());
        let (mut rest, mut random) = (text.as_bytes(), fastrand::Rng::with_seed(seed));
        while !rest.is_empty() && !reader.stopped() && !reader.is_over() {
            let word = |id: &u32| self.words.get(*id as usize).map_or(&[][..], Vec::as_slice);
            let mut fitting = self.allowed(&mut reader).unwrap();
            fitting.retain(|id| !word(id).is_empty() && rest.starts_with(word(id)));
            let id =
                if seed == 0 { fitting.into_iter().max_by_key(|id| word(id).len()) } else { random.choice(fitting) }?;
            rest = &rest[word(&id).len()..];
            answer.add(reader.push(id).ok()?);
        }
        if reader.stopped() {
            answer.add(reader.cut());
        } else {
            (reader.is_over() || self.may_end(&mut reader)).then_some(())?;
            answer.add(reader.end().ok()?);
        }
        Some(answer)
    }

    /// Picks any allowed tokens, with a liking for those that close something, until the answer ends.
    pub fn babble(&self, seed: u64) -> Answer {
        let (mut reader, mut answer, mut random) =
            (self.reader().unwrap(), Answer::default(), fastrand::Rng::with_seed(seed));
        let closers = ["\"", "}", "]", ",", "\n</parameter>\n<", "</think>", "<tool_call>", "[TOOL_CALLS]", "</s>"];
        for length in 0..5000 {
            let allowed = self.allowed(&mut reader).unwrap();
            let closes = |id: &&u32| closers.iter().any(|closer| closer.as_bytes() == self.words[**id as usize]);
            let liked: Vec<&u32> = allowed.iter().filter(closes).filter(|_| random.u8(..4) == 0).collect();
            // Nested values multiply faster than chance closes them.
            let bracket = [b'}', b']'].map(|byte| self.token_of(byte)).into_iter().find(|id| allowed.contains(id));
            let bracket = bracket.filter(|_| length > 500 && random.bool());
            let id = *bracket.as_ref().or_else(|| random.choice(liked)).or_else(|| random.choice(&allowed)).unwrap();
            if self.tokenizer.is_eos(id) {
                answer.add(reader.end().unwrap_or_else(|error| panic!("{error}: {answer:?}")));
                return answer;
            }
            let word = String::from_utf8_lossy(&self.words[id as usize]);
            answer.add(reader.push(id).unwrap_or_else(|error| panic!("{error}: {word:?} after {answer:?}")));
        }
        panic!("no end after {answer:?}");
    }
}

pub fn tool(name: &str, parameters: Option<Value>) -> Tool {
    Tool { name: name.into(), description: Some("Does it.".into()), parameters, strict: false }
}

/// `weather` has parameters of several kinds, and `now` has none.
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
