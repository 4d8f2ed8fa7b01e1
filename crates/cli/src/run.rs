use crate::{
    Usage, chat,
    input::{Pipe, read_file},
    load::{self, set},
    output::{murmur, print, tell},
};
use anyhow::{Context, Result, ensure};
use lowbeam::{Chat, Constraint, Finish, GenerateOptions, Generation, Message, Model, Part};
use std::{
    io::{self, IsTerminal},
    path::PathBuf,
    time::Instant,
};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    #[arg(help = load::MODEL_HELP)]
    model: PathBuf,
    /// What to ask. Piped input goes before it
    prompt: Option<String>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,
    /// Instructions that go before the conversation
    #[arg(long, value_name = "TEXT", conflicts_with = "raw", allow_hyphen_values = true)]
    system: Option<String>,
    /// Wait for standard input, however long it takes to start
    #[arg(long)]
    stdin: bool,
    /// Report tokens and speeds after each answer
    #[arg(long)]
    stats: bool,
    #[command(flatten)]
    form: Form,
    #[command(flatten)]
    sampling: Sampling,
    #[command(flatten)]
    load: load::Options,
}

#[derive(clap::Args)]
#[group(multiple = false)]
struct Form {
    /// Hold the answer to the JSON schema in this file
    #[arg(long, value_name = "FILE")]
    json_schema: Option<PathBuf>,
    /// Hold the answer to a regular expression
    #[arg(long, value_name = "PATTERN", allow_hyphen_values = true)]
    regex: Option<String>,
    /// Hold the answer to the Lark grammar in this file
    #[arg(long, value_name = "FILE")]
    grammar: Option<PathBuf>,
}

