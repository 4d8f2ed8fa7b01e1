//! `lowbeam embed`: writes the embedding of each line of some files, or of each file.

use crate::{
    args::{LoadArgs, MODEL_HELP, SetIfGiven},
    error::Usage,
    model::open_files,
    terminal::{
        input::{is_same_file, read_batch_file},
        output::{print_bytes, tell},
        progress::counting_bar,
    },
};
use anyhow::{Context, Result, bail, ensure};
use lowbeam::{EmbedOptions, Model, Task};
use lowbeam_format::PartialFile;
use rayon::prelude::*;
use serde_json::Value;
use std::{
    fmt,
    io::{self, BufWriter, IsTerminal, Write},
    path::{Path, PathBuf},
};

/// The texts that the model is given at once, which bounds the memory of results that wait to be written.
const TEXTS_AT_ONCE: usize = 4096;

#[derive(clap::Args)]
pub struct EmbedArgs {
    #[arg(help = MODEL_HELP)]
    model: PathBuf,
    /// Files with a text on each line; - is standard input
    #[arg(default_value = "-")]
    files: Vec<PathBuf>,
    /// Take each file as one text
    #[arg(long, conflicts_with = "field")]
    whole: bool,
    /// Take each line as a JSON object, whose text is under this key
    #[arg(long, value_name = "KEY")]
    field: Option<String>,
    /// Write to a file: a NumPy array if it ends in .npy, and otherwise JSON lines [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// One of the model's own prompts to put before each text, such as query or document
    #[arg(long, value_name = "NAME", conflicts_with = "prompt")]
    prompt_name: Option<String>,
    /// A text to put before each text, such as "passage: "
    #[arg(long, value_name = "TEXT")]
    prompt: Option<String>,
    /// Cut the end off a text that is longer than the context, which is otherwise an error
    #[arg(long)]
    truncate: bool,
    /// Keep only the first so many numbers of each embedding
    #[arg(long, value_name = "N")]
    dimensions: Option<usize>,
    /// Scale each embedding to unit length, even if the model's files do not
    #[arg(long)]
    normalize: bool,
    #[command(flatten)]
    load: LoadArgs,
}

/// A text, and where it comes from.
struct Text<'a> {
    file: &'a Path,
    /// It counts from 1. A whole file has none.
    line: Option<usize>,
    content: String,
}

/// Its fields are the keys of a line of output.
#[derive(serde::Serialize)]
struct Record<'a> {
    file: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    line: Option<usize>,
    embedding: &'a [f32],
}

pub fn main(args: EmbedArgs) -> Result<()> {
    let reads_keyboard = args.files.iter().any(|file| file == Path::new("-")) && io::stdin().is_terminal();
    ensure!(!reads_keyboard, Usage("there are no texts: give a file, or pipe them in"));
    let mut texts = Vec::new();
    for file in &args.files {
        args.read_texts(file, &mut texts)?;
    }
    ensure!(!texts.is_empty(), "there are no texts; give one a line");
    let files = open_files(&args.model)?;
    files.info()?.task.require(Task::Embed)?;
    if let Some(output) = &args.output {
        let is_input = files.has_file(output) || args.files.iter().any(|file| is_same_file(file, output));
        ensure!(!is_input, Usage("the output would overwrite an input; give another"));
    }

    let model = args.load.load(&args.model)?;
    let options = args.options();
    if !args.truncate {
        check_lengths(&model, &texts, &options)?;
    }
    let Some(path) = &args.output else {
        return embed_all(&model, &texts, &options, |text, vector| print_bytes(&json_line(text, vector)?));
    };
    let cannot_write = || format!("cannot write {}", path.display());
    let mut file = BufWriter::new(PartialFile::create(path).with_context(cannot_write)?);
    let is_npy = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("npy"));
    if is_npy {
        let width = args.dimensions.or(model.dimensions()).unwrap_or_default();
        file.write_all(&npy_header(texts.len(), width)).with_context(cannot_write)?;
    }
    embed_all(&model, &texts, &options, |text, vector| {
        let bytes =
            if is_npy { vector.iter().flat_map(|x| x.to_le_bytes()).collect() } else { json_line(text, vector)? };
        file.write_all(&bytes).with_context(cannot_write)
    })?;
    file.into_inner().map_err(io::IntoInnerError::into_error).and_then(PartialFile::finish).with_context(cannot_write)
}

