//! The input is a `config.json`, a zero byte, a safetensors header, and perhaps a zero byte and the tensors' data.
#![no_main]

use lowbeam_fuzz::*;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    write_folder(data, "config.json", "model.safetensors");
    load(&SCRATCH);
    repack(&SCRATCH);
});
