//! The input is a model's name, a 0 byte, an Ollama manifest, a 0 byte, and a layer that the manifest may list.

#![no_main]

use libfuzzer_sys::fuzz_target;
use lowbeam_fuzz::{SCRATCH, split_at_zero, write};
use lowbeam_hub::{HubName, OllamaModel, OllamaName};

fuzz_target!(|input: &[u8]| {
    let (name, files) = split_at_zero(input);
    let (manifest, layer) = split_at_zero(files);

    // A name that is shown to the user must stand for the same model when it is typed in.
    let text = String::from_utf8_lossy(name);
    if let Some(name) = HubName::parse(&text) {
        assert_eq!(HubName::parse(&name.to_string()), Some(name));
    }
    if let Some(name) = OllamaName::parse(&text) {
        assert_eq!(OllamaName::parse(&name.as_ollama_writes_it()), Some(name));
    }

    let manifest = write("manifest", &[manifest], 0);
    std::fs::create_dir_all(SCRATCH.join("blobs")).unwrap();
    write(&format!("blobs/sha256-{}", "0".repeat(64)), &[layer], 0);
    let _ = OllamaModel::read(&SCRATCH, &manifest);
});