impl Form {
    fn constraint(&self) -> Result<Option<Constraint>> {
        Ok(if let Some(path) = &self.json_schema {
            let schema = serde_json::from_str(&read_file(path)?);
            Some(Constraint::json_schema(schema.with_context(|| format!("{} is not JSON", path.display()))?))
        } else if let Some(path) = &self.grammar {
            Some(Constraint::grammar(&read_file(path)?))
        } else {
            self.regex.as_deref().map(Constraint::regex)
        })
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling (the model's own settings are the defaults)")]
struct Sampling {
    /// The most tokens in an answer [default: until the context is full]
    #[arg(short = 'n', long, value_name = "TOKENS")]
    max_tokens: Option<usize>,
    /// 0 always takes the likeliest token
    #[arg(long, value_name = "T")]
    temperature: Option<f32>,
    /// Keep the K likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Keep the likeliest tokens up to a total probability of P; 1 keeps all
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Drop tokens less than P times as likely as the likeliest
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Scale down the logits of tokens in the prompt or the answer; 1 is none
    #[arg(long, value_name = "X")]
    repetition_penalty: Option<f32>,
    /// Subtract this from the logits of tokens already in the answer
    #[arg(long, value_name = "X")]
    presence_penalty: Option<f32>,
    /// Subtract this for each time that a token is in the answer
    #[arg(long, value_name = "X")]
    frequency_penalty: Option<f32>,
    /// Make sampling repeatable
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// End the answer before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
}

impl Sampling {
    fn options(self) -> GenerateOptions {
        let options = self.stop.into_iter().fold(GenerateOptions::new(), GenerateOptions::stop);
        let options = set(options, self.max_tokens, GenerateOptions::max_tokens);
        let options = set(options, self.temperature, GenerateOptions::temperature);
        let options = set(options, self.top_k, GenerateOptions::top_k);
        let options = set(options, self.top_p, GenerateOptions::top_p);
        let options = set(options, self.min_p, GenerateOptions::min_p);
        let options = set(options, self.repetition_penalty, GenerateOptions::repetition_penalty);
        let options = set(options, self.presence_penalty, GenerateOptions::presence_penalty);
        let options = set(options, self.frequency_penalty, GenerateOptions::frequency_penalty);
        set(options, self.seed, GenerateOptions::seed)
    }
}

pub fn main(args: Args) -> Result<()> {
    let options = set(args.sampling.options(), args.form.constraint()?, GenerateOptions::constraint);
    options.check()?;
    let pipe = (args.stdin || !io::stdin().is_terminal()).then(Pipe::open);
    let mut model = args.load.load(&args.model)?;
    model.terse = !args.stats;
    let mut session = Session::new(model.clone(), args.raw, args.system.as_deref(), args.stats)?;
    let piped = match pipe {
        None if args.prompt.is_none() => return chat::main(session, &options),
        None => None,
        Some(pipe) if args.prompt.is_some() && !args.stdin && pipe.is_idle() => {
            tell("note: standard input is open but silent, so it is left out; --stdin waits for it");
            None
        }
        Some(pipe) => Some(pipe.text()?).filter(|text| !text.is_empty()),
    };
    let parts: Vec<String> = piped.into_iter().chain(args.prompt).collect();
    ensure!(!parts.is_empty(), Usage("there is no prompt: give one, pipe one in, or chat on a terminal"));
    session.answer(&parts.join("\n\n"), &options)
}

/// A model and the way that it is asked.
pub struct Session {
    model: Model,
    /// `None` continues each prompt raw.
    chat: Option<Chat>,
    system_messages: usize,
    stats: bool,
}

impl Session {
    fn new(model: Model, raw: bool, system: Option<&str>, stats: bool) -> Result<Self> {
        let templated = model.tokenizer()?.has_chat_template();
        ensure!(templated || system.is_none(), "the model has no chat template for --system; put it in the prompt");
        if !templated && !raw {
            tell("note: the model has no chat template, so it continues the prompt as raw text");
        }
        let mut chat = (templated && !raw).then(|| model.chat()).transpose()?;
        if let (Some(chat), Some(system)) = (&mut chat, system) {
            chat.push(Message::system(system));
        }
        Ok(Self { model, chat, system_messages: system.is_some().into(), stats })
    }

    /// Starts the conversation afresh.
    pub fn clear(&mut self) {
        self.chat.iter_mut().for_each(|chat| chat.truncate(self.system_messages));
    }

    /// Streams the answer, and says why if it was cut.
    pub fn answer(&mut self, prompt: &str, options: &GenerateOptions) -> Result<()> {
        let start = Instant::now();
        let mut answer = match &mut self.chat {
            Some(chat) => chat.send(prompt, options)?,
            None => self.model.complete(prompt, options)?,
        };
        // When the first text came, and the tokens that it took.
        let mut first = None;
        let mut is_reasoning = false;
        loop {
            let part = answer.next_part();
            if is_reasoning && !matches!(part, Some(Ok(Part::Token(_) | Part::Reasoning(_)))) {
                murmur("\n\n");
                is_reasoning = false;
            }
            match part {
                None => break,
                Some(Ok(Part::Text(text))) => print(&text)?,
                Some(Ok(Part::Reasoning(text))) => {
                    murmur(&text);
                    is_reasoning = true;
                }
                Some(Ok(_)) => continue,
                Some(Err(error)) => {
                    print(if first.is_some() { "\n" } else { "" })?;
                    return Err(error.into());
                }
            }
            first.get_or_insert((Instant::now(), answer.tokens().len()));
        }
        print("\n")?;
        match answer.finish() {
            Some(Finish::MaxTokens) => tell(format!("note: the answer was cut by -n {}", answer.tokens().len())),
            Some(Finish::ContextFull) => {
                tell(format!("note: the answer was cut: the context of {} tokens is full", self.model.context()));
            }
            Some(Finish::Cancelled) => tell("note: the answer was stopped"),
            _ => {}
        }
        if self.stats {
            tell(stats(&answer, start, first));
        }
        Ok(())
    }
}

fn stats(answer: &Generation, start: Instant, first: Option<(Instant, usize)>) -> String {
    let (prompt, cached, tokens) = (answer.prompt_tokens(), answer.cached_tokens(), answer.tokens().len());
    let mut line = format!("prompt: {prompt} tokens, {cached} cached; answer: {tokens} tokens");
    if let Some((time, early)) = first {
        line += &format!(", the first after {:.2} s", (time - start).as_secs_f64());
        if tokens > early {
            line += &format!(", then {:.1} a second", (tokens - early) as f64 / time.elapsed().as_secs_f64());
        }
    }
    line
}
