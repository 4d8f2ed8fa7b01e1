//! The input is a LoRA adapter: a GGUF header, or a PEFT config, a zero byte and a safetensors header.
#![no_main]

use lowbeam_format::Checkpoint;
use lowbeam_fuzz::*;
use lowbeam_models::{Lora, Model};
use std::sync::LazyLock;

static BASE: LazyLock<Model> = LazyLock::new(|| lowbeam_models::build(&LLAMA).unwrap());

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let path = if data.starts_with(b"GGUF") {
        write("adapter.gguf", &[data], FILE_BYTES)
    } else {
        write_folder(data, "adapter_config.json", "adapter_model.safetensors");
        SCRATCH.clone()
    };
    if let Ok(adapter) = Checkpoint::open_skill(&path) {
        let _ = Lora::new(&BASE, &adapter).and_then(|lora| lora.skill());
    }
});
