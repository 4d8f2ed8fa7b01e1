//! Prints what a grammar costs with a model's vocabulary:
//! `cargo run --release -p lowbeam-text --example masks -- MODEL CONSTRAINT ANSWER`.
//!
//! `CONSTRAINT` is a file with a JSON schema or a grammar, and `ANSWER` one with a text that fits it.

use std::{env, error::Error, fs, path::Path, sync::Arc, time::Instant};

use lowbeam_text::{Constraint, Form, Reader, Tokenizer};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [model, constraint, answer] = &arguments[..] else { return Err("name a model and two files".into()) };
    let tokenizer = Arc::new(Tokenizer::new(&lowbeam_format::Checkpoint::open(Path::new(model))?.text)?);
    let source = fs::read_to_string(constraint)?;
    let constraint = serde_json::from_str(&source).map_or(Constraint::Grammar(source), Constraint::Schema);
    let ids = tokenizer.encode_plain(&fs::read_to_string(answer)?)?;

    // The first grammar also builds the vocabulary's trie.
    let start = Instant::now();
    Reader::new(tokenizer.clone(), &[], &[], Form::default(), Some(&Constraint::Regex("a".into())))?;
    let trie = start.elapsed();
    let mut reader = Reader::new(tokenizer.clone(), &[], &[], Form::default(), Some(&constraint))?;
    let compiling = start.elapsed() - trie;
    let mut times = Vec::new();
    for &id in &ids {
        let mut logits = vec![0.0; tokenizer.vocab_size()];
        let start = Instant::now();
        reader.mask(&mut logits)?;
        reader.push(id)?;
        times.push(start.elapsed());
    }
    reader.end()?;
    let mean = times.iter().sum::<std::time::Duration>() / times.len() as u32;
    let slowest = times.iter().max().ok_or("the answer is empty")?;
    println!(
        "trie {trie:.0?}, compiling {compiling:.1?}; {} tokens, mean {mean:.2?}, slowest {slowest:.1?}",
        ids.len()
    );
    Ok(())
}
