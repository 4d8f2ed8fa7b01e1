use lowbeam::{GenerateOptions, Model};

fn main() -> lowbeam::Result<()> {
    let model = Model::load("HuggingFaceTB/SmolLM2-135M-Instruct")?;
    let mut chat = model.chat()?;
    for piece in chat.send("What is the capital of France?", &GenerateOptions::new())? {
        print!("{}", piece?);
    }
    Ok(())
}
