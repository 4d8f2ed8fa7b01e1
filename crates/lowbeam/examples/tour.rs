//! The API in one pass, as docs/rust.md and docs/tools.md quote it. It needs a LoRA for the model in `adapters/law`,
//! and a `photo.jpg`.

use lowbeam::{Codec, Conversation, Device, Finish, GenerateOptions, Image, Message, Model, Part, Tool};

fn main() -> lowbeam::Result<()> {
    let model = Model::builder()
        .device(Device::Cpu)
        .threads(8)
        .context(4096)
        .codec(Codec::Q4TP)
        .on_progress(|progress| eprintln!("{}: {} of {}", progress.file, progress.done, progress.total))
        .load("HuggingFaceTB/SmolLM2-135M-Instruct")?;

    let options = GenerateOptions::new().max_tokens(200).temperature(0.7).top_p(0.9).seed(1).stop("\n\n");
    let mut answer = model.complete("Once upon a time", &options)?;
    println!("{}", answer.text()?);
    if answer.finish() == Some(Finish::MaxTokens) {
        eprintln!("the answer was cut");
    }

    let prompts = ["The sea is", "The sky is"];
    let answers: Vec<_> = prompts.iter().map(|prompt| model.complete(prompt, &options)).collect::<Result<_, _>>()?;
    for mut answer in answers {
        println!("{}", answer.text()?);
    }

    let schema = serde_json::json!({ "type": "object", "properties": { "city": { "type": "string" } } });
    let weather = Tool::new("weather", Some("The forecast for a city."), Some(schema));
    let conversation = Conversation::new(vec![Message::user("Will it rain in Oslo?")]).tools(vec![weather]);
    let mut answer = model.reply(&conversation, &GenerateOptions::new().max_tokens(200))?;
    while let Some(part) = answer.next_part() {
        match part? {
            Part::Reasoning(text) | Part::Text(text) | Part::ToolArguments(text) => print!("{text}"),
            Part::ToolCall(name) => print!("\n{name} "),
            _ => {}
        }
    }

    let lawyer = model.skill("adapters/law")?;
    let answer = lawyer.complete("A tort is", &options)?.text()?;
    println!("\n{answer}");

    let model = Model::builder().device(Device::Cpu).load("HuggingFaceTB/SmolVLM-256M-Instruct")?;
    let question = Message::user("What is this?").with_image(Image::open("photo.jpg")?);
    println!("{}", model.chat()?.send_message(question, &options)?.text()?);
    Ok(())
}
