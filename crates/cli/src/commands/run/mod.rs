use crate::{
    Usage, batch, chat,
    input::{Pipe, is_same_file, read_batch},
    load,
    output::{murmur, print, tell},
    resume::Resumed,
    sampling::{Form, Sampling},
};
use anyhow::{Context, Result, ensure};
use lowbeam::{Chat, Finish, GenerateOptions, Generation, Message, Model, Part};
use lowbeam_server::{Batch, Defaults};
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
    /// Read standard input even from a terminal
    #[arg(long)]
    stdin: bool,
    /// Report tokens and speeds after each answer
    #[arg(long)]
    stats: bool,
    /// Answer the JSON requests in this file, one a line or as a list, together; - is standard input
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "stdin"])]
    batch: Option<PathBuf>,
    /// With --batch: answer only what this file of earlier output lacks, and then replace it with all the answers
    #[arg(long, value_name = "OUTPUT", requires = "batch")]
    resume: Option<PathBuf>,
    /// With --batch: answers made at once
    #[arg(long, value_name = "N", default_value_t = 32, requires = "batch")]
    sequences: u16,
    #[arg(long, value_name = "NAME_OR_PATH", help = load::SKILL_HELP)]
    skill: Option<PathBuf>,
    #[command(flatten)]
    form: Form,
    #[command(flatten)]
    sampling: Sampling,
    #[command(flatten)]
    load: load::Options,
}

pub fn main(args: Args) -> Result<()> {
    let (options, parameters) = args.sampling.read(Some(&args.form))?;
    if let Some(path) = &args.batch {
        let text = read_batch(path)?;
        let mut requests = Batch::requests(&text).with_context(|| format!("{} is no JSON list", path.display()))?;
        ensure!(!requests.is_empty(), "{} has no requests; give one a line", path.display());
        let is_input = args.resume.as_ref().is_some_and(|output| is_same_file(output, path));
        ensure!(!is_input, Usage("--resume takes the file of answers, not that of the requests"));
        let resumed = args.resume.as_ref().map(|output| Resumed::open(output, &mut requests)).transpose()?;
        // Those that wait take a place as soon as it is free.
        let (sequences, window) = (args.sequences.into(), 2 * usize::from(args.sequences));
        let builder = args.load.builder().sequences(sequences).queue(Batch::queue(window));
        let model = load::Loaded::new(builder.load(&args.model)?).with_skill(args.skill.as_deref())?;
        let skills = load::own_skills(&model)?;
        let (raw, name) = (is_raw(&model, args.raw, args.system.as_deref())?, load::name(&args.model));
        let defaults = Defaults { parameters, system: args.system };
        return batch::main(&Batch { model: model.clone(), name, skills, window, defaults, raw }, &requests, resumed);
    }
    let pipe = (args.stdin || !io::stdin().is_terminal()).then(Pipe::open);
    let mut model = args.load.load(&args.model)?.with_skill(args.skill.as_deref())?;
    model.terse = !args.stats;
    let mut session = Session::new(model.clone(), args.raw, args.system.as_deref(), args.stats)?;
    let piped = match pipe {
        None if args.prompt.is_none() => return chat::main(session, &options),
        None => None,
        Some(pipe) => Some(pipe.text()?).filter(|text| !text.is_empty()),
    };
    let parts: Vec<String> = piped.into_iter().chain(args.prompt).collect();
    ensure!(!parts.is_empty(), Usage("there is no prompt: give one, pipe one in, or chat on a terminal"));
    session.answer(&parts.join("\n\n"), &options)
}

/// Whether prompts go without a chat template.
fn is_raw(model: &Model, asked: bool, system: Option<&str>) -> Result<bool> {
    let templated = model.tokenizer()?.has_chat_template();
    ensure!(templated || system.is_none(), "the model has no chat template for --system; put it in the prompt");
    if !templated && !asked {
        tell("note: the model has no chat template, so it continues the prompt as raw text");
    }
    Ok(asked || !templated)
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
        let mut chat = (!is_raw(&model, raw, system)?).then(|| model.chat()).transpose()?;
        if let (Some(chat), Some(system)) = (&mut chat, system) {
            chat.push(Message::system(system));
        }
        Ok(Self { model, chat, system_messages: system.is_some().into(), stats })
    }

    /// Starts the conversation afresh.
    pub fn clear(&mut self) {
        self.chat.iter_mut().for_each(|chat| chat.truncate(self.system_messages));
    }

    /// Goes on with a skill; `off` is none. With no source, it lists those in the model's file.
    pub fn skill(&mut self, source: &str) -> Result<()> {
        if source.is_empty() {
            let own = Some(self.model.skills().join(", ")).filter(|names| !names.is_empty());
            tell(format!(
                "/skill takes a name, a path or off; the model's own skills: {}",
                own.as_deref().unwrap_or("none")
            ));
            return Ok(());
        }
        self.model = if source == "off" { self.model.base() } else { load::skill(&self.model, source.as_ref())? };
        self.chat.iter_mut().for_each(|chat| chat.set_model(&self.model));
        tell(format!("skill: {source}"));
        Ok(())
    }

    /// Streams the answer, and says why if it was cut.
    pub fn answer(&mut self, prompt: &str, options: &GenerateOptions) -> Result<()> {
        let (start, before) = (Instant::now(), self.model.activity());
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
            Some(Finish::Repetition) => {
                tell("note: the answer was cut because it kept repeating itself; -n lets it go on");
            }
            Some(Finish::Cancelled) => tell("note: the answer was stopped"),
            _ => {}
        }
        if self.stats {
            let after = self.model.activity();
            let (drafted, right) =
                (after.drafted_tokens - before.drafted_tokens, after.accepted_tokens - before.accepted_tokens);
            let guesses = (drafted > 0).then(|| format!("; {right} of {drafted} guesses were right"));
            tell(stats(&answer, start, first) + &guesses.unwrap_or_default());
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
