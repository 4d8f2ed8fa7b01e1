//! Prints what loading a model's tokenizer costs: `cargo run -p lowbeam-text --example footprint -- MODEL`.

use std::{error::Error, path::Path, time::Instant};

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args().nth(1).ok_or("name a model")?;
    let assets = lowbeam_format::Checkpoint::open(Path::new(&path))?.text;
    let start = Instant::now();
    let tokenizer = lowbeam_text::Tokenizer::new(&assets)?;
    println!("{} tokens in {:.0?}", tokenizer.vocab_size(), start.elapsed());
    drop(assets);
    // The peak and the resident memory, where Linux reports them.
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    status
        .lines()
        .filter(|line| line.starts_with("VmHWM") || line.starts_with("VmRSS"))
        .for_each(|line| println!("{line}"));
    Ok(())
}
