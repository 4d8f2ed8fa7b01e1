//! The input is a `config.json`, a zero byte, and a safetensors header.
#![no_main]

use lowbeam_fuzz::*;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    write_folder(data, "config.json", "model.safetensors");
    load(&SCRATCH);
});
