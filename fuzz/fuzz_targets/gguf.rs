//! The input is the header of a GGUF file.
#![no_main]

use lowbeam_fuzz::*;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    lowbeam_format::locate_header(data);
    load(&write("model.gguf", &[data], FILE_BYTES));
});