impl EmbedArgs {
    fn options(&self) -> EmbedOptions {
        EmbedOptions::new()
            .truncate(self.truncate)
            .set_if_given(self.prompt_name.clone(), EmbedOptions::prompt_name)
            .set_if_given(self.prompt.clone(), EmbedOptions::prompt)
            .set_if_given(self.dimensions, EmbedOptions::dimensions)
            .set_if_given(self.normalize.then_some(true), EmbedOptions::normalize)
    }

    /// Adds a file's texts. Blank lines are not texts.
    fn read_texts<'a>(&self, file: &'a Path, texts: &mut Vec<Text<'a>>) -> Result<()> {
        let content = read_batch_file(file)?;
        if self.whole {
            texts.push(Text { file, line: None, content: content.trim_end_matches('\n').into() });
            return Ok(());
        }
        for (number, line) in (1..).zip(content.lines()).filter(|(_, line)| !line.trim().is_empty()) {
            let mut text = Text { file, line: Some(number), content: line.into() };
            if let Some(key) = &self.field {
                let object: Value = serde_json::from_str(line).with_context(|| format!("{text} is not JSON"))?;
                let Some(content) = object[key].as_str() else { bail!("{text} has no text under the key {key:?}") };
                text.content = content.into();
            }
            texts.push(text);
        }
        Ok(())
    }
}

impl fmt::Display for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let Some(line) = self.line {
            write!(f, "line {line} of ")?;
        }
        if self.file == Path::new("-") { f.write_str("standard input") } else { self.file.display().fmt(f) }
    }
}

/// Refuses a text that is too long before any time goes into the others.
fn check_lengths(model: &Model, texts: &[Text], options: &EmbedOptions) -> Result<()> {
    let context = model.context();
    let counts: Vec<_> = texts.par_iter().map(|text| model.count_tokens(&text.content, options)).collect();
    for (text, tokens) in texts.iter().zip(counts) {
        let tokens = tokens?;
        let remedy = "split it, or give --truncate";
        ensure!(tokens <= context, "{text} has {tokens} tokens, but the model takes at most {context}; {remedy}");
    }
    Ok(())
}

fn embed_all(
    model: &Model,
    texts: &[Text],
    options: &EmbedOptions,
    mut write: impl FnMut(&Text, &[f32]) -> Result<()>,
) -> Result<()> {
    let bar = counting_bar("embedding", texts.len(), "texts");
    let mut truncated = 0;
    for batch in texts.chunks(TEXTS_AT_ONCE) {
        let contents: Vec<&str> = batch.iter().map(|text| text.content.as_str()).collect();
        let encoding = model.start_embedding(&contents, options)?;
        truncated += encoding.truncated();
        for (text, vector) in batch.iter().zip(encoding) {
            let vector = vector?;
            // The bar is kept out of the lines if they go to the same terminal.
            if io::stdout().is_terminal() {
                bar.suspend(|| write(text, &vector))?
            } else {
                write(text, &vector)?
            }
            bar.inc(1);
        }
    }
    drop(bar);
    if truncated > 0 {
        tell(format!("note: {truncated} of {} texts were cut to {} tokens", texts.len(), model.context()));
    }
    Ok(())
}

fn json_line(text: &Text, embedding: &[f32]) -> Result<Vec<u8>> {
    let mut line = serde_json::to_vec(&Record { file: &text.file.to_string_lossy(), line: text.line, embedding })?;
    line.push(b'\n');
    Ok(line)
}

/// The header of version 1 of NumPy's format, for a matrix of f32. It is padded to 128 bytes, to align the numbers.
fn npy_header(rows: usize, width: usize) -> Vec<u8> {
    const DESCRIPTION_LEN: usize = 118;
    let description = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({rows}, {width})}}");
    let padded = format!("{description:<0$}\n", DESCRIPTION_LEN - 1);
    [b"\x93NUMPY\x01\x00", &(DESCRIPTION_LEN as u16).to_le_bytes()[..], padded.as_bytes()].concat()
}
